description: Blindsight, tested above threshold, below it and with low vision (MAPS)
cost: 70 s on two cores
seed: 0
seeds: 450
model:
  class_path: metacog.tasks.Blindsight
  init_args:
    setting: 6  # Table 1 of the paper: from 1, neither wager nor cascade, to 6, everything
    epochs: 200
    noise: 0  # the paper's text has 0.02, but its table comes from 0
    target: metacog.components.StrongStimulus  # or BeingRight
trainer: {accelerator: auto, precision: 32-true}
published:
  source: MAPS, Table 2
  values:
    - {model.setting: 1, model.noise: 0, accuracy: 0.95, wager_accuracy: 0.50}
    - {model.setting: 2, model.noise: 0, accuracy: 0.97, wager_accuracy: 0.50}
    - {model.setting: 3, model.noise: 0, accuracy: 0.96, wager_accuracy: 0.86}
    - {model.setting: 4, model.noise: 0, accuracy: 0.97, wager_accuracy: 0.85}
    - {model.setting: 5, model.noise: 0, accuracy: 0.96, wager_accuracy: 0.87}
    - {model.setting: 6, model.noise: 0, accuracy: 0.97, wager_accuracy: 0.86}
