"""Drop-in replacements for two of PyTorch's layers, and helpers for precision and training modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import kernels

MIN_ONEDNN_MULTIPLICATIONS = 2**22  # below this, oneDNN's overhead exceeds its gain
HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def to_full_precision(x: Tensor) -> Tensor:
    """`x` in float32 if it is in half precision, and otherwise unchanged."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def is_autocast_enabled(device: torch.device) -> bool:
    """`device` may be the meta device, which PyTorch's function refuses."""
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocast_enabled(device) else nullcontext()


@lru_cache(256)
def get_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A shared, read-only `torch.tensor(values)`. Copying to a GPU at every step would prevent a CUDA graph."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


class WideProduct(torch.autograd.Function):
    """PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN is twice as fast."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        grad_weight = None
        if needs_grad[1]:  # in the weight's own layout, since adding up gradients across layouts is slow
            grad_weight = apply_linear(grad.T, input.T) if weight.is_contiguous() else apply_linear(input.T, grad.T).T
        return (
            apply_linear(grad, weight.T) if needs_grad[0] else None,
            grad_weight,
            grad.sum(0) if needs_grad[2] else None,
        )


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a result in the dtype of `weight` under autocast too, since bf16 sigmoids reduce accuracy."""
    if (
        input.dim() == 2
        and len(input) * weight.numel() >= MIN_ONEDNN_MULTIPLICATIONS
        and HAS_AVX512
        and kernels.supports_tensor(input)
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
    ):
        return WideProduct.apply(input, weight, bias)
    return F.linear(input, weight, bias).to(weight.dtype)


class Linear(nn.Linear):
    """`nn.Linear`, with the same arguments and shapes. Under autocast only its matrix product is in half precision.

    Example:
        >>> with torch.autocast("cpu", torch.bfloat16):
        ...     Linear(4, 3)(torch.ones(2, 4)).dtype
        torch.float32
    """

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """`nn.Dropout`, with the same arguments and shapes, and masks that are faster to draw on a CPU.

    Example:
        >>> Dropout(p=0.5)(torch.ones(100)).unique()
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.dim() and kernels.supports_tensor(input)):
            return super().forward(input)
        return input * kernels.draw_dropout_mask(kernels.draw_row_keys(input), input.shape[-1], self.p)


@contextmanager
def preserve_modes(module: nn.Module) -> Iterator[None]:
    """Restore the training mode of every submodule on exit."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        yield
    finally:
        for submodule, training in modes.items():  # parents come first
            if submodule.training != training:
                submodule.train(training)
