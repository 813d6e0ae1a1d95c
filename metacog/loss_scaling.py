"""Loss scaling for `16-mixed`, with a scale for each seed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cohort import find_finite_seeds, view_by_seed

INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0**12, 2.0**-12, 2.0**24
BACKOFF_FACTOR, GROWTH_FACTOR, GROWTH_INTERVAL = 0.25, 2.0, 200


def compute_scaled_gradients(
    seed_losses: Tensor, parameters: Sequence[Tensor], scales: Tensor, can_repeat: bool
) -> dict[Tensor, Tensor]:
    """Unscaled gradients by parameter, computed under `scales`. Both tensors have the shape `(seed_count,)`.

    `GradScaler` skips a step in which any gradient overflows, which would couple the seeds, and lose the first steps
    of a short run. Here a seed that overflows lowers its own scale in place, and the backward pass is repeated.
    A CUDA graph cannot branch, so without `can_repeat` that seed's gradient is zero instead.
    """
    while True:
        seed_scales = scales.to(seed_losses, copy=True)
        results: Any = torch.autograd.grad(
            seed_losses, parameters, seed_scales, retain_graph=can_repeat, allow_unused=True
        )
        gradients = {weight: result for weight, result in zip(parameters, results, strict=True) if result is not None}
        is_finite = find_finite_seeds(gradients.values(), len(scales), scales.device)
        overflowed = ~is_finite & seed_losses.isfinite() & (scales > MIN_SCALE)
        scales.copy_(torch.where(overflowed, scales * BACKOFF_FACTOR, scales))
        if not (can_repeat and overflowed.any()):
            break
    unscaled = {weight: gradient / view_by_seed(seed_scales, gradient) for weight, gradient in gradients.items()}
    if not can_repeat:
        for gradient in unscaled.values():
            gradient.masked_fill_(view_by_seed(overflowed, gradient), 0)
    return unscaled


def grow_scales(scales: Tensor, step: int | None) -> None:
    """Raise every scale in place, once in `GROWTH_INTERVAL` steps; or, if `step` is None, gradually at that rate."""
    if step is None or step % GROWTH_INTERVAL == GROWTH_INTERVAL - 1:
        scales.mul_(GROWTH_FACTOR ** (1 / GROWTH_INTERVAL if step is None else 1)).clamp_(max=MAX_SCALE)
