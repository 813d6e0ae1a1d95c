description: The 18 cells of Table 2 of the MAPS paper
cost: 7 min on two cores
seeds: 450
sweep:
  model:
    blindsight: {extends: blindsight}
    # The paper's text has 60 epochs of pre-training, but its table comes from 30.
    agl_high: {extends: agl_high, init_args: {pretrain_epochs: 30}}
    agl_low: {extends: agl_low, init_args: {pretrain_epochs: 30}}
  model.setting: [1, 2, 3, 4, 5, 6]
