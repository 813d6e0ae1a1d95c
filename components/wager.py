from copy import deepcopy
from typing import Literal

from torch import Tensor, nn

from .arguments import DropoutRate, Positive, Width, checked
from .cascade import Cascade
from .layers import Dropout, Linear


class SecondOrderWager(nn.Module):
    """A network that compares another's inputs and outputs, and wagers on them (Pasquali et al., 2010).

    Override `compare` to change its input.

    Args:
        features: The width of the inputs and of the outputs.
        hidden: The width of the comparator layer; `features` by default.
        dropout: The comparator layer's dropout rate.
        units: One wagering unit, or a high and a low one.
        cascade: Lets the comparator layer settle over ticks.
        detach: Keeps the wager's gradient out of the first-order network.
        spread: The comparator's weights start uniform on ± this. The paper's 1 is very large for a wide input.

    Example:
        >>> import torch
        >>> inputs, outputs = torch.rand(2, 5, 8)
        >>> SecondOrderWager(features=8, cascade=Cascade())(inputs, outputs).shape
        torch.Size([5])
    """

    @checked
    def __init__(
        self,
        features: Width,
        hidden: Width | None = None,
        dropout: DropoutRate = 0.5,
        units: Literal[1, 2] = 2,
        cascade: Cascade | None = None,
        detach: bool = False,
        spread: Positive = 1.0,
    ) -> None:
        super().__init__()
        self.features, self.units, self.detach = features, units, detach
        self.comparison_size = self.comparison_width(features)
        comparison = Linear(self.comparison_size, hidden or features)
        self.comparator = nn.Sequential(comparison, nn.ReLU(), Dropout(dropout))
        self.bet = Linear(hidden or features, units)
        self.cascade = deepcopy(cascade)  # a factory hands every network the same object
        nn.init.uniform_(comparison.weight, -spread, spread)
        nn.init.uniform_(self.bet.weight, 0, 0.1)

    def compare(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The comparator layer's input, with shape `(row_count, comparison_width(features))`."""
        return inputs - outputs

    def comparison_width(self, features: int) -> int:
        """The width of what `compare` returns."""
        return features

    def compute_hidden(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The comparator layer's activation, with shape `(row_count, hidden)`."""
        if self.detach:
            inputs, outputs = inputs.detach(), outputs.detach()
        comparison = self.compare(inputs, outputs)
        if comparison.shape[-1] != self.comparison_size:
            raise ValueError(
                f"`compare` returned {comparison.shape[-1]} columns, and `comparison_width` {self.comparison_size}."
            )
        return self.comparator(comparison) if self.cascade is None else self.cascade(self.comparator, comparison)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The log-odds of a high wager, with shape `(row_count,)`, from two tensors of `(row_count, features)`."""
        logits = self.bet(self.compute_hidden(inputs, outputs))
        return logits.squeeze(-1) if self.units == 1 else logits[..., 0] - logits[..., 1]
