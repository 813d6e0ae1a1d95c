description: Artificial grammar learning with low awareness (MAPS)
cost: 15 s on two cores
seed: 0
seeds: 450
model:
  class_path: metacog.tasks.ArtificialGrammar
  init_args:
    setting: 6  # Table 1 of the paper: from 1, neither wager nor cascade, to 6, everything
    epochs: 3
    pretrain_epochs: 60
    cascade: {class_path: metacog.components.Cascade, init_args: {ticks: 50}}
    wager:
      class_path: metacog.components.SecondOrderWager
      init_args: {dropout: 0.5, units: 1, cascade: {class_path: metacog.components.Cascade}}
trainer: {accelerator: auto, precision: 32-true}
published:
  source: MAPS, Table 2
  values:
    - {model.setting: 1, model.epochs: 3, accuracy: 0.54, wager_accuracy: 0.14}
    - {model.setting: 2, model.epochs: 3, accuracy: 0.61, wager_accuracy: 0.17}
    - {model.setting: 3, model.epochs: 3, accuracy: 0.57, wager_accuracy: 0.83}
    - {model.setting: 4, model.epochs: 3, accuracy: 0.62, wager_accuracy: 0.82}
    - {model.setting: 5, model.epochs: 3, accuracy: 0.56, wager_accuracy: 0.87}
    - {model.setting: 6, model.epochs: 3, accuracy: 0.62, wager_accuracy: 0.82}
