extends: sarl_paper
description: The 30 cells of Table 3 of the MAPS paper
cost: 200 CPU hours
sweep:
  model.env: [space_invaders, breakout, seaquest, asterix, freeway]
  model.setting: [1, 2, 3, 4, 5, 6]
