"""What all fitted models share: the likelihood, the prior, the rating rule and the optimiser."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.special import ndtr, ndtri

from .counts import Counts

LAPSE_RATE = 0.01  # a uniform guess, so that one trial cannot have a log-likelihood of −∞
PRIOR_SCALE = 1.5  # keeps a raw parameter finite where the trials do not determine it, as for an unused rating
STEP_COUNT, CHUNK_SIZE = 300, 64

type Parameters = dict[str, Tensor]
"""Tensors whose first dimension is the row of `Counts`."""


class Prediction(NamedTuple):
    """Probabilities with the shapes of `Counts.judgements` and, if the model has reaction times, of `Counts.times`."""

    judgements: Tensor
    times: Tensor | None = None


class Model(ABC):
    """The probability of each response and rating, given the stimulus and its strength.

    `initial` has each raw parameter's starting value, which is also the mean of its normal prior. Every model has a
    `sensitivity` for each strength, a `bias`, and ordered `criteria` for each response.
    """

    def __init__(self, counts: Counts) -> None:
        criteria = ndtri(torch.arange(1, counts.rating_count) / counts.rating_count)
        self.initial = {
            "sensitivity": torch.zeros(counts.level_count),
            "bias": torch.tensor(0.0),
            "criteria": torch.cat([criteria[:1], criteria.diff().log()]).repeat(2, 1),
        }

    @property
    def parameter_count(self) -> int:
        return sum(value.numel() for value in self.initial.values())

    def constrain_parameters(self, raw: Parameters, counts: Counts) -> Parameters:
        """Map real numbers to the parameters that `predict_trials` takes."""
        positive = {name: raw[name].exp() for name in raw if name == "sensitivity" or name.endswith("_noise")}
        steps = torch.cat([raw["criteria"][..., :1], raw["criteria"][..., 1:].exp()], dim=-1)
        return raw | positive | {"criteria": steps.cumsum(-1)}

    @abstractmethod
    def predict_trials(self, parameters: Parameters, counts: Counts) -> Prediction: ...


def integrate_normal(edges: Tensor, mean: Tensor, scale: Tensor | float) -> Tensor:
    """The mass of a normal distribution below, between and above `edges`, along the last dimension.

    Example:
        >>> integrate_normal(torch.tensor([0.0, 1.0]), torch.tensor(0.0), 1.0)
        tensor([0.5000, 0.3413, 0.1587])
    """
    cumulative = ndtr((edges - mean) / scale)
    return F.pad(cumulative, (0, 1), value=1.0) - F.pad(cumulative, (1, 0))


def rate_confidence(masses: Tensor, centres: Tensor, bin_width: float, parameters: Parameters) -> Tensor:
    """The probabilities of the ratings, when confidence plus `metacognitive_noise` is compared with the `criteria`.

    Args:
        masses: Shape `(row_count, level_count, 2, 2, bin_count)`: the probability of each response and confidence bin.
        centres: Each bin's confidence, with shape `(bin_count,)` or `(row_count, level_count, 1, bin_count)`.
        bin_width: Half of it is added to the noise, which keeps the result smooth in the criteria.
        parameters: The model's.
    """
    scale = (parameters["metacognitive_noise"] ** 2 + bin_width**2 / 4).sqrt().view(-1, 1, 1, 1, 1)
    rated = integrate_normal(parameters["criteria"][:, None, :, None], centres[..., None], scale)
    return torch.einsum("nlsrb,nlrbk->nlsrk", masses, rated)


def compute_log_likelihood(probabilities: Tensor, counts: Tensor) -> Tensor:
    """Shape `(row_count,)`. The dimensions of both arguments after the third are the outcome's."""
    with_lapses = (1 - LAPSE_RATE) * probabilities.clamp(min=0) + LAPSE_RATE / counts.shape[3:].numel()
    return (counts * with_lapses.log()).flatten(1).sum(1)


def fit_model(model: Model, counts: Counts) -> Parameters:
    """Maximise each row's posterior. Rprop's updates are elementwise, so the rows do not interact."""
    chunks = [fit_chunk(model, chunk) for chunk in counts.split_rows(CHUNK_SIZE)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


@torch.enable_grad()
def fit_chunk(model: Model, counts: Counts) -> Parameters:
    row_count = len(counts.judgements)
    raw = {name: torch.stack([value] * row_count).requires_grad_() for name, value in model.initial.items()}
    optimizer = torch.optim.Rprop(raw.values(), lr=0.05, step_sizes=(1e-5, 0.3))
    for _ in range(STEP_COUNT):
        judgements, times = model.predict_trials(model.constrain_parameters(raw, counts), counts)
        penalty = sum(((raw[name] - model.initial[name]) / PRIOR_SCALE).square().sum() / 2 for name in raw)
        loss = penalty - compute_log_likelihood(judgements, counts.judgements).sum()
        if times is not None:
            loss = loss - compute_log_likelihood(times, counts.times).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.constrain_parameters({name: value.detach() for name, value in raw.items()}, counts)


def score_held_out(model: Model, training: Counts, held_out: Counts) -> Tensor:
    """Fit `training`, and return each row's log-likelihood of the `held_out` responses and ratings, in nats a trial."""
    predicted = model.predict_trials(fit_model(model, training), training).judgements
    return compute_log_likelihood(predicted, held_out.judgements) / held_out.judgements.flatten(1).sum(1)
