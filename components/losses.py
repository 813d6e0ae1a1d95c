import torch
from torch import Tensor, nn

from .arguments import Weight, checked


class ContractiveLoss(nn.Module):
    """Binary cross-entropy plus a contractive penalty (Rifai et al., 2011), summed over the batch.

    As in MAPS, the penalty is the formula for sigmoid units, although the hidden units are ReLUs.

    Args:
        weight: The penalty's weight.

    Example:
        >>> outputs, targets = torch.full((1, 2), 0.5), torch.tensor([[0.0, 1.0]])
        >>> ContractiveLoss()(outputs, targets, hidden=torch.zeros(1, 3), encoder_weight=torch.ones(3, 2))
        tensor(1.3863)
    """

    @checked
    def __init__(self, weight: Weight = 1e-4) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, outputs: Tensor, targets: Tensor, hidden: Tensor, encoder_weight: Tensor) -> Tensor:
        """The scalar loss.

        Args:
            outputs: Probabilities, with shape `(row_count, output_size)`.
            targets: Zeros and ones, of the same shape.
            hidden: Shape `(row_count, hidden_size)`.
            encoder_weight: Shape `(hidden_size, input_size)`.
        """
        return self.compute_cross_entropy(outputs, targets) + self.weight * self.compute_penalty(hidden, encoder_weight)

    def compute_cross_entropy(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy against targets of 0 or 1.

        PyTorch's is several times slower on a CPU, and raises on one diverged seed's NaN. Its epsilon is also 1e-12.
        """
        likelihood = (outputs * (2 * targets).sub_(1)).add_(1 - targets)
        return -likelihood.add_(1e-12).log().sum()

    @staticmethod
    def compute_penalty(hidden: Tensor, encoder_weight: Tensor) -> Tensor:
        """Σⱼ (hⱼ(1 − hⱼ))² ‖row j of W‖², with W held constant."""
        slopes = torch.addcmul(hidden, hidden, hidden, value=-1).square().sum(0)
        return (slopes * encoder_weight.detach().square().sum(1)).sum()
