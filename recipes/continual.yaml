description: Four MinAtar games in turn, distilled into a slow network that remembers them while it plays
cost: 8 min on two cores
seeds: 3
model:
  class_path: metacog.tasks.Continual
  init_args:
    envs: [breakout, space_invaders, seaquest, freeway]
    setting: 1
    frames: 100_000  # for each game
    store: {class_path: metacog.components.EpisodicStore, init_args: {capacity: 40_000}}  # 10,000 states a game
    keep: random  # or novel; with a wager, confident or doubtful
    rehearsal: metacog.tasks.Consolidation  # or ExperienceReplay
