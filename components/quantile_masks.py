"""A cascade's settled dropout mask on a GPU: one random integer and one lookup for each unit, whatever the ticks."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

QUANTILE_COUNT = 2**14


@lru_cache(64)
def build_quantile_table(p: float, tick_weights: tuple[float, ...], device: torch.device) -> Tensor:
    """Equally likely values of Σₜ wₜ·bₜ / (1 − p), where each bₜ is 0 with probability `p` and otherwise 1.

    Each tick splits every value in two. The values are then merged into slices of equal probability, each replaced by
    its own mean, so that the overall mean stays exact. The result has the shape `(QUANTILE_COUNT, 1)`.
    """
    values, edges = np.zeros(QUANTILE_COUNT), np.arange(QUANTILE_COUNT + 1)
    masses = np.repeat([p, 1 - p], QUANTILE_COUNT)
    for weight in tick_weights:
        split = np.concatenate([values, values + weight / (1 - p)])
        order = split.argsort(kind="stable")
        cumulative_mass, integral = (np.append(0, terms[order].cumsum()) for terms in (masses, masses * split))
        values = np.diff(np.interp(edges, cumulative_mass, integral))
    return torch.tensor(values[:, None], dtype=torch.float32, device=device)


def draw_settled_mask(x: Tensor, p: float, tick_weights: tuple[float, ...]) -> Tensor:
    """The sum of fresh dropout masks for `x`, one for each tick, weighted by `tick_weights`."""
    indices = torch.randint(QUANTILE_COUNT, x.shape, dtype=torch.int32, device=x.device)
    return F.embedding(indices, build_quantile_table(p, tick_weights, x.device)).squeeze(-1)
