extends: marl_cooperative
description: The four substrates of the MAPS paper's Table 4 with all their players, without and with a wager that acts
cost: 2.3 CPU hours
seeds: 5
model:
  init_args:
    episodes: 5
    scripted_policy: 9  # random play that never zaps
sweep:
  model:
    chemistry:  # its steps and resets cost over ten times as much as Harvest's
      env: chemistry__three_metabolic_cycles_with_plentiful_distractors
      frames: 12_000
      games: 2
      episodes: 2
      scripted_policy: 8  # random play that never turns right
    territory: {env: territory__inside_out}
    harvest closed: {env: commons_harvest__closed}
    harvest partnership: {env: commons_harvest__partnership}
  model.confidence_weights: [false, true]  # with false, the policy learns as in setting 1
published:
  source: ACB (Agapiou et al., 2023), as cited in MAPS, Table 4
  values:
    - {model.env: commons_harvest__closed, return: 32.8}
    - {model.env: commons_harvest__partnership, return: 31.9}
    - {model.env: chemistry__three_metabolic_cycles_with_plentiful_distractors, return: 1.1}
    - {model.env: territory__inside_out, return: 80.3}
