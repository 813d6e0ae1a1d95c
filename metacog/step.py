"""The step that all tasks share: apply whichever components are present to a first-order output."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .components import BeingRight, Cascade, EpisodicStore, SecondOrderWager, TeacherDistiller, WagerTarget
from .components.arguments import check_factory
from .components.layers import apply_linear
from .evidence import EVIDENCE_SIZE, retrieve_evidence, store_outcomes

WagerFactory = Callable[[int], SecondOrderWager]
DistillerFactory = Callable[[nn.Module], TeacherDistiller]
StoreFactory = Callable[[int], EpisodicStore]


@dataclass
class FirstOrderOutput:
    """What a first-order network computed for a batch. Every tensor but the losses has a row for each trial.

    Attributes:
        features: Shape `(row_count, feature_size)`. The store's keys, and the activity that the distiller preserves.
        inputs: Shape `(row_count, comparison_size)`. The wager compares them with `outputs`.
        outputs: The reconstruction or prediction of `inputs`, of the same shape.
        losses: The first order's scalar loss terms by name.
        signals: What a `WagerTarget` may read, such as `correct`. A function is called only if its signal is read.
        answers: The class that the network chose, if the task has classes.
        labels: The true class, which the store keeps as the outcome. Without it, the store keeps `deserved`.
        deserved: Whether each trial deserves a high wager, if the task has already applied its `WagerTarget`.
        mask: Whether each row counts in the wager's loss and is stored. By default all do.

    Example:
        >>> x, reconstruction = torch.rand(2, 5, 8)
        >>> error = (x - reconstruction).square().mean(1)
        >>> output = FirstOrderOutput(x, x, reconstruction, {"task_loss": error.mean()}, {"correct": error < 0.1})
        >>> output.get_signal("correct").shape
        torch.Size([5])
    """

    features: Tensor
    inputs: Tensor
    outputs: Tensor
    losses: dict[str, Tensor] = field(default_factory=dict)
    signals: Mapping[str, Tensor | Callable[[], Tensor]] = field(default_factory=dict)
    answers: Tensor | None = None
    labels: Tensor | None = None
    deserved: Tensor | None = None
    mask: Tensor | None = None

    def get_signal(self, name: str) -> Tensor:
        """The signal `name`, computed now if it was given as a function."""
        signal = self.signals[name]
        return signal if isinstance(signal, Tensor) else signal()


@dataclass
class ComponentConfig:
    """The components that a task was given, before their sizes are known."""

    cascade: Cascade | None = None
    wager: WagerFactory | None = None
    distiller: DistillerFactory | None = None
    store: StoreFactory | None = None
    target: WagerTarget | None = None
    is_built: bool = False

    def __post_init__(self) -> None:
        for name in ("wager", "distiller", "store"):
            check_factory(name, getattr(self, name))
        if self.store and not self.wager:
            raise ValueError("store: what it retrieves is evidence for the wager, and there is no wager. Add one.")

    def build_cascade(self) -> Cascade | None:
        """A copy of the cascade for one network, since a default argument is shared by every task."""
        return deepcopy(self.cascade)


def apply_cascade(cascade: Cascade | None, module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The activation of `module` on `x`, settled by `cascade` unless that is None."""
    return module(x) if cascade is None else cascade(module, x)


def settle_laterally(cascade: Cascade | None, weight: Tensor | None, x: Tensor) -> Tensor:
    """For a layer without dropout, whose passes would all be equal: settle `a` under the drive x + tanh(weight · a)."""
    if cascade is None or weight is None:
        return x
    start = x if cascade.start == "first" else torch.zeros_like(x)
    return cascade.settle(lambda activation: x + apply_linear(activation, weight).tanh(), start)


