"""Parameter recovery of `lightning fit`: the correlation of true and fitted values across simulated subjects.

python benchmarks/recovery.py RUN [TRIALS] [SEED]

RUN is a run of the recipe `discrimination`. The network itself simulates each subject's TRIALS trials, at six
strengths with four ratings.
"""

import sys

import numpy as np
import pandas as pd
import torch

import metacog
from metacog.fitting.counts import count_trials, index_trials
from metacog.fitting.likelihood import Parameters, fit_model
from metacog.fitting.readout import Observer, Readout
from metacog.fitting.run import flatten_parameters

SUBJECT_COUNT, LEVEL_COUNT, RATING_COUNT = 500, 6, 4


def sample_parameters(subject_count: int, mean_strength: float) -> Parameters:
    """Independent uniform draws, log-uniform for the scales. Times are in units of the median reaction time."""

    def sample_uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(subject_count, *shape).uniform_(low, high)

    def sample_scale(low: float, high: float) -> torch.Tensor:
        return sample_uniform(np.log(low), np.log(high)).exp()

    strengths = torch.linspace(0.4, 1.6, LEVEL_COUNT) + sample_uniform(-0.4, 0.4, LEVEL_COUNT)
    criteria = torch.cat([sample_uniform(-1.5, 0, 2, 1), sample_uniform(0.3, 1.2, 2, RATING_COUNT - 2)], dim=-1)
    return {
        "sensory_noise": sample_scale(0.6, 2.4),
        "bias": sample_uniform(-0.4, 0.4),
        "metacognitive_noise": sample_uniform(0.1, 1.5),
        "threshold": sample_scale(0.25, 2),
        "non_decision_time": sample_uniform(0.4, 1.2),
        "reaction_time_noise": sample_uniform(0.1, 0.5),
        "strengths": mean_strength * strengths / strengths.mean(1, keepdim=True),
        "criteria": criteria.cumsum(-1),
    }


def measure_recovery(task: Observer, subject_count: int, trial_count: int) -> dict[str, float]:
    """Pearson's r for each parameter."""
    indices = np.arange(subject_count * trial_count)
    design = {"subject": indices // trial_count, "stimulus": indices % 2, "strength": indices // 2 % LEVEL_COUNT}
    trials = pd.DataFrame(design).assign(response=0, rating=1, reaction_time=1.0)
    trials.attrs["conditions"] = []
    indexed = index_trials(trials)
    expected = sample_parameters(subject_count, float(np.mean(task.strengths)))
    simulated = Readout(task, count_trials(indexed, RATING_COUNT)).simulate_trials(expected, indexed)
    counts = count_trials(indexed.assign(**simulated), RATING_COUNT)
    fitted = flatten_parameters(fit_model(Readout(task, counts), counts))
    return {name: np.corrcoef(values, fitted[name])[0, 1] for name, values in flatten_parameters(expected).items()}


if __name__ == "__main__":
    run, trial_count, seed = [*sys.argv[1:], *["2160", "0"][len(sys.argv) - 2 :]]
    torch.set_num_threads(1)
    torch.manual_seed(int(seed))
    for name, correlation in measure_recovery(metacog.load(run), SUBJECT_COUNT, int(trial_count)).items():
        print(f"{name:22}{correlation:6.3f}")
