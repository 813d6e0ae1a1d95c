description: Grammar B after grammar A, with and without a distiller. First run agl_high --output runs/agl_high
cost: 25 s on two cores
seeds: 450
model:
  class_path: metacog.tasks.ArtificialGrammar
  init_args:
    pretrain_epochs: 0
    epochs: 12
    # The foil is the earlier grammar, so its strings measure retention.
    grammar: ["1 -> X 2 | V 3", "2 -> X 5 | M 3", "3 -> V 4 | T 5", "4 -> T 4 | R 2", "5 -> R 5 | end"]
    foil_grammar: ["1 -> X 2 | V 3", "2 -> M 2 | X 4", "3 -> T 3 | V 5", "4 -> T 4 | M", "5 -> R 3 | M"]
sweep:
  model:
    from scratch: {}
    fine-tuning: {init_from: runs/agl_high}
    fine-tuning for half as long: {init_from: runs/agl_high, epochs: 6}
    distiller:
      init_from: runs/agl_high
      distiller:
        class_path: TeacherDistiller
        init_args: {task_weight: 1, parameter_weight: 1, feature_weight: 0, normalise: false}
    distiller with the paper's weights: {init_from: runs/agl_high, distiller: TeacherDistiller}
