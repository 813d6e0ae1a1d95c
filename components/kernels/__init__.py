"""numba kernels for dropout and cascades on the CPU, as PyTorch operators that autograd and `vmap` accept.

The operators take any number of leading dimensions, one for each level of `vmap`.
"""

import math
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from . import masks, sigmoid
from .simd import LANES

MAX_JACOBIAN_SIZE = 2**23  # in floats; a larger one is computed again in the backward pass, a part at a time


def supports_tensor(x: Tensor) -> bool:
    """Whether the kernels accept `x`."""
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def draw_row_keys(x: Tensor) -> Tensor:
    """A random key for each row of `x`, which determines the row's dropout masks."""
    return torch.randint(2**62, x.shape[:-1], device=x.device)


def to_arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def batch_operator(operator: Any, operand_count: int, output_dims: Any, info: Any, dims: Any, *inputs: Any) -> Any:
    """The `vmap` rule of an operator whose first `operand_count` inputs have equal leading dimensions."""
    operands = [
        operand.expand(info.batch_size, *operand.shape) if dim is None else operand.movedim(dim, 0)
        for operand, dim in zip(inputs[:operand_count], dims, strict=False)
    ]
    return operator(*operands, *inputs[operand_count:]), output_dims


@torch.library.custom_op("metacog::draw_dropout_mask", mutates_args=())
def draw_dropout_mask(keys: Tensor, unit_count: int, p: float) -> Tensor:
    """A mask for each key."""
    mask = keys.new_empty((*keys.shape, unit_count), dtype=torch.float32)
    masks.draw_masks(*to_arrays(keys.flatten()), p, mask.view(-1, unit_count).numpy())
    return mask


@torch.library.custom_op("metacog::draw_mean_mask", mutates_args=())
def draw_mean_mask(needed: Tensor, keys: Tensor, p: float, tick_weights: Tensor) -> Tensor:
    """The weighted mean of a fresh mask for each tick where `needed` is nonzero, and zero elsewhere."""
    mask, shape = needed.new_zeros(needed.shape), (-1, needed.shape[-1])
    masks.average_masks(
        *to_arrays(needed.reshape(shape), keys.flatten()), p, *to_arrays(tick_weights, mask.view(shape))
    )
    return mask


def pad_to_lanes(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % LANES)) if x.shape[-1] % LANES else x


def pack_operands(hidden: Tensor, weight: Tensor, bias: Tensor, keys: Tensor, p: float) -> list[Tensor]:
    """The operands in the kernels' layout, with `weight` scaled as dropout scales its input."""
    unit_count, network_count = weight.shape[-1], weight.shape[:-2].numel()
    weight = pad_to_lanes(weight.mT).reshape(network_count, unit_count, -1, LANES)
    bias = pad_to_lanes(bias).reshape(network_count, -1, LANES)
    return [
        hidden.reshape(network_count, -1, unit_count),
        weight.transpose(1, 2).clone(memory_format=torch.contiguous_format).div_(1 - p),
        bias,
        keys.reshape(network_count, -1),
    ]


def compute_means(operands: list[Tensor], p: float, tick_weights: Tensor, max_size: float) -> tuple[Tensor, Tensor]:
    """The kernel's two results. The second is empty if it would have more than `max_size` entries."""
    hidden, _, bias, keys = operands
    term_count, width = int(np.count_nonzero(hidden.detach().numpy() != 0)) + keys.numel(), bias[0].numel()
    means = hidden.new_empty((*keys.shape, width))
    jacobians = hidden.new_empty((term_count if term_count * width <= max_size else 0, width))
    sigmoid.compute_means(*to_arrays(*operands), p, *to_arrays(tick_weights, means, jacobians))
    return means, jacobians


@torch.library.custom_op("metacog::run_sigmoid_cascade", mutates_args=())
def run_sigmoid_cascade(
    hidden: Tensor, weight: Tensor, bias: Tensor, keys: Tensor, p: float, tick_weights: Tensor, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    """The weighted mean over ticks of dropout → linear → sigmoid on a ReLU's output, and what its gradient needs."""
    operands = pack_operands(hidden, weight, bias, keys, p)
    means, jacobians = compute_means(operands, p, tick_weights, needs_grad * MAX_JACOBIAN_SIZE)
    return means[..., : bias.shape[-1]].reshape(*keys.shape, -1).contiguous(), jacobians


def save_operands(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.p, ctx.tick_weights, _ = inputs
    ctx.save_for_backward(*operands, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def backpropagate_sigmoid_cascade(ctx: Any, grad_means: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_means is None:
        return (None,) * 7
    if torch.is_grad_enabled():
        raise NotImplementedError("A fused cascade has no second derivative; use `cascade.trace(module, x)[-1]`.")
    hidden, weight, bias, keys, jacobians = ctx.saved_tensors
    operands, width = pack_operands(hidden, weight, bias, keys, ctx.p), bias.shape[-1]
    (network_count, row_count), parts = operands[3].shape, [(slice(None), slice(None))]
    grad_means = pad_to_lanes(grad_means).reshape(network_count, row_count, -1)
    grad_hidden, grad_weight, grad_bias = (operand.new_zeros(operand.shape) for operand in operands[:3])
    if not (is_saved := len(jacobians) > 0):
        step = -(-MAX_JACOBIAN_SIZE // operands[1][0].numel())
        starts = product(range(network_count), range(0, row_count, step))
        parts = [(slice(network, network + 1), slice(row, row + step)) for network, row in starts]
    for networks, rows in parts:
        part = [operands[0][networks, rows], operands[1][networks], operands[2][networks], operands[3][networks, rows]]
        if not is_saved:
            jacobians = compute_means(part, ctx.p, ctx.tick_weights, math.inf)[1]
        grads = grad_means[networks, rows], grad_hidden[networks, rows], grad_weight[networks], grad_bias[networks]
        sigmoid.add_gradients(*to_arrays(*part[:2], jacobians, *grads))
    return (
        grad_hidden.view(hidden.shape),
        grad_weight.mT.flatten(1, 2)[:, :width].reshape(weight.shape) / (1 - ctx.p),
        grad_bias.flatten(1)[:, :width].reshape(bias.shape),
        *[None] * 4,
    )


run_sigmoid_cascade.register_autograd(backpropagate_sigmoid_cascade, setup_context=save_operands)
run_sigmoid_cascade.register_vmap(partial(batch_operator, run_sigmoid_cascade, 4, (0, None)))
draw_dropout_mask.register_vmap(partial(batch_operator, draw_dropout_mask, 1, 0))
draw_mean_mask.register_vmap(partial(batch_operator, draw_mean_mask, 2, 0))
