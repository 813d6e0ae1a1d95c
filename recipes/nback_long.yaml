description: 2-back over 48 trials, with a bounded context and less drift noise
cost: 1 min on two cores
seeds: 5
model:
  class_path: metacog.tasks.NBack
  init_args:
    n: 2
    length: 48
    updates: 2500
    episodes: 16
    test_episodes: 500
    context: metacog.components.BoundedContext
