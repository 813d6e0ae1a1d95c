description: The classifier's wager and five baselines on shifted MNIST digits, with an ablation of each kind of evidence
cost: 3 min on two cores
seeds: 10
cohort: 5
model:
  class_path: metacog.tasks.Classifier
  init_args:
    network: null  # a perceptron; or any nn.Module, such as my_lab.MyNet
    data: metacog.tasks.MnistSubset
    novel_classes: [8, 9]
    shifts:
      - {class_path: metacog.tasks.GaussianNoise, init_args: {std: 0.5}}
      - {class_path: metacog.tasks.Occlusion, init_args: {size: 0.4}}
      - {class_path: metacog.tasks.Rotation, init_args: {degrees: 30}}
sweep:
  model:
    all: {}
    no features: {evidence: [reconstruction, disagreement]}
    no reconstruction: {evidence: [features, disagreement]}
    no disagreement: {evidence: [features, reconstruction]}
    no store: {store: null}
    no perturbations: {perturbed: 0}
    outputs only: {evidence: [], store: null, perturbed: 0}
