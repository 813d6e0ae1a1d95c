extends: sarl
description: Whether a wager helps an agent, in five games, with two ways for confidence to act and a control for each
cost: 2.5 to 4.5 CPU hours
seeds: 10
cohort: 10  # on a GPU, raise both to 100
model:
  init_args: {frames: 150_000, exploration_frames: 30_000, evaluate_every: 150_000}
sweep:
  model:
    setting 1: {setting: 1}
    setting 6: {setting: 6}
    detached: {wager: {detach: true}}
    exploration: {confidence_acts: true}
    "exploration, shuffled": {confidence_acts: true, shuffle_confidence: true}
    bootstrap: {confidence_bootstraps: true}
    "bootstrap, shuffled": {confidence_bootstraps: true, shuffle_confidence: true}
  model.env: [asterix, breakout, freeway, seaquest, space_invaders]
