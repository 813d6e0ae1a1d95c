description: Independent PPO with a wager and one network for all players, on Melting Pot
cost: 20 to 40 min on two cores
seeds: 3
model:
  class_path: metacog.tasks.MultiAgent
  init_args:
    env: territory__inside_out  # any substrate, or a PettingZoo environment such as my_lab.MyGame
    setting: 3
    frames: 150_000  # joint steps
published:
  source: MAPS, Table 4 (training return over 1.5 million steps)
  values:
    - {model.env: territory__inside_out, model.setting: 1, return: 63.5}
    - {model.env: territory__inside_out, model.setting: 3, return: 76.5}
    - {model.env: commons_harvest__closed, model.players: 6, model.setting: 1, return: 18.9}
    - {model.env: commons_harvest__closed, model.players: 6, model.setting: 3, return: 20.6}
    - {model.env: commons_harvest__partnership, model.players: 4, model.setting: 1, return: 28.1}
    - {model.env: commons_harvest__partnership, model.players: 4, model.setting: 3, return: 28.7}
    - {model.env: chemistry__three_metabolic_cycles_with_plentiful_distractors, model.setting: 1, return: 1.2}
    - {model.env: chemistry__three_metabolic_cycles_with_plentiful_distractors, model.setting: 3, return: 1.2}
