description: Six ways to learn four games with equal frames, updates and network, beside each game alone
cost: 3.5 CPU hours
seed: 6  # weights and sizes were tuned on seeds 0 to 5, 100 and 101
seeds: 6
cohort: 6
sweep:
  model:
    consolidation: {extends: continual}
    replay:
      extends: continual
      init_args: &replay {rehearsal: ExperienceReplay, rehearsal_weight: 0.1}
    EWC: {extends: continual_finetune, init_args: &ewc {distiller: ElasticDistiller}}
    paper:
      extends: continual_finetune
      init_args:
        distiller: {class_path: TeacherDistiller, task_weight: 0.9, parameter_weight: 0.05, feature_weight: 0.05}
    fine-tuning: {extends: continual_finetune}
    joint: {extends: continual_finetune, init_args: {joint: true}}

    order 2, consolidation: {extends: continual, init_args: &order {envs: [seaquest, asterix, freeway, space_invaders]}}
    order 2, replay: {extends: continual, init_args: {<<: [*order, *replay]}}
    order 2, EWC: {extends: continual_finetune, init_args: {<<: [*order, *ewc]}}

    asterix alone: {extends: continual_finetune, init_args: {envs: [asterix]}}
    breakout alone: {extends: continual_finetune, init_args: {envs: [breakout]}}
    freeway alone: {extends: continual_finetune, init_args: {envs: [freeway]}}
    seaquest alone: {extends: continual_finetune, init_args: {envs: [seaquest]}}
    space invaders alone: {extends: continual_finetune, init_args: {envs: [space_invaders]}}
