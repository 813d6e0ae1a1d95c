import math
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from metacog.components import Cascade, Linear
from metacog.components.layers import apply_linear
from metacog.rl.spaces import ByteInputModule
from metacog.step import apply_cascade

from .encoders import ConvEncoder, DenseEncoder, MixingEncoder, RectifiedMixingEncoder, count_positions


class QNetworkOutput(NamedTuple):
    """z, h, Q and, if Q is read from it, u. Each has a row for each state."""

    features: Tensor
    hidden: Tensor
    values: Tensor
    reconstruction: Tensor | None = None

    def select_rows(self, rows: slice) -> "QNetworkOutput":
        return QNetworkOutput._make(None if field is None else field[rows] for field in self)


class QNetwork(ByteInputModule):
    """The paper's: features z, a bottleneck h, a reconstruction u that the cascade settles, and Q = W₃u."""

    mixing_encoder: ClassVar[type[ConvEncoder]] = RectifiedMixingEncoder

    def __init__(
        self,
        shape: tuple[int, ...],
        action_count: int,
        channels: int,
        hidden: int,
        cascade: Cascade | None,
        mixes_channels: bool,
        stride: int = 1,
        has_counts: bool = False,
        pooled_channels: int = 0,
        dueling: bool = False,
    ) -> None:
        super().__init__(has_counts)
        self.sense: ConvEncoder | DenseEncoder
        if len(shape) == 3 and min(shape[:2]) >= 3:
            conv_class = self.mixing_encoder if mixes_channels else ConvEncoder
            self.sense = conv_class(shape[2], channels, stride, pooled_channels)
            self.feature_size = channels * count_positions(shape, stride) + pooled_channels
        else:
            self.sense, self.feature_size = DenseEncoder(math.prod(shape), hidden), hidden
        self.encoder, self.cascade = Linear(self.feature_size, hidden), cascade
        self.build_head(hidden, action_count)
        self.state_value = Linear(self.readout.in_features, 1) if dueling else None

    def build_head(self, hidden: int, action_count: int) -> None:
        self.decoder = nn.Sequential(Linear(hidden, self.feature_size), nn.ReLU())
        self.readout = Linear(self.feature_size, action_count)

    def read_values(self, x: Tensor) -> Tensor:
        """With `dueling`, all actions share one term, which every transition trains."""
        return self.readout(x) if self.state_value is None else self.readout(x) + self.state_value(x)

    def forward_features(self, states: Tensor) -> QNetworkOutput:
        z = self.sense(states if self.has_counts is None else states.float())
        h = self.encoder(z).relu()
        u = apply_cascade(self.cascade, self.decoder, h)
        return QNetworkOutput(z, h, self.read_values(u), u)

    def reconstruct_features(self, output: QNetworkOutput) -> Tensor:
        return cast(Tensor, output.reconstruction)

    def forward(self, states: Tensor) -> Tensor:
        return self.forward_features(states).values

    def restore_plasticity(self) -> None:
        """Restore the initial effective learning rate, if that is possible without changing the Q-values."""


class CompactQNetwork(QNetwork):
    """Q is read from a normalised h, and u = ReLU(W₁ᵀh) is made only for a wager.

    The paper's cascade repeats one deterministic pass, and so changes nothing. This one settles h under
    lateral connections: the drive at each tick is ReLU(LayerNorm(W₁z) + Rh).
    """

    mixing_encoder = MixingEncoder

    def build_head(self, hidden: int, action_count: int) -> None:
        self.norm, self.readout = nn.LayerNorm(hidden), Linear(hidden, action_count)
        if self.cascade is not None:
            self.lateral = nn.Parameter(torch.zeros(hidden, hidden))

    def forward_features(self, states: Tensor) -> QNetworkOutput:
        z = self.sense(states if self.has_counts is None else states.float())
        drive = self.norm(self.encoder(z))
        h = drive.relu()
        if self.cascade is not None:
            start = h if self.cascade.start == "first" else torch.zeros_like(h)
            h = self.cascade.settle(lambda h: (drive + h @ self.lateral).relu_(), start)
        return QNetworkOutput(z, h, self.read_values(h))

    def reconstruct_features(self, output: QNetworkOutput) -> Tensor:
        return apply_linear(output.hidden, self.encoder.weight.T).relu()

    @torch.no_grad()
    def restore_plasticity(self) -> None:
        """Rescale the weights below the LayerNorm, which cancels any scale. Larger weights change more slowly."""
        scale: Tensor | float = 1.0
        for layer in (self.sense, self.encoder):
            factor = (len(layer.weight) / 3) ** 0.5 / layer.weight.norm()  # to PyTorch's initial norm
            scale = scale * factor
            layer.weight.mul_(factor)
            cast(Tensor, layer.bias).mul_(scale)
