"""An agent's predicted cost of a state, fitted to realised costs."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .arguments import Fraction, Positive, Width, checked
from .layers import apply_linear

Terms = tuple[Literal["state", "intrinsic", "remembered"], ...]


class Term(NamedTuple):
    """One term of the ridge regression. Its weights w are regularised by `penalty * ‖w − prior‖²`.

    Attributes:
        features: Shape `(agent_count, state_count, feature_size)`.
        prior: The value of each weight before any event.
        penalty: The regularisation coefficient.

    Example:
        >>> Term(torch.ones(2, 5, 1), prior=0, penalty=10).features.shape
        torch.Size([2, 5, 1])
    """

    features: Tensor
    prior: float
    penalty: float


class PersonalisedCost(nn.Module):
    """C(s) = a·s + b·IC(s) + c·C*(s) (Jiang & Luo, 2024). Each agent fits its own V = (a, b, c) by ridge regression.

    Override `terms` for other features.

    Args:
        width: The width of a state.
        use: The names of the terms to include.
        state_penalty: Regularises a towards 0.
        penalty: Regularises b and c towards 1.
        learns: If not, V stays at (0, 1, 1).
        discount: Multiplies the weight of all earlier events at each new one.

    Example:
        >>> states, intrinsic, remembered = torch.zeros(1, 2, 4), torch.ones(1, 2), torch.tensor([[0.0, 2.0]])
        >>> sum(PersonalisedCost(width=4)(states, intrinsic, remembered).values())
        tensor([[1., 3.]])
    """

    @checked
    def __init__(
        self,
        width: Width,
        use: Terms = ("state", "intrinsic", "remembered"),
        state_penalty: Positive = 100.0,
        penalty: Positive = 80.0,
        learns: bool = True,
        discount: Fraction = 1.0,
    ) -> None:
        super().__init__()
        if not use:
            raise ValueError("use: needs at least one term.")
        self.width, self.use, self.learns, self.discount = width, use, learns, discount
        self.state_penalty, self.penalty = state_penalty, penalty
        self.regression: dict[str, Tensor] = {}  # its shapes depend on `terms`, and are set by the first event

    def terms(self, states: Tensor, intrinsic: Tensor, remembered: Tensor) -> dict[str, Term]:
        """The regression's terms by name.

        Args:
            states: Shape `(agent_count, state_count, width)`.
            intrinsic: Shape `(agent_count, state_count)`: their intrinsic costs.
            remembered: Of the same shape: the costs stored in their categories' labels.
        """
        terms = {
            "state": Term(states, 0, self.state_penalty),
            "intrinsic": Term(intrinsic[..., None], 1, self.penalty),
            "remembered": Term(remembered[..., None], 1, self.penalty),
        }
        return {name: terms[name] for name in self.use}

    def forward(self, states: Tensor, intrinsic: Tensor, remembered: Tensor) -> dict[str, Tensor]:
        """Each weighted term, with shape `(agent_count, state_count)`. The cost is their sum."""
        terms = self.terms(states, intrinsic, remembered)
        widths = [term.features.shape[2] for term in terms.values()]
        weights = [term.prior for term in terms.values()]
        if self.regression:
            weights = self.regression["weights"].to(states)[:, None].split(widths, dim=2)
        return {name: (terms[name].features * weight).sum(2) for name, weight in zip(terms, weights, strict=True)}

    @torch.no_grad()
    def update_weights(self, states: Tensor, intrinsic: Tensor, remembered: Tensor, realised: Tensor) -> None:
        """Add the `realised` costs, of shape `(agent_count, state_count)`, and solve the regression again."""
        if not self.learns:
            return
        terms = self.terms(states, intrinsic, remembered).values()
        features = torch.cat([term.features for term in terms], dim=2).double().cpu()
        prior, penalty = torch.tensor([term[1:] for term in terms for _ in range(term.features.shape[2])]).double().T
        gram = features.mT @ features + self.discount * self.regression.get("gram", 0)
        moments = (features * realised.cpu()[..., None]).sum(1) + self.discount * self.regression.get("moments", 0)
        weights = torch.linalg.solve_ex(gram + penalty.diag(), moments + penalty * prior).result
        self.regression = {"gram": gram, "moments": moments, "weights": weights}

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.regression

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.regression = {name: value.cpu() for name, value in state.items()}


class Critic(PersonalisedCost):
    """The original JEPA's: the intrinsic cost, corrected by a regression on random Fourier features of the state.

    Args:
        width: The width of a state.
        features: The number of Fourier features.
        bandwidth: The length scale of the Gaussian kernel that they approximate.
        feature_penalty: Regularises the features' weights towards 0.
        use: The terms of `PersonalisedCost` to include beside them.
        **cost: The other arguments of `PersonalisedCost`.

    Example:
        >>> list(Critic(width=4)(torch.zeros(1, 2, 4), torch.ones(1, 2), torch.ones(1, 2)))
        ['intrinsic', 'critic']
    """

    @checked
    def __init__(
        self,
        width: Width,
        features: Width = 96,
        bandwidth: Positive = 2.5,
        feature_penalty: Positive = 1.0,
        use: Terms = ("intrinsic",),
        **cost: Any,
    ) -> None:
        super().__init__(width, use, **cost)
        self.feature_penalty = feature_penalty
        self.frequencies = nn.Buffer(torch.randn(features, width) / bandwidth)
        self.phases = nn.Buffer(2 * math.pi * torch.rand(features))

    def terms(self, states: Tensor, intrinsic: Tensor, remembered: Tensor) -> dict[str, Term]:
        fourier_features = apply_linear(states, self.frequencies, self.phases).cos() * (2 / len(self.phases)) ** 0.5
        return super().terms(states, intrinsic, remembered) | {
            "critic": Term(fourier_features, 0, self.feature_penalty)
        }
