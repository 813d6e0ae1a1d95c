extends: continual_finetune
description: Continual learning with the MAPS paper's teacher and loss weights
cost: 6 min on two cores
model:
  init_args:
    distiller:
      class_path: metacog.components.TeacherDistiller
      init_args: {task_weight: 0.3, parameter_weight: 0.6, feature_weight: 0.1}
sweep:
  model.setting: [1, 3]  # without the second order, and with it
