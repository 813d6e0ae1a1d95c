import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import float32
from torch.nn import functional as F
from torch.optim.optimizer import ParamsT

from metacog.components import kernels
from metacog.components.kernels.masks import Floats
from metacog.components.kernels.simd import inlined, kernel

MOMENTUM, SQUARE_DECAY = 0.95, 0.999
SQUARE_RATE = 1 - SQUARE_DECAY**2  # the package averages the square twice a step, but corrects its bias as if once
SMOOTHNESS = 50
LOOKAHEAD_STEPS, LOOKAHEAD_RATE = 6, 0.5


@inlined
def compute_softplus(x: Any) -> Any:
    """x + 2·atanh(1 / (1 + 2eˣ)) for x ≥ 0, to a relative 10⁻⁶. It uses series, since `exp` prevents vectorisation."""
    one, y = float32(1), min(x, float32(20)) * float32(1 / 16)  # a larger x would give slow subnormal numbers
    root = one + y * (one + y * (float32(1 / 2) + y * (float32(1 / 6) + y * float32(1 / 24))))
    u = one / (one + float32(2) * root**16)
    v = u * u
    return x + u * (
        float32(2) + v * (float32(2 / 3) + v * (float32(2 / 5) + v * (float32(2 / 7) + v * float32(0.244))))
    )


@kernel
def apply_update(weight: Floats, grad: Floats, mean: Floats, square: Floats, peak: Floats, step_size: float) -> None:
    """The CPU's single pass for the tensor operations in `RangerVA.update_weight`."""
    for i in range(len(weight)):
        mean[i] += float32(1 - MOMENTUM) * (grad[i] - mean[i])
        square[i] += float32(SQUARE_RATE) * (grad[i] * grad[i] - square[i])
        peak[i] = max(peak[i], square[i])
        weight[i] -= (
            float32(step_size * SMOOTHNESS) * mean[i] / compute_softplus(float32(SMOOTHNESS) * np.sqrt(peak[i]))
        )


class RangerVA(torch.optim.Optimizer):
    """AMSGrad with a softplus-calibrated denominator (Tong et al., 2019), inside Lookahead.

    It follows the pytorch-ranger package, which MAPS used, but runs the closure that Lightning passes.
    """

    def __init__(self, params: ParamsT, lr: float = 1e-3) -> None:
        super().__init__(params, {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.update_weight(weight, weight.grad, group["lr"])
        return loss

    @torch.no_grad()
    def update_weight(self, weight: torch.Tensor, grad: torch.Tensor, lr: float) -> None:
        state = self.state[weight]
        if not state:
            state.update({name: torch.zeros_like(weight) for name in ("mean", "square", "peak")})
            state.update(step=0, slow=weight.clone())
        state["step"] += 1
        size = lr * math.sqrt(1 - SQUARE_DECAY ** state["step"]) / (1 - MOMENTUM ** state["step"])
        _, _, mean, square, peak = tensors = weight, grad, state["mean"], state["square"], state["peak"]
        if all(kernels.supports_tensor(tensor) and tensor.is_contiguous() for tensor in tensors):
            apply_update(*(array.ravel() for array in kernels.to_arrays(*tensors)), size)
            torch.autograd.graph.increment_version(weight)
        else:
            peak.clamp_(min=square.lerp_(grad.square(), SQUARE_RATE))
            weight.addcdiv_(mean.lerp_(grad, 1 - MOMENTUM), F.softplus(peak.sqrt(), SMOOTHNESS), value=-size)
        if state["step"] % LOOKAHEAD_STEPS == 0:
            weight.copy_(state["slow"].lerp_(weight, LOOKAHEAD_RATE))
