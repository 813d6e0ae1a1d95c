import numpy as np
import pandas as pd


def simulate_trials(subjects=("1", "2", "10"), trial_count=200, seed=0):
    """Signal detection observers in the Confidence Database's layout, who rate the distance from their criterion."""
    rng, size = np.random.default_rng(seed), len(subjects) * trial_count
    stimulus, difficulty = rng.integers(2, size=size), rng.integers(1, 4, size)
    evidence = rng.normal((2 * stimulus - 1) * 1.6 / difficulty)
    columns = {
        "Subj_idx": np.repeat(subjects, trial_count),
        "Stimulus": stimulus + 1,
        "Response": (evidence > 0) + 1,
        "Confidence": 1 + np.digitize(abs(evidence), [0.5, 1, 1.6]),
        "RT_dec": (0.3 + np.exp(-abs(evidence))).round(3),
        "Difficulty": difficulty,
        "Task": rng.choice(["A", "B"], size),
    }
    return pd.DataFrame(columns)


def write_trials(table, name="lab.csv", **options):
    table.to_csv(name, index=False, **options)
    return name
