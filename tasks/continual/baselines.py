"""Two standard methods against forgetting, as parts of `Continual`."""

from collections.abc import Sequence
from copy import deepcopy
from typing import ClassVar

import torch
from torch import Tensor, nn

from metacog.components import TeacherDistiller, checked
from metacog.components.arguments import Weight
from metacog.rl.buffer import Segments
from metacog.tasks.sarl.learner import Learner
from metacog.tasks.sarl.minibatches import Minibatch, select_values

from .rehearsal import Rehearsal

FISHER_BATCH_COUNT = 100


class ElasticDistiller(TeacherDistiller):
    """Elastic weight consolidation (Kirkpatrick et al., 2017), with one anchor and summed importances (online EWC).

    `Continual` calls `estimate_importance` for its Q-network after each game. Until then every importance is 1.

    Args:
        student: As for `TeacherDistiller`.
        parameter_weight: The weight of the penalty. Each game adds importances with a mean of 1.

    Example:
        >>> distiller = ElasticDistiller(student := nn.Linear(3, 1))
        >>> student.bias.data += 2
        >>> round(distiller.parameter_distance(student).item(), 3)
        4.0
    """

    @checked
    def __init__(self, student: nn.Module, parameter_weight: Weight = 1.0) -> None:
        super().__init__(student, 1.0, parameter_weight, 0.0, normalise=False)
        self.importance = deepcopy(self.teacher)
        self.has_estimate = nn.Buffer(torch.tensor(False))
        for importance in self.importance.parameters():
            importance.fill_(1)

    def parameter_distance(self, student: nn.Module) -> Tensor:
        """R = Σ importance × (θ − θ_teacher)²."""
        triples = zip(student.parameters(), self.teacher.parameters(), self.importance.parameters(), strict=True)
        return torch.stack(
            [(importance * (value - anchor).square()).sum() for value, anchor, importance in triples]
        ).sum()

    def estimate_importance(self, agent: Learner) -> None:
        """Add the diagonal Fisher information of the value loss, from minibatches of the agent's replay buffer."""

        def compute_losses(batch: Minibatch) -> dict[str, Tensor]:
            return agent.compute_first_order(agent.q, batch).losses

        def add_importance(*squares: Tensor) -> dict[str, Tensor]:
            mean = torch.cat([square.flatten() for square in squares]).mean().clamp(min=1e-30)
            for importance, square in zip(self.importance.parameters(), squares, strict=True):
                importance.mul_(self.has_estimate).add_(square / mean)
            return {}

        weights = list(agent.q.parameters())
        totals = [torch.zeros_like(weight) for weight in weights]
        for _ in range(FISHER_BATCH_COUNT):
            uniforms = agent.actor.streams.draw_uniforms(Learner.count_draws(agent, 1))
            (batch,) = Learner.sample_minibatches(agent, agent.actor.replay, 1, uniforms)
            loss = agent.map_seeds(compute_losses, "compute_first_order", batch)["value_loss"].sum()
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            torch._foreach_addcmul_(totals, gradients, gradients)
        totals = [agent.trainer.strategy.reduce(total) for total in totals]
        agent.map_seeds(add_importance, "add_importance", *(t if agent.seed_count > 1 else t[None] for t in totals))
        self.has_estimate.fill_(True)


class ExperienceReplay(Rehearsal):
    """Stores sequences of transitions, and goes on learning their values from their rewards.

    The store's capacity counts their states, so that it takes as much memory as it does for a `Rehearsal`.
    """

    fields: ClassVar[tuple[str, ...]] = Segments._fields

    def count_entry_states(self, agent: Learner) -> int:
        return agent.segment_length + 1

    def create_entries(self, agent: Learner, indices: Tensor, values: Tensor) -> dict[str, Tensor]:
        segments = (replay := agent.actor.replay).read_segments(indices, agent.segment_length)
        states = replay.read_column("state", replay.list_window(indices, 0, self.states_per_entry))
        return {name: column.transpose(1, 2) for name, column in segments._replace(state=states)._asdict().items()}

    def count_draws(self, agent: Learner, update_count: int) -> int:
        return -(-update_count * self.batch_size // agent.design.sequence)

    @torch.no_grad()
    def sample_rows(self, agent: Learner, uniforms: Tensor) -> Sequence[Tensor]:
        states, *columns = (column.transpose(1, 2) for column in self.read_entries(uniforms))
        segments = Segments(agent.actor.replay.unpack_states(states.contiguous()), *columns)
        td_targets = agent.map_seeds(agent.compute_td_targets, "compute_td_targets", segments)["td_targets"]
        return agent.flatten_sequences(segments.state, segments.action, td_targets, segments.is_valid)

    def compute_loss(self, agent: Learner, batch: Minibatch, weight: float) -> Tensor | None:
        if not weight:
            return None
        states, actions, td_targets, is_valid = batch.rehearsed
        errors = agent.value_loss(select_values(agent.q(states), actions), td_targets, reduction="none")
        return weight * (errors * is_valid).mean()
