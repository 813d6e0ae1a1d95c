description: N-back from episodic memory, with its set-size, lure and interference effects
cost: 2 min on two cores
seeds: 5
model:
  class_path: metacog.tasks.NBack
  init_args:
    length: 10
    threshold: 0.9
    # The drift of the authors' code. The paper's text has {step: 1, start: 0}.
    context: {class_path: metacog.components.DriftingContext, init_args: {noise: 0.5}}
    store: {class_path: metacog.components.EpisodicStore, init_args: {metric: cosine}}
sweep:
  model.n: [1, 2, 3]
published:
  source: Beukers, Norman & Cohen (2019), Figure 1, read by eye
  values:
    - {model.n: 1, model.length: 10, accuracy: 0.98}
    - {model.n: 2, model.length: 10, accuracy: 0.92, interference_gap: 0.06}  # at trial 10
    - {model.n: 3, model.length: 10, accuracy: 0.90, match_accuracy: 0.94, novel_accuracy: 1.00, lure_accuracy: 0.73}
