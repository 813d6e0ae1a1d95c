extends: marl_cooperative
description: Territory without a wager, with the MAPS paper's, and with one that weights learning
cost: 1 CPU hour
seed: 5  # after those of marl_study, on which the acting wager was chosen
seeds: 6
model:
  init_args:
    env: territory__inside_out
    episodes: 5
    scripted_policy: 9  # random play that never zaps
sweep:
  model:
    no wager: {setting: 1}
    paper's wager:  # its gradient reaches the actor
      confidence_weights: false
      wager: {spread: 1, dropout: 0.1, detach: false}
      target: {class_path: RewardAboveAverage, init_args: {rate: 0.25}}
    acting wager: {confidence_weights: true}
