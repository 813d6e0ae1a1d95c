extends: self_model
description: The self-model agent on Gymnasium's Pendulum-v1
cost: 1 min on two cores
model:
  init_args: {env: Pendulum-v1, hold: 4, horizon: 4}