class ComponentHost(nn.Module):
    """A first-order `network` with its components. `Task` is one; a task with several learners has one for each.

    A subclass provides `network` as a submodule or a property. The distiller copies it as its teacher.
    """

    wager_reduction: ClassVar[Literal["mean", "sum"]] = "mean"
    """How the wager's loss is reduced over rows."""

    wager_weight: float = 1.0
    """The weight of the wager's loss."""

    def __init__(self) -> None:
        super().__init__()
        self.wager: SecondOrderWager | None = None
        self.target: WagerTarget | None = None
        self.evidence_store: EpisodicStore | None = None
        self.distillers: Any = None

    def build_components(
        self, config: ComponentConfig, comparison_size: int, feature_size: int, signals: Sequence[str]
    ) -> None:
        """Build the wager, its target and store, and a distiller for each order. `network` must exist.

        Args:
            config: The components. The cascade is not built here, since it belongs inside `network`.
            comparison_size: The width of a first-order output's `inputs`.
            feature_size: The width of its `features`.
            signals: The names of its `signals`.
        """
        config.is_built = True
        if config.wager:
            self.wager = config.wager(comparison_size + EVIDENCE_SIZE * bool(config.store))
        self.target = deepcopy(config.target or BeingRight())
        if config.wager or config.target:
            self.target.check_signals(signals, type(self).__name__)
        if config.store:
            self.evidence_store = config.store(feature_size)
        if config.distiller:
            self.distillers = nn.ModuleList(map(config.distiller, self.get_students()))

    @property
    def trains_wager(self) -> bool:
        """Whether the current update has the wager's loss."""
        return True

    def get_students(self) -> list[nn.Module]:
        """The modules that the distillers preserve, in their order."""
        network = cast(nn.Module, self.network)
        return [network] if self.wager is None else [network, self.wager]

    def snapshot_teachers(self) -> None:
        """Make the current weights the distillers' teachers."""
        if self.distillers:
            for distiller, student in zip(self.distillers, self.get_students(), strict=True):
                distiller.snapshot(student)

    def compute_comparison(self, output: FirstOrderOutput, evidence: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The wager's two arguments. The store's evidence is appended to the first, and zeros to the second."""
        if self.evidence_store is None:
            return output.inputs, output.outputs
        if evidence is None:
            evidence = retrieve_evidence(self.evidence_store, output.features, output.answers)
        return torch.cat([output.inputs, evidence], dim=1), F.pad(output.outputs, (0, EVIDENCE_SIZE))

    def compute_log_odds(self, output: FirstOrderOutput) -> Tensor:
        """The log-odds of a high wager, with shape `(row_count,)`."""
        assert self.wager is not None
        return self.wager(*self.compute_comparison(output))

    def compute_deserved(self, output: FirstOrderOutput) -> Tensor:
        """Whether each row deserves a high wager."""
        assert self.target is not None
        if output.deserved is None:  # cached, since a target may update its statistics at each call
            output.deserved = self.target({name: output.get_signal(name) for name in self.target.needs})
        return output.deserved

    def apply_components(
        self,
        output: FirstOrderOutput,
        run_teacher: Callable[[Any], FirstOrderOutput] | None = None,
        writes_store: bool = True,
    ) -> dict[str, Tensor]:
        """The loss terms of one update: the first order's and the wager's, each wrapped by its distiller.

        Args:
            output: The output of `network` on the batch.
            run_teacher: Computes that output for the teacher that it is given. With None, nothing is distilled.
            writes_store: Whether the batch is added to the store, in training mode and after retrieval.
        """
        losses, comparison = dict(output.losses), None
        if self.wager is not None and self.trains_wager:
            comparison = self.compute_comparison(output)
            losses["wager_loss"] = self._compute_wager_loss(self.wager(*comparison), output)
        if self.distillers and run_teacher:
            losses = self._apply_distillers(losses, output, comparison, run_teacher)
        if comparison and self.wager_weight != 1:
            losses["wager_loss"] = self.wager_weight * losses["wager_loss"]
        if self.evidence_store is not None and self.training and writes_store:
            outcomes = self.compute_deserved(output) if output.labels is None else output.labels
            rows = slice(None) if output.mask is None else output.mask
            store_outcomes(self.evidence_store, output.features[rows], outcomes[rows])
        return losses

    def _compute_wager_loss(self, log_odds: Tensor, output: FirstOrderOutput) -> Tensor:
        deserved = self.compute_deserved(output).to(log_odds)
        if output.mask is None:
            return F.binary_cross_entropy_with_logits(log_odds, deserved, reduction=self.wager_reduction)
        total = F.binary_cross_entropy_with_logits(log_odds, deserved, output.mask.to(log_odds), reduction="sum")
        return total if self.wager_reduction == "sum" else total / output.mask.sum().clamp(min=1)

    def _apply_distillers(
        self,
        losses: dict[str, Tensor],
        output: FirstOrderOutput,
        comparison: tuple[Tensor, Tensor] | None,
        run_teacher: Callable[[Any], FirstOrderOutput],
    ) -> dict[str, Tensor]:
        """The first order's terms are summed under the first one's name. The wager's teacher reads its teacher."""

        @cache
        @torch.no_grad()
        def compute_teacher_output() -> FirstOrderOutput:
            return run_teacher(self.distillers[0].teacher)

        def get_features(network: nn.Module) -> Tensor:
            return (output if network is self.network else compute_teacher_output()).features

        def compute_hidden(student_comparison: tuple[Tensor, Tensor], wager: Any) -> Tensor:
            if wager is not self.distillers[1].teacher:
                return wager.compute_hidden(*student_comparison)
            return wager.compute_hidden(
                *self.compute_comparison(compute_teacher_output(), student_comparison[0][:, -EVIDENCE_SIZE:])
            )

        distilled = {}
        if output.losses:
            task_loss = reduce(torch.add, output.losses.values())
            distilled[next(iter(output.losses))] = self.distillers[0](self.network, task_loss, get_features)
        if comparison:
            hidden = partial(compute_hidden, comparison)
            distilled["wager_loss"] = self.distillers[1](self.wager, losses["wager_loss"], hidden)
        return distilled
