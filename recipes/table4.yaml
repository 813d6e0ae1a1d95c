extends: marl_paper
description: The 8 cells of Table 4 of the MAPS paper
cost: 730 CPU hours
sweep:
  model:
    harvest closed: {env: commons_harvest__closed, players: 6}
    harvest partnership: {env: commons_harvest__partnership, players: 4}
    chemistry: {env: chemistry__three_metabolic_cycles_with_plentiful_distractors}
    territory: {env: territory__inside_out}
  model.setting: [1, 3]
