"""The baselines: signal detection theory, with a d′ for each strength and separate criteria for each response."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .counts import Counts
from .likelihood import Model, Parameters, Prediction, integrate_normal, rate_confidence

BIN_WIDTH = 0.15


def integrate_distance(log_edges: Tensor, parameters: Parameters) -> Tensor:
    """Shape `(row_count, level_count, 2, 2, bin_count)`: the mass of each response and log distance from `bias`."""
    signs = torch.tensor([-1.0, 1.0])
    mean = parameters["sensitivity"][..., None] * signs / 2 - parameters["bias"][:, None, None]
    return integrate_normal(F.pad(log_edges.exp(), (1, 0)), (mean[..., None] * signs)[..., None], 1.0)[..., 1:]


class SignalDetection(Model):
    """Evidence is normal with the mean ±d′/2. Confidence is the logarithm of its distance from the criterion `bias`."""

    def predict_trials(self, parameters: Parameters, counts: Counts) -> Prediction:
        return Prediction(integrate_distance(parameters["criteria"][:, None, None], parameters))


class NoisySignalDetection(Model):
    """`SignalDetection` with normal noise on the log distance, so lognormal metacognitive noise.

    Args:
        counts: The trials.
        has_visibility: Whether confidence also gains `visibility · (d′ − mean d′)`, given several strengths.
    """

    def __init__(self, counts: Counts, has_visibility: bool = False) -> None:
        super().__init__(counts)
        self.edges = torch.arange(-4, 2.1, BIN_WIDTH)
        self.initial["metacognitive_noise"] = torch.tensor(-0.7)
        if has_visibility and counts.level_count > 1:
            self.initial["visibility"] = torch.tensor(0.0)

    def predict_trials(self, parameters: Parameters, counts: Counts) -> Prediction:
        centres = torch.cat([self.edges[:1] - BIN_WIDTH / 2, self.edges + BIN_WIDTH / 2])
        if "visibility" in parameters:
            deviations = parameters["sensitivity"] - parameters["sensitivity"].mean(1, keepdim=True)
            centres = centres + (parameters["visibility"][:, None] * deviations)[..., None, None]
        return Prediction(rate_confidence(integrate_distance(self.edges, parameters), centres, BIN_WIDTH, parameters))
