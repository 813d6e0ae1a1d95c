extends: marl
description: MAPPO at the MAPS paper's sizes, with an actor and a centralised critic for each player
cost: 30 CPU hours a seed
model:
  init_args:
    frames: 1_500_000
    shared: false
    critic: central
    channels: 50
    positions: true
    pixels: [0, 255]
    layers: 2
    epochs: 15
    minibatches: 1
    gamma: 0.99
    gae_lambda: 0.95
    reward_scale: 1
    centring: 0
    popart: true
    entropy_weight: 0.01
    value_clip: 0.2
    value_weight: 1
    wager_weight: 1
    learning_rate: 7e-5
    weight_decay: 1e-5
    episodes: 50
