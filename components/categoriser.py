import torch
from torch import Tensor, nn

from .arguments import Positive, checked
from .layers import disable_autocast

NOVEL = -1


class Categoriser(nn.Module):
    """The conceptual self (Jiang & Luo, 2024): a linear layer whose weights are the labels of categories.

    A state gets the best-scoring label, unless that is beyond `radius`. Override `scores` for another similarity.

    Args:
        radius: The maximum distance between a state and the label of its category.

    Example:
        >>> states, labels = torch.tensor([[[4.5], [9.0]]]), torch.tensor([[[0.0], [5.0]]])
        >>> Categoriser(radius=1)(states, labels, label_mask=torch.tensor([[True, True]]))
        tensor([[ 1, -1]])
    """

    test_conditions: tuple[str, ...] = ("radius",)

    @checked
    def __init__(self, radius: Positive = 2.0) -> None:
        super().__init__()
        self.radius = radius

    def scores(self, states: Tensor, labels: Tensor) -> Tensor:
        """2m·s − ‖m‖² − ‖s‖² + radius², with shape `(agent_count, state_count, label_count)`. A match is above 0."""
        bias = self.radius**2 - labels.square().sum(2)[:, None] - states.square().sum(2, keepdim=True)
        return torch.baddbmm(bias, states, labels.mT, alpha=2)

    def forward(self, states: Tensor, labels: Tensor, label_mask: Tensor) -> Tensor:
        """Each state's category, or −1 if it is novel, with shape `(agent_count, state_count)`.

        Args:
            states: Shape `(agent_count, state_count, width)`.
            labels: Shape `(agent_count, label_count, width)`.
            label_mask: Shape `(agent_count, label_count)`: which labels are in use.
        """
        with disable_autocast(states.device):
            best, category = self.scores(states, labels).masked_fill(~label_mask[:, None], -torch.inf).max(2)
        return category.where(best > 0, NOVEL)
