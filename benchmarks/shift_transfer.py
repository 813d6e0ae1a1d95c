"""The classifier's default wager on other networks, data and shifts, over seeds 0 to 9.

python benchmarks/shift_transfer.py [CASE ...]

Beside the report's baselines it has one more control: `neighbour` computed on the inputs instead of the features.
The case `vowels` needs the package aeon.
"""

import sys
from copy import deepcopy
from functools import cache

import lightning
import numpy as np
import torch
from shift import QUIET, SmallConvolution
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.preprocessing import scale
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from metacog import randomness
from metacog.metrics import interval, type2_auroc
from metacog.tasks import Classifier, Digits, GaussianNoise, Masking, MnistSubset, Occlusion, Rotation
from metacog.tasks.classifier.baselines import DistanceBaselines
from metacog.tasks.classifier.scores import BASELINE_METRICS

IMAGE_SHIFTS = {"novel_classes": [8, 9], "shifts": [GaussianNoise(), Occlusion(), Rotation()]}


class ControlledClassifier(Classifier):
    def evaluate(self):
        self.input_baselines = DistanceBaselines()
        inputs, labels = self.collect_columns(lambda inputs, _: [inputs.flatten(1)], 10_000)
        self.input_baselines.fit_seeds(inputs, labels, class_count=self.logit_count)
        return super().evaluate()

    def compute_baselines(self, batch, logits, features):
        control = self.input_baselines(batch.inputs, logits.argmax(1))["neighbour"]
        return super().compute_baselines(batch, logits, features) | {"input_neighbour": control}

    def score(self, trials):
        aurocs = {
            f"{key}input_neighbour_type2_auroc": type2_auroc(
                trials[f"{key}input_neighbour"], trials[f"{key}softmax_correct"]
            )
            for key in ("", *(f"{condition}/" for condition in self.conditions))
        }
        return super().score(trials) | aurocs | {"shifted/input_neighbour_type2_auroc": np.mean([*aurocs.values()][1:])}


def load_table(load) -> TensorDataset:
    inputs, labels = load(return_X_y=True)
    return TensorDataset(torch.tensor(scale(inputs)).float(), torch.tensor(labels))


def load_vowels() -> TensorDataset:
    """Nine speakers' utterances (Kudo, Toyama & Shimbo, 1999), as 12 standardised coefficients at 16 times."""
    from aeon.datasets import load_japanese_vowels

    series, labels = load_japanese_vowels()
    inputs = torch.cat([F.interpolate(torch.tensor(item)[None].float(), 16, mode="linear") for item in series])
    inputs = (inputs - inputs.mean((0, 2), keepdim=True)) / inputs.std((0, 2), keepdim=True)
    return TensorDataset(inputs, torch.tensor(labels.astype(int)) - 1)


def select_half(start: int) -> TensorDataset:
    return TensorDataset(*MnistSubset()[start::2])


@cache
def pretrain_network() -> torch.nn.Module:
    with randomness.use_seed(100):
        task = Classifier(SmallConvolution(), select_half(0), setting=1, novel_classes=[8, 9])
        lightning.Trainer(accelerator="cpu", **QUIET).fit(task)
    return task.network.requires_grad_(False).eval()


CASES = {
    "perceptron": lambda: {"data": MnistSubset(), "setting": 3} | IMAGE_SHIFTS,
    "convolution": lambda: {"network": SmallConvolution(), "data": MnistSubset(), "setting": 3} | IMAGE_SHIFTS,
    "frozen": lambda: (
        {"network": deepcopy(pretrain_network()), "data": select_half(1), "updates": 0, "setting": 3} | IMAGE_SHIFTS
    ),
    "digits": lambda: {"data": Digits(), "novel_classes": [8, 9], "shifts": [Masking()]},
    "vowels": lambda: {"data": load_vowels(), "novel_classes": [7, 8], "shifts": [Masking()]},
    "wine": lambda: {"data": load_table(load_wine), "novel_classes": [2], "shifts": [Masking()]},
    "cancer": lambda: {"data": load_table(load_breast_cancer), "shifts": [Masking()]},
}


def format_interval(values: list[float]) -> str:
    count, mean, low, high = interval(values)
    return f"{mean:.3f} ± {(high - low) / 2:.3f}" + f" (n={count})" * (count < len(values))


def benchmark_case(name: str) -> None:
    seeds, cohort_size = [], 1 if "network" in CASES[name]() else 10  # convolutions are slower under vmap
    for seed in range(0, 10, cohort_size):
        randomness.seed_all(seed)
        task = Classifier.stack([ControlledClassifier(**CASES[name]()) for _ in range(cohort_size)])
        lightning.Trainer(accelerator="cpu", **QUIET).fit(task)
        seeds += task.evaluate()
    for prefix in ("", "shifted/", *(f"{condition}/" for condition in task.conditions)):
        print(name, prefix or "clean", "accuracy", format_interval([seed[f"{prefix}accuracy"] for seed in seeds]))
        for method in ("", *(f"{key}_" for key in (*BASELINE_METRICS, "input_neighbour"))):
            errors = [1 - seed[f"{prefix}{method}type2_auroc"] for seed in seeds]
            print(f"  {method}ranking_error", format_interval(errors))
        for metric in (
            "auroc_gain",
            "calibration_error",
            "temperature_calibration_error",
            "calibration_gain_over_temperature",
        ):
            print(f"  {metric}", format_interval([seed[prefix + metric] for seed in seeds]), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or CASES:
        benchmark_case(case)
