"""Adaptive standardisation of the critic's targets."""

import torch
from torch import Tensor, nn

from metacog.components import Linear

DECAY, MIN_VARIANCE = 0.99999, 0.01


class PopArt(Linear):
    """A value head that predicts standardised returns (van Hasselt et al., 2016). Their mean and std start at 0, 1."""

    def __init__(self, feature_size: int, value_count: int) -> None:
        super().__init__(feature_size, value_count)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        self.sums = nn.Buffer(torch.zeros(3, dtype=torch.float64))  # of 1, of returns and of their squares, decaying
        self.mean, self.std = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(()))

    def standardise_returns(self, returns: Tensor) -> Tensor:
        return (returns - self.mean) / self.std

    def unstandardise_values(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.mean, values, self.std)

    @torch.no_grad()
    def update_statistics(self, sums: Tensor) -> None:
        """Add a batch's `sums`, and rescale the weights so that the unstandardised values are unchanged."""
        self.sums.mul_(DECAY).add_(sums)
        mean, mean_square = self.sums[1:] / self.sums[0].clamp(min=1)
        std = (mean_square - mean**2).clamp(min=MIN_VARIANCE).sqrt()
        self.weight.mul_(self.std / std)
        self.bias.copy_((self.unstandardise_values(self.bias) - mean) / std)
        self.mean.copy_(mean)
        self.std.copy_(std)
