"""Each kind of component inside a small network with one input and one output, so that checks can be shared."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from metacog.components import (
    Cascade,
    Categoriser,
    ContractiveLoss,
    DriftingContext,
    Dropout,
    EpisodicStore,
    Forgetting,
    Linear,
    PersonalisedCost,
    SecondOrderWager,
    TeacherDistiller,
    WagerTarget,
)

WIDTH, MAX_STORE_CAPACITY = 6, 24


class Harness(nn.Module):
    def sample_input(self, row_count: int) -> Tensor:
        return torch.rand(row_count, WIDTH)

    def get_output_shape(self, row_count: int) -> tuple[int, ...]:
        return (row_count,)


class CascadeHarness(Harness):
    def __init__(self, cascade: Cascade) -> None:
        super().__init__()
        self.component = cascade
        self.network = nn.Sequential(Linear(WIDTH, 16), nn.ReLU(), Dropout(0.2), Linear(16, 5), nn.Sigmoid())

    def get_output_shape(self, row_count: int) -> tuple[int, ...]:
        return row_count, 5

    def forward(self, x: Tensor) -> Tensor:
        return self.component(self.network, x)


class WagerHarness(Harness):
    def __init__(self, wager: SecondOrderWager) -> None:
        super().__init__()
        self.component = wager

    def sample_input(self, row_count: int) -> Tensor:
        return torch.rand(row_count, 2, self.component.features)

    def forward(self, x: Tensor) -> Tensor:
        return self.component(x[:, 0], x[:, 1])


class TargetHarness(Harness):
    def __init__(self, target: WagerTarget) -> None:
        super().__init__()
        self.component = target

    def forward(self, x: Tensor) -> Tensor:
        signals = {
            "inputs": x,
            "outputs": x.flip(1),
            "correct": x[:, 0] > 0.5,
            "strong": x[:, 1] > 0.5,
            "recent_rewards": x,
        }
        return self.component({name: signals.get(name, x[:, 2]) for name in self.component.needs})


class LossHarness(Harness):
    def __init__(self, loss: ContractiveLoss) -> None:
        super().__init__()
        self.component, self.encoder, self.decoder = loss, Linear(WIDTH, 8), Linear(8, WIDTH)

    def get_output_shape(self, row_count: int) -> tuple[int, ...]:
        return ()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.encoder(x).relu()
        return self.component(self.decoder(hidden).sigmoid(), x.round(), hidden, self.encoder.weight)


class DistillerHarness(Harness):
    """The student is a copy of the teacher that is perturbed. Its input is unknown, so its weights are the features."""

    def __init__(self, distiller: TeacherDistiller) -> None:
        super().__init__()
        self.component, self.student = distiller, deepcopy(distiller.teacher).requires_grad_(True)
        distiller.snapshot(self.student)
        self.perturb_student(0.1)

    @torch.no_grad()
    def perturb_student(self, distance: float) -> None:
        for weight in self.student.parameters():
            weight.add_(distance)

    def get_output_shape(self, row_count: int) -> tuple[int, ...]:
        return ()

    def forward(self, x: Tensor) -> Tensor:
        def compute_features(network: nn.Module) -> Tensor:
            return x[:, :1] * torch.cat([weight.flatten() for weight in network.parameters()])

        return self.component(self.student, compute_features(self.student).cos().mean(), compute_features)


class ContextHarness(Harness):
    def __init__(self, context: DriftingContext) -> None:
        super().__init__()
        self.component = context

    def get_output_shape(self, row_count: int) -> tuple[int, ...]:
        return row_count, WIDTH, self.component.dim

    def forward(self, x: Tensor) -> Tensor:
        return self.component(*x.shape)


class ForgettingHarness(Harness):
    def __init__(self, forgetting: Forgetting) -> None:
        super().__init__()
        self.component = forgetting

    def sample_input(self, row_count: int) -> Tensor:
        return 1000 ** torch.rand(row_count)

    def forward(self, x: Tensor) -> Tensor:
        return self.component(x)


class CategoriserHarness(Harness):
    """A row is an agent: a state, and then three labels."""

    def __init__(self, categoriser: Categoriser) -> None:
        super().__init__()
        self.component = categoriser

    def sample_input(self, row_count: int) -> Tensor:
        return torch.randn(row_count, 4, WIDTH) / 2

    def forward(self, x: Tensor) -> Tensor:
        return self.component(x[:, :1], x[:, 1:], torch.ones(len(x), 3, dtype=torch.bool))[:, 0]


class CostHarness(Harness):
    """A row is an agent: a state, its intrinsic and remembered costs, and its realised cost."""

    def __init__(self, cost: PersonalisedCost) -> None:
        super().__init__()
        self.component = cost

    def sample_input(self, row_count: int) -> Tensor:
        return torch.rand(row_count, 1, self.component.width + 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack(list(self.component(x[..., 3:], x[..., 0], x[..., 1]).values())).sum(0)[:, 0]

    def update_weights(self, x: Tensor) -> None:
        self.component.update_weights(x[..., 3:], x[..., 0], x[..., 1], x[..., 2])


class StoreHarness(Harness):
    """An empty store, small enough to fill."""

    def __init__(self, store: EpisodicStore) -> None:
        super().__init__()
        store.clear()
        self.component, self.capacity = store, min(store.capacity or MAX_STORE_CAPACITY, MAX_STORE_CAPACITY)
        store.capacity = self.capacity

    def sample_input(self, row_count: int) -> Tensor:
        return torch.randn(row_count, self.component.dim)

    def sample_payload(self, row_count: int) -> dict[str, Tensor]:
        fields = {name: column for name, column in self.component.get([]).items() if name != "keys"}
        return {
            name: (9 * torch.rand(row_count, *column.shape[1:])).to(column.dtype) for name, column in fields.items()
        }

    def add_entries(self, row_count: int) -> Tensor:
        return self.component.add(self.sample_input(row_count), **self.sample_payload(row_count))


HARNESSES: dict[type, type[Harness]] = {
    Cascade: CascadeHarness,
    SecondOrderWager: WagerHarness,
    WagerTarget: TargetHarness,
    ContractiveLoss: LossHarness,
    TeacherDistiller: DistillerHarness,
    DriftingContext: ContextHarness,
    Forgetting: ForgettingHarness,
    Categoriser: CategoriserHarness,
    PersonalisedCost: CostHarness,
    EpisodicStore: StoreHarness,
}


def get_harness_class(component: nn.Module) -> type[Harness]:
    for kind, harness_class in HARNESSES.items():
        if isinstance(component, kind):
            return harness_class
    kinds = ", ".join(kind.__name__ for kind in HARNESSES)
    raise TypeError(
        f"A {type(component).__name__} has no contract. Pass an instance of {kinds}, or a task's class or factory."
    )
