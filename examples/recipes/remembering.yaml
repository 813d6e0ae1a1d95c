extends: continual
description: Two games in brief, with our own distiller and store
seeds: 2
model:
  init_args:
    envs: [breakout, space_invaders]
    frames: 20_000
    exploration_frames: 8_000
    evaluation_frames: 5_000
    distiller: {class_path: dots_lab.AbsoluteDistiller, init_args: {parameter_weight: 0}}
    store: {class_path: dots_lab.CityBlockStore, init_args: {capacity: 2000}}
    keep: novel  # the states that the store finds least like the others
