description: 24 clones that grow apart through their memories, on Crossroads
cost: 2 min on two cores
seeds: 5
model:
  class_path: metacog.tasks.SelfModel
  init_args:
    env: metacog/Crossroads-v0
    agents: 24
    events: 240
    forgetting: metacog.components.Forgetting
    categoriser: {class_path: metacog.components.Categoriser, init_args: {radius: 2.0}}
    cost: metacog.components.PersonalisedCost
