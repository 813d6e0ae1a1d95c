extends: continual
description: The control for continual learning, with nothing to stop forgetting
cost: 3 min on two cores
model:
  init_args: {store: null}
