description: The tuned DQN on Gymnasium's CartPole-v1
cost: 2 min on two cores
seeds: 3
model:
  class_path: metacog.tasks.SingleAgent
  init_args:
    env: CartPole-v1
    frames: 100_000
    actors: 8
    hidden: 64
    gamma: 0.99
    n_step: 5
    value_loss: huber
    learning_rate: 1e-3
    exploration_frames: 30_000
    holding: 0
    evaluate_every: 20_000
