extends: sarl
description: The MAPS agent at the paper's sizes and schedule, on one MinAtar game
cost: 3 CPU hours a seed
model:
  init_args:
    network: paper
    channels: 16
    pooled_channels: 0
    actors: 1
    frames_per_update: 1024  # never more than one update for each step
    round: 1
    batch: 128
    replay: 100_000
    warm_up: 5_000
    gamma: 0.99
    sequence: 1
    n_step: 1
    trace_decay: 1
    double: true
    dueling: false
    target_epsilon: 0
    priority_exponent: 0
    weight_decay: 0
    action_gap: 0
    target_period: 1_000
    value_loss: huber
    penalty: 1e-4
    learning_rate: 3e-4
    wager_learning_rate: 2e-4
    adam_epsilon: 0.01
    decay: 0.999
    anneal_to: 1
    final_epsilon: 0.1
    exploration_frames: 100_000
    holding: 0
    wager_weight: 1
    evaluate_every: 25_000
    cascade: {init_args: {ticks: 50}}
    wager: {init_args: {hidden: 1024, dropout: 0.1, units: 2, spread: 1}}
    target: metacog.components.RewardAboveAverage
