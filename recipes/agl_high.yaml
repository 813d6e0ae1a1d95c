extends: agl_low
description: Artificial grammar learning with high awareness (MAPS)
cost: 15 s on two cores
model:
  init_args: {epochs: 12}
published:
  source: MAPS, Table 2
  values:
    - {model.setting: 1, model.epochs: 12, accuracy: 0.63, wager_accuracy: 0.38}
    - {model.setting: 2, model.epochs: 12, accuracy: 0.64, wager_accuracy: 0.39}
    - {model.setting: 3, model.epochs: 12, accuracy: 0.64, wager_accuracy: 0.59}
    - {model.setting: 4, model.epochs: 12, accuracy: 0.66, wager_accuracy: 0.58}
    - {model.setting: 5, model.epochs: 12, accuracy: 0.63, wager_accuracy: 0.61}
    - {model.setting: 6, model.epochs: 12, accuracy: 0.65, wager_accuracy: 0.58}
