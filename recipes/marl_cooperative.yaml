extends: marl
description: Cooperative PPO on a Melting Pot substrate, with a wager on each player's value error that weights its learning
cost: 3 CPU minutes a seed
model:
  init_args:
    frames: 64_000
    games: 8
    simulators: 1
    episodes_per_reset: 10
    cooperative: true
    colour_features: 8
    hidden: 64
    sequence: 5
    learning_rate: 6e-3
    entropy_weight: 0.005
    confidence_weights: true
    # Each player's own critic, on whose error it wagers
    gamma: 0.5
    gae_lambda: 0.5
    reward_scale: 1
    centring: 0
    wager: {spread: 0.1, dropout: 0, detach: true}
    target: {class_path: SmallValueError, init_args: {rate: 1}}
