import numpy as np
import torch
from torch import Tensor, nn

from .arguments import Positive, checked

AGE_GRID = torch.logspace(0, 12, 4096, device="cpu")


class Forgetting(nn.Module):
    """Ebbinghaus's curve: w = k / ((log₁₀ t)ᶜ + k). Override `forward` for another non-increasing curve.

    Args:
        k: The larger it is, the more is kept.
        c: The larger it is, the faster old memories fade.

    Example:
        >>> Forgetting(k=1, c=1)(torch.tensor([1.0, 10.0, 1000.0]))
        tensor([1.0000, 0.5000, 0.2500])
    """

    test_conditions: tuple[str, ...] = ("k", "c")

    @checked
    def __init__(self, k: Positive = 1.84, c: Positive = 1.25) -> None:
        super().__init__()
        self.k, self.c = k, c

    def forward(self, age: Tensor) -> Tensor:
        """Weights between 0 and 1, with the shape of `age`. The newest memory's age is 1."""
        return self.k / (age.log10() ** self.c + self.k)

    def compute_age(self, weight: Tensor) -> Tensor:
        """The inverse of `forward`, interpolated from its values so that it follows an override."""
        ages = np.interp(-weight.cpu().numpy(), -self(AGE_GRID.to(weight.device)).cpu().numpy(), AGE_GRID.numpy())
        return torch.as_tensor(ages).to(weight)
