description: Two choices with confidence and reaction times, beside an ideal observer
cost: 20 s on two cores
seeds: 20
model:
  class_path: metacog.tasks.Discrimination
  init_args:
    strengths: [0.125, 0.25, 0.5, 1, 1.5, 2.5]
    noise: 1
    threshold: 1  # of the main test; training and the speed test draw from `thresholds`
