description: A tuned DQN with a wager and a cascade, on one MinAtar game
cost: 5 min on two cores
seeds: 3
model:
  class_path: metacog.tasks.SingleAgent
  init_args:
    env: breakout  # asterix, breakout, freeway, seaquest, space_invaders, or a Gymnasium id
    setting: 6
    frames: 500_000
    target: metacog.components.SmallValueError  # or the paper's RewardAboveAverage
published:
  source: MAPS, Table 3 (validation return at 500,000 frames, 3 seeds)
  values:
    - {model.env: space_invaders, model.setting: 1, model.frames: 500_000, return: 20.15}
    - {model.env: space_invaders, model.setting: 2, model.frames: 500_000, return: 28.62}
    - {model.env: space_invaders, model.setting: 3, model.frames: 500_000, return: 19.75}
    - {model.env: space_invaders, model.setting: 4, model.frames: 500_000, return: 29.64}  # its z of 0.26 implies 20.64
    - {model.env: space_invaders, model.setting: 5, model.frames: 500_000, return: 26.89}
    - {model.env: space_invaders, model.setting: 6, model.frames: 500_000, return: 24.38}
    - {model.env: breakout, model.setting: 1, model.frames: 500_000, return: 5.82}
    - {model.env: breakout, model.setting: 2, model.frames: 500_000, return: 6.1}
    - {model.env: breakout, model.setting: 3, model.frames: 500_000, return: 5.78}
    - {model.env: breakout, model.setting: 4, model.frames: 500_000, return: 5.96}
    - {model.env: breakout, model.setting: 5, model.frames: 500_000, return: 5.63}
    - {model.env: breakout, model.setting: 6, model.frames: 500_000, return: 6.79}
    - {model.env: seaquest, model.setting: 1, model.frames: 500_000, return: 0.48}
    - {model.env: seaquest, model.setting: 2, model.frames: 500_000, return: 0.58}
    - {model.env: seaquest, model.setting: 3, model.frames: 500_000, return: 0.42}
    - {model.env: seaquest, model.setting: 4, model.frames: 500_000, return: 1.43}
    - {model.env: seaquest, model.setting: 5, model.frames: 500_000, return: 1.89}
    - {model.env: seaquest, model.setting: 6, model.frames: 500_000, return: 1.65}
    - {model.env: asterix, model.setting: 1, model.frames: 500_000, return: 0.71}
    - {model.env: asterix, model.setting: 2, model.frames: 500_000, return: 0.59}
    - {model.env: asterix, model.setting: 3, model.frames: 500_000, return: 1.91}
    - {model.env: asterix, model.setting: 4, model.frames: 500_000, return: 0.83}
    - {model.env: asterix, model.setting: 5, model.frames: 500_000, return: 0.98}
    - {model.env: asterix, model.setting: 6, model.frames: 500_000, return: 1.38}
    - {model.env: freeway, model.setting: 1, model.frames: 500_000, return: 24.6}
    - {model.env: freeway, model.setting: 2, model.frames: 500_000, return: 24.03}
    - {model.env: freeway, model.setting: 3, model.frames: 500_000, return: 16.53}
    - {model.env: freeway, model.setting: 4, model.frames: 500_000, return: 20.0}
    - {model.env: freeway, model.setting: 5, model.frames: 500_000, return: 26.1}
    - {model.env: freeway, model.setting: 6, model.frames: 500_000, return: 21.6}
