description: A classifier of noisy digits, with a wager, a cascade and early stopping
cost: 35 s on two cores
seeds: 20
cohort: 10
model:
  class_path: metacog.tasks.Classifier
  init_args:
    network: null  # a perceptron; or any nn.Module, such as my_lab.MyNet
    data: metacog.tasks.Digits  # or any Dataset
    noise: 0.35
    setting: 4
