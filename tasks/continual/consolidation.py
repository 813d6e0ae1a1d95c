"""A fast learner for the current game, distilled continuously into a slow network that plays all of them."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from metacog.components import TeacherDistiller, checked
from metacog.components.arguments import Weight
from metacog.tasks.sarl.learner import Learner
from metacog.tasks.sarl.minibatches import Minibatch
from metacog.tasks.sarl.network import QNetwork

from .rehearsal import Rehearsal, compute_divergence, compute_spread

UPDATE_PERIOD = 2  # of the slow network; fewer and larger updates share the overhead of its operators


class PreferenceDistiller(TeacherDistiller):
    """A `TeacherDistiller` whose features are logits over actions, with terms that are not normalised.

    Args:
        student: As for `TeacherDistiller`.
        parameter_weight: The weight of the parameters' squared distance from the teacher's.

    Example:
        >>> logits = torch.tensor([[1.0, 2.0]])
        >>> PreferenceDistiller(nn.Linear(3, 2)).feature_distance(logits, logits + 5)
        tensor(0.)
    """

    @checked
    def __init__(self, student: nn.Module, parameter_weight: Weight = 0.0) -> None:
        super().__init__(student, 1.0, parameter_weight, 1.0, normalise=False)

    def feature_distance(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        return compute_divergence(student_features, teacher_features)


class Consolidation(Rehearsal):
    """Adds a slow `network` for all games, which learns the Q-network's preferences and the stored ones.

    The Q-network collects its own experience and learns from rewards alone, so no rehearsal loss competes with a new
    game's first rewards. Preferences are in units of their game's spread of values, so every game has the same weight
    in the slow network, which is the one that is evaluated.

    Args:
        distiller: Makes the slow network's loss. Its task loss is its own `feature_distance` on the current game, and
            the teacher's features are the stored ones.
        **supplied: As for `Rehearsal`.
    """

    network: QNetwork

    @checked
    def __init__(
        self,
        distiller: Callable[[nn.Module], TeacherDistiller] = PreferenceDistiller,
        **supplied: Any,
    ) -> None:
        super().__init__(**supplied)
        self.network = deepcopy(supplied["agent"].q)
        self.distiller = distiller(self.network)

    def store_states(self, agent: Learner) -> None:
        super().store_states(agent)
        agent.restore_plasticity(self.network)
        self.distiller.snapshot(self.network)

    def count_draws(self, agent: Learner, update_count: int) -> int:
        return super().count_draws(agent, -(-update_count // UPDATE_PERIOD))

    def extend_minibatches(self, agent: Learner, minibatches: list[Minibatch], uniforms: Tensor) -> list[Minibatch]:
        """Only every `UPDATE_PERIOD`-th keeps its `target_values`, counted from the last, whose loss is logged."""
        extended = [batch._replace(target_values=batch.target_values[..., :0]) for batch in minibatches]
        extended[::-UPDATE_PERIOD] = super().extend_minibatches(agent, minibatches[::-UPDATE_PERIOD], uniforms)
        return extended

    def compute_loss(self, agent: Learner, batch: Minibatch, weight: float) -> Tensor | None:
        if not batch.target_values.numel():  # DDP needs a gradient for every parameter in every update
            return 0 * parameters_to_vector(self.network.parameters()).sum() if agent.world_size > 1 else None
        states, values = batch.states[: self.batch_size], batch.target_values[: self.batch_size]
        teacher_logits = values / (self.temperature * compute_spread(batch.target_values))
        if not weight:
            return self.distiller.feature_distance(self.network(states), teacher_logits)
        stored_states, stored_values, scale = batch.rehearsed
        logits, stored_logits = self.network(torch.cat([states, stored_states])).tensor_split([len(states)])

        def get_features(network: nn.Module) -> Tensor:
            return stored_logits if network is self.network else stored_values / scale

        task_loss = self.distiller.feature_distance(logits, teacher_logits) / weight
        return weight * self.distiller(self.network, task_loss, get_features)
