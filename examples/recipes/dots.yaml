description: Do competition and squared errors help to judge moving dots?
seeds: 10
model:
  class_path: dots_lab.RandomDots
  init_args:
    cascade: {class_path: Cascade, init_args: {ticks: 10}}
    wager: SecondOrderWager
sweep:
  model:
    stock: {}
    ours: {cascade: dots_lab.InhibitoryCascade, wager: dots_lab.SquaredWager}
