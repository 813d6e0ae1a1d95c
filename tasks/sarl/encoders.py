"""From observations to features z."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.components import Linear
from metacog.rl.spaces import to_floats

from .sparse_convolution import POOLED_GAIN, SparseConvolution, supports_filters

MAX_FEATURE_SIZE = 16_384  # the widest input of a wager
STRIDED_FEATURE_SIZE = 8_192
MAX_GRID_SIDE = 16  # anything larger is an image, which may be strided


class DenseEncoder(Linear):
    """ReLU(Wx + b), for observations that are not a grid."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(to_floats(input).reshape(len(input), -1)).relu()


class ConvEncoder(nn.Conv2d):
    """ReLU(convolution) of `(row_count, height, width, in_channels)`, as one row of features for each state.

    The first `channels` filters give a feature at every position, with the channels last. The first `pooled_channels`
    then give their maximum over the positions, so that a local pattern need not be learned anew at each of them.
    """

    def __init__(self, in_channels: int, channels: int, stride: int = 1, pooled_channels: int = 0) -> None:
        super().__init__(in_channels, max(channels, pooled_channels), get_kernel_size(stride), stride)
        self.channels, self.pooled_channels = channels, pooled_channels

    def compute_filters(self) -> Tensor:
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        filters, is_grid = self.compute_filters(), input.dtype == torch.bool and self.stride == (1, 1)
        bias: Any = self.bias
        if is_grid and input.shape[-1] == self.in_channels and supports_filters(filters):
            tensors = input[None], filters[None], bias[None]
            return SparseConvolution.apply(*tensors, self.channels, self.pooled_channels)[0].squeeze(0)
        if is_grid:  # on a GPU, vmap would make `conv2d` a grouped convolution, which is slow with so few channels
            patches = input.unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1).flatten(3).to(get_product_dtype(filters))
            maps = F.linear(patches, filters.movedim(1, -1).flatten(1)).flatten(1, 2)
        else:
            maps = F.conv2d(to_floats(input).permute(0, 3, 1, 2), filters, None, self.stride).flatten(2).mT
        local = (maps[..., : self.channels] + bias[: self.channels]).flatten(1)
        pooled = maps[..., : self.pooled_channels].max(1).values + bias[: self.pooled_channels]
        return torch.cat([local, POOLED_GAIN * pooled], dim=1).relu()


class MixingEncoder(ConvEncoder):
    """A 1×1 convolution comes first. It is linear, and so folds into the filters and leaves the input sparse."""

    def __init__(self, in_channels: int, *arguments: int) -> None:
        super().__init__(in_channels, *arguments)
        self.mix = nn.Parameter(torch.eye(in_channels))

    def compute_filters(self) -> Tensor:
        return torch.einsum("ocyx,ci->oiyx", self.weight, self.mix).to(self.weight.dtype)


class RectifiedMixingEncoder(ConvEncoder):
    """The paper's: a 1×1 convolution and a ReLU come first."""

    def __init__(self, in_channels: int, *arguments: int) -> None:
        super().__init__(in_channels, *arguments)
        self.mix = Linear(in_channels, in_channels)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.mix(to_floats(input)).relu())


def get_product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which products with `weight` are computed."""
    device_type = weight.device.type
    is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_cast else weight.dtype


def get_kernel_size(stride: int) -> int:
    return max(3, 2 * stride)


def count_positions(shape: tuple[int, ...], stride: int) -> int:
    """The positions at which a `ConvEncoder` applies its filters to observations of `shape`."""
    return math.prod((side - get_kernel_size(stride)) // stride + 1 for side in shape[:2])


def choose_stride(shape: tuple[int, ...], channels: int) -> int:
    """1, unless an image would give over `MAX_FEATURE_SIZE` features. An 84×84 image gets DQN's stride of 4."""
    stride = 1
    if len(shape) == 3 and channels * count_positions(shape, 1) > MAX_FEATURE_SIZE and max(shape[:2]) > MAX_GRID_SIDE:
        max_positions = STRIDED_FEATURE_SIZE / channels
        while count_positions(shape, stride) > max_positions and get_kernel_size(stride + 1) <= min(shape[:2]):
            stride += 1
    return stride
