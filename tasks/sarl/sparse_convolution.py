"""A `ConvEncoder` of stride 1, for boolean grids on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack

from metacog.components.kernels import supports_tensor, to_arrays
from metacog.components.kernels.masks import Floats, Integers
from metacog.components.kernels.simd import (
    LANES,
    broadcast_scalar,
    inlined,
    is_greater,
    kernel,
    load_vector,
    maximum,
    store_vector,
)

POOLED_GAIN = 2  # pooled features are few, and would have little weight beside the others


def supports_filters(filters: Tensor) -> bool:
    """Whether the kernels accept `filters` now. Of the transforms in `torch.func`, they run only under vmap."""
    transforms = {interpreter.key() for interpreter in get_interpreter_stack() or ()}
    return len(filters) % LANES == 0 and supports_tensor(filters) and transforms <= {TransformType.Vmap}


class SparseConvolution(torch.autograd.Function):
    """Few of a MinAtar state's cells are set, and adding up only their weights is several times faster.

    Every tensor has a leading dimension for the seed. The second result returns the kernels' layouts for the backward
    pass. It is a function, since vmap would unpack a list.
    """

    @staticmethod
    def forward(
        states: Tensor, weight: Tensor, bias: Tensor, channels: int, pooled_channels: int
    ) -> tuple[Tensor, Any]:
        seed_count, count, height, width, _ = states.shape
        features = weight.new_empty(seed_count, count, (height - 2) * (width - 2) * channels + pooled_channels)
        layouts = []
        for grids, *arrays in zip(*to_arrays(states, weight.movedim(1, -1), bias, features), strict=True):
            layouts.append((grids.shape, np.flatnonzero(grids), channels, np.zeros((count, pooled_channels), np.int64)))
            convolve_sparse(*layouts[-1], *arrays)
        return features.relu_(), partial(list, layouts)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.weight_shape, ctx.get_layouts = inputs[1].movedim(1, -1).shape, output[1]
        ctx.save_for_backward(output[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        grad = torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0)
        grad_weight, grad_bias = grad.new_zeros(ctx.weight_shape), grad.new_zeros(len(grad), ctx.weight_shape[-1])
        for layout, *arrays in zip(ctx.get_layouts(), *to_arrays(grad, grad_weight, grad_bias), strict=True):
            accumulate_gradients(*layout, *arrays)
        return None, grad_weight.movedim(-1, 1), grad_bias, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        tensors = [
            (x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)
            for x, dim in zip(inputs[:3], in_dims, strict=False)
        ]
        features, layouts = SparseConvolution.apply(*tensors, *inputs[3:])
        return (features.unflatten(0, (info.batch_size, -1)), layouts), (0, None)


# Both kernels take the states' `shape`, the flat indices of their set `cells`, the count of unpooled `channels`, and
# `maxima`, the position of each pooled feature. Their grid is padded by two, so that every cell reaches nine positions.


@inlined
def create_workspace(shape: Any, cells: Integers, filter_count: int) -> tuple[Any, Any, Any, Any, Any]:
    """The padded grid; each row's start in `cells`; each cell's position and first weight; each feature's position."""
    count, height, width, channels = shape
    positions, size = np.arange((height + 2) * (width + 2)).reshape(height + 2, width + 2), height * width * channels
    padded, starts = (
        np.zeros((positions.size, filter_count), np.float32),
        np.searchsorted(cells, size * np.arange(count + 1)),
    )
    return (
        padded,
        starts,
        positions[2:, 2:].repeat(channels),
        9 * (np.arange(size) % channels),
        positions[2:-2, 2:-2].flatten(),
    )


@kernel
def convolve_sparse(
    shape: Any, cells: Integers, channels: int, maxima: Any, weight: Floats, bias: Floats, features: Floats
) -> None:
    stride, blocks, pooled_count = shape[2] + 2, len(bias) // LANES, maxima.shape[1]
    padded, starts, positions, weights, outputs = create_workspace(shape, cells, len(bias))
    peaks, peak_positions = np.zeros((2, len(bias)), np.float32)
    for row in range(shape[0]):
        for block in range(blocks):
            initial = load_vector(bias, block)
            for position in outputs:
                store_vector(padded, position * blocks + block, initial)
            for cell in range(starts[row], starts[row + 1]):
                corner, first = positions[cells[cell] - row * len(weights)], weights[cells[cell] - row * len(weights)]
                for tap in range(9):
                    index = (corner - tap // 3 * stride - tap % 3) * blocks + block
                    filters = load_vector(weight, (first + tap) * blocks + block)
                    store_vector(padded, index, load_vector(padded, index) + filters)
            peak = peak_position = broadcast_scalar(0)
            for position in outputs:
                activations = load_vector(padded, position * blocks + block)
                peak_position = maximum(peak_position, is_greater(activations, peak) * position)
                peak = maximum(activations, peak)
            store_vector(peaks, block, peak)
            store_vector(peak_positions, block, peak_position)
        for channel in range(channels):
            for i in range(len(outputs)):  # an unsigned index needs no check for wrapping around
                features[row, uint64(i * channels + channel)] = padded[uint64(outputs[i]), channel]
        for channel in range(pooled_count):
            features[row, len(outputs) * channels + channel] = POOLED_GAIN * peaks[channel]
            maxima[row, channel] = peak_positions[channel]


@kernel
def accumulate_gradients(
    shape: Any, cells: Integers, channels: int, maxima: Any, grad: Floats, grad_weight: Floats, grad_bias: Floats
) -> None:
    stride, blocks = shape[2] + 2, len(grad_bias) // LANES
    padded, starts, positions, weights, outputs = create_workspace(shape, cells, len(grad_bias))
    for row in range(shape[0]):
        for channel in range(channels):
            for i in range(len(outputs)):
                padded[uint64(outputs[i]), channel] = grad[row, uint64(i * channels + channel)]
        for channel in range(maxima.shape[1]):
            padded[maxima[row, channel], channel] += POOLED_GAIN * grad[row, len(outputs) * channels + channel]
        for block in range(blocks):
            for cell in range(starts[row], starts[row + 1]):
                corner, first = positions[cells[cell] - row * len(weights)], weights[cells[cell] - row * len(weights)]
                for tap in range(9):
                    index, position = (first + tap) * blocks + block, corner - tap // 3 * stride - tap % 3
                    cell_grad = load_vector(padded, position * blocks + block)
                    store_vector(grad_weight, index, load_vector(grad_weight, index) + cell_grad)
            total = load_vector(grad_bias, block)
            for position in outputs:
                total = total + load_vector(padded, position * blocks + block)
                store_vector(padded, position * blocks + block, broadcast_scalar(0))
            store_vector(grad_bias, block, total)
