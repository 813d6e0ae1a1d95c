extends: continual_paper
description: The MAPS paper's sweep of the three loss weights, over two games
cost: 5 min on two cores
seeds: 1
model:
  init_args:
    envs: [breakout, space_invaders]
    frames: 50_000
    exploration_frames: 15_000
    evaluation_frames: 15_000
sweep:
  model.setting: null
  model.distiller:
    1 0 0: {task_weight: 1, parameter_weight: 0, feature_weight: 0}
    0.75 0.25 0: {task_weight: 0.75, parameter_weight: 0.25, feature_weight: 0}
    0.75 0 0.25: {task_weight: 0.75, parameter_weight: 0, feature_weight: 0.25}
    0.5 0.5 0: {task_weight: 0.5, parameter_weight: 0.5, feature_weight: 0}
    0.5 0.25 0.25: {task_weight: 0.5, parameter_weight: 0.25, feature_weight: 0.25}
    0.5 0 0.5: {task_weight: 0.5, parameter_weight: 0, feature_weight: 0.5}
    0.25 0.75 0: {task_weight: 0.25, parameter_weight: 0.75, feature_weight: 0}
    0.25 0.5 0.25: {task_weight: 0.25, parameter_weight: 0.5, feature_weight: 0.25}
    0.25 0.25 0.5: {task_weight: 0.25, parameter_weight: 0.25, feature_weight: 0.5}
    0.25 0 0.75: {task_weight: 0.25, parameter_weight: 0, feature_weight: 0.75}
    0 1 0: {task_weight: 0, parameter_weight: 1, feature_weight: 0}
    0 0.75 0.25: {task_weight: 0, parameter_weight: 0.75, feature_weight: 0.25}
    0 0.5 0.5: {task_weight: 0, parameter_weight: 0.5, feature_weight: 0.5}
    0 0.25 0.75: {task_weight: 0, parameter_weight: 0.25, feature_weight: 0.75}
    0 0 1: {task_weight: 0, parameter_weight: 0, feature_weight: 1}
