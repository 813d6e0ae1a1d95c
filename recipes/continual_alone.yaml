extends: continual_finetune
description: The control for new learning, with each game of the curriculum learned alone
cost: 4 min on two cores
sweep:
  model.envs: {breakout: [breakout], space_invaders: [space_invaders], seaquest: [seaquest], freeway: [freeway]}
