"""The recurrent trunk of an actor or a critic."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from metacog.components import Cascade, Linear
from metacog.components.layers import disable_autocast, to_full_precision
from metacog.rl.spaces import ByteInputModule

RELU_GAIN = nn.init.calculate_gain("relu")
COLOUR_FREQUENCY = 0.2  # radians for each of a channel's 256 levels


def initialise_layer[Layer: (Linear, nn.Conv2d)](layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class ConvEncoder(ByteInputModule):
    """A convolution over `(batch_size, height, width, channels)`, flattened.

    With `positions`, sin and cos of 2ᵏπp are appended, for k = 0, 1 and each coordinate p in [−1, 1].
    """

    def __init__(
        self, template: np.ndarray, has_counts: bool, channels: int, positions: bool, pixels: tuple[float, float]
    ) -> None:
        super().__init__(has_counts)
        height, width = template.shape[0] - 2, template.shape[1] - 2
        self.centre, self.scale = pixels if template.dtype == np.uint8 else (0.0, 1.0)
        self.convolution = initialise_layer(nn.Conv2d(template.shape[2], channels, 3), RELU_GAIN)
        coordinates = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
        angles = torch.pi * torch.cat([coordinates, 2 * coordinates], dim=1)
        encodings = torch.cat([angles.sin(), angles.cos()], dim=1).flatten()
        self.positions = nn.Buffer(encodings if positions else torch.ones(0))
        self.feature_size = height * width * channels + len(self.positions)

    def forward(self, images: Tensor) -> Tensor:
        inputs = (images - self.centre) / self.scale if self.has_counts is None else images
        maps = self.convolution(inputs.permute(0, 3, 1, 2))
        features = to_full_precision(maps.permute(0, 2, 3, 1).flatten(1)).relu()
        return torch.cat([features, self.positions.expand(len(images), -1)], 1) if len(self.positions) else features


def locate_player(height: int, width: int) -> tuple[int, int]:
    """The row and column of a player's own tile in its view of a substrate."""
    return height - 2, width // 2


class ColourEncoder(nn.Module):
    """Fixed random features of each tile's colour, for a substrate's view of shape `(batch_size, height, width, 3)`.

    They separate similar colours. They are centred, so that a rare tile stands out, and divided by 1 + d², where d is
    the tile's distance from the player.
    """

    def __init__(self, template: np.ndarray, feature_count: int) -> None:
        super().__init__()
        height, width, channel_count = template.shape
        positions = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        offsets = positions - torch.tensor(locate_player(height, width))
        self.gains = nn.Buffer(1 / (1 + offsets.square().sum(1, keepdim=True)))
        self.frequencies = nn.Buffer(COLOUR_FREQUENCY * torch.randn(channel_count, feature_count))
        self.means = nn.Buffer(torch.zeros(height * width, feature_count))
        self.feature_size = self.means.numel()

    def compute_features(self, images: Tensor) -> Tensor:
        with disable_autocast(images.device):  # half precision cannot resolve the phases
            return (images.flatten(1, 2).to(self.frequencies) @ self.frequencies).sin_()

    def initialise_means(self, images: Tensor, average_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Centre the features on those of `images`, unless they are centred already."""
        if not self.means.any():
            self.means.copy_(average_over_ranks(self.compute_features(images).mean(0)))

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_features(images).sub_(self.means).mul_(self.gains).flatten(1)


class Trunk(nn.Module):
    """x = encoder(observation); h = GRU(x, h), which a cascade may settle; y = LayerNorm(h)."""

    def __init__(
        self,
        template: np.ndarray,
        create_encoder: Callable[[], ConvEncoder | ColourEncoder],
        hidden_size: int,
        layer_count: int,
        cascade: Cascade | None,
    ) -> None:
        super().__init__()
        first = create_encoder() if template.ndim == 3 and min(template.shape[:2]) >= 3 else nn.Flatten()
        self.encoder, self.hidden_size = nn.Sequential(first), hidden_size
        feature_size = template.size if isinstance(first, nn.Flatten) else first.feature_size
        for input_size in [feature_size] + [hidden_size] * (layer_count - 1):
            layer = initialise_layer(Linear(input_size, hidden_size), RELU_GAIN)
            self.encoder.extend([layer, nn.LayerNorm(hidden_size), nn.ReLU()])
        self.input, self.recurrent = (initialise_layer(Linear(hidden_size, 3 * hidden_size)) for _ in range(2))
        self.norm, self.cascade = nn.LayerNorm(hidden_size), cascade

    def step_gru(self, drive: Tensor, h: Tensor) -> Tensor:
        """`nn.GRUCell`, with the input's product `drive` computed once for all steps and ticks."""
        size, recurrent = self.hidden_size, self.recurrent(h)
        reset, update = (drive[..., :-size] + recurrent[..., :-size]).sigmoid().chunk(2, -1)
        return torch.addcmul(drive[..., -size:], reset, recurrent[..., -size:]).tanh().lerp(h, update)

    def forward(self, observations: Tensor, h: Tensor, is_first: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """x, y and the last h, for `observations` of shape `(step_count, sequence_count, player_count, ...)`.

        h is zeroed before the steps that `is_first`, of shape `(step_count, sequence_count)`, marks.
        """
        x = self.encoder(observations.flatten(0, 2).to(h.dtype)).unflatten(0, observations.shape[:3])
        states = []
        for step, drive in enumerate(self.input(x)):
            h = h if is_first is None else h * ~is_first[step, :, None, None]
            step_gru = partial(self.step_gru, drive)
            h = step_gru(h) if self.cascade is None else self.cascade.settle(step_gru, h)
            states.append(h)
        return x, self.norm(torch.stack(states)), h
