extends: self_model
description: The self-model agent without each mechanism in turn, and its rivals
cost: 18 min on two cores
sweep:
  model:
    full: {z: memory}
    literal: {z: literal, grounded: false, reconsolidation: category, surprise: null}
    critic: {cost: metacog.components.Critic, remembers_plans: false}
    latent-z JEPA: {z: latent, cost: metacog.components.Critic, remembers_plans: false}
    tuned critic with plans:
      cost: {class_path: metacog.components.Critic, init_args: {discount: 0.99, feature_penalty: 0.1, bandwidth: 3}}
    recent critic with plans:
      cost: {class_path: metacog.components.Critic, init_args: {discount: 0.98, feature_penalty: 0.3, bandwidth: 2}}
    intrinsic only: {cost: {use: [intrinsic], learns: false}, remembers_plans: false}
    no surprise: {surprise: null}
    no plans: {remembers_plans: false}
    no C*: {cost: {use: [state, intrinsic]}}
    no z: {z: none}
    no decay: {forgetting: null}
    no reconsolidation: {reconsolidation: none}
    fixed V: {cost: {learns: false}}
