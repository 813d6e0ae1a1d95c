description: The digits classifier with and without an episodic store, searched through faiss, as evidence for its wager
cost: 1 min on two cores
seeds: 20
cohort: 10
model:
  class_path: metacog.tasks.Classifier
  init_args:
    data: metacog.tasks.Digits
    noise: 0.35
    setting: 4
sweep:
  model.store:
    none: null
    faiss: {class_path: metacog.components.EpisodicStore, init_args: {backend: faiss}}
