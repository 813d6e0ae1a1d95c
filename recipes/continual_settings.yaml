description: Whether a wager or a cascade reduces forgetting, under the MAPS paper's loss and under consolidation
cost: 40 CPU minutes
seeds: 4
cohort: 4
sweep:
  model:
    paper:
      extends: continual_paper
      init_args: &sizes  # those of the paper's own sweep
        {envs: [breakout, space_invaders], frames: 50_000, exploration_frames: 15_000, evaluation_frames: 15_000, evaluations: 1}
    consolidation: {extends: continual, init_args: *sizes}
  model.setting: [1, 2, 3, 4, 5, 6]
