"""The networks that a group of players shares, with their components."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from metacog.components import Linear
from metacog.rl.rollout import Minibatch
from metacog.rl.rollout_collector import PolicyOutput
from metacog.step import ComponentHost, FirstOrderOutput

from .loss import PPOLoss
from .network import Trunk, initialise_layer
from .popart import PopArt


class TeamOutput(NamedTuple):
    """`values` are standardised; `x` and `y` are the actor trunk's."""

    logits: Tensor
    values: Tensor
    x: Tensor
    y: Tensor
    hidden: Tensor


class ActorOutput(NamedTuple):
    """What `MultiAgent.forward` returns. Each starts with the dimensions `(batch_size, player_count)`.

    Attributes:
        logits: Of the actions.
        hidden: The recurrent state, to be passed with the next observations.
        log_odds: Of a high wager; None without a wager.
    """

    logits: Tensor
    hidden: Tensor
    log_odds: Tensor | None = None


def to_first_order(x: Tensor, y: Tensor, **fields: Any) -> FirstOrderOutput:
    """The wager compares the GRU's input `x` with its output `y`, which also gives the store's keys."""
    features = y.flatten(0, -2)
    return FirstOrderOutput(features, x.flatten(0, -2), features, **fields)


def concatenate_parts(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, without its copy if there is one part."""
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


class Team(ComponentHost):
    """The networks of one player, or of all. Sequences have the shape `(step_count, sequence_count, player_count)`.

    The recurrent state has a row for each player and, with a centralised critic, a last row for the critic.
    """

    def __init__(
        self, players: range, action_count: int, wager_weight: float, actor: Trunk, critic: Trunk | None = None
    ) -> None:
        super().__init__()
        self.players, self.player_count = slice(players.start, players.stop), len(players)
        self.actor, self.critic, self.wager_weight = actor, critic, wager_weight
        self.policy = initialise_layer(Linear(actor.hidden_size, action_count), 0.1)
        self.value = PopArt(actor.hidden_size, 1 if critic is None else len(players))  # a state identifies no player
        self.hidden_shape = len(players) + (critic is not None), actor.hidden_size

    @cached_property
    def network(self) -> nn.ModuleList:
        """What a distiller preserves: the actor, and not the critic, which must follow the new rewards."""
        return nn.ModuleList([self.actor, self.policy])

    def forward(self, observations: Tensor, states: Tensor, hidden: Tensor, is_first: Tensor | None) -> TeamOutput:
        x, y, h = self.actor(observations[:, :, self.players], hidden[:, : self.player_count], is_first)
        critic_features = y
        if self.critic is not None:
            _, critic_features, critic_h = self.critic(states[:, :, None], hidden[:, self.player_count :], is_first)
            h = torch.cat([h, critic_h], dim=1)
        return TeamOutput(self.policy(y), self.value(critic_features).flatten(2), x, y, h)

    def compute_wagers(self, x: Tensor, y: Tensor) -> Tensor:
        """The log-odds of a high wager, with the shape of `x` less its last dimension."""
        return self.compute_log_odds(to_first_order(x, y)).view(x.shape[:-1])

    def compute_losses(self, minibatch: Minibatch, index: int, loss: PPOLoss, writes_store: bool) -> dict[str, Tensor]:
        """PPO's loss terms with every component applied. `index` is the team's position in `rollout.hidden`."""
        rollout = minibatch.rollout
        hidden, is_first = rollout.hidden[0, :, index], rollout.is_first
        active, deserved = (column[:, :, self.players].flatten() for column in (rollout.active, minibatch.deserved))
        logits, values, x, y, _ = self(rollout.observations, rollout.states, hidden, is_first)
        losses = loss(logits, values, minibatch, self.players, self.value)
        output = to_first_order(x, y, losses=losses, deserved=deserved, mask=active)

        def run_teacher(teacher: nn.ModuleList) -> FirstOrderOutput:
            observations = rollout.observations[:, :, self.players]
            return to_first_order(*teacher[0](observations, hidden[:, : self.player_count], is_first)[:2])

        return self.apply_components(output, run_teacher, writes_store)

    def clip_gradients(self, max_norm: float) -> None:
        """Clip a centralised critic and a detached wager separately, so that neither scales the actor's gradient."""
        critic = [] if self.critic is None else [*self.critic.parameters(), *self.value.parameters()]
        wager = list(self.wager.parameters()) if self.wager and self.wager.detach else []
        excluded = {*critic, *wager}
        others = [weight for weight in self.parameters() if weight not in excluded]
        for weights in filter(None, [critic, wager, others]):
            nn.utils.clip_grad_norm_(weights, max_norm, foreach=True)


class Teams(nn.ModuleList):
    """Every team, in the order of their players."""

    def __iter__(self) -> Iterator[Team]:
        return cast(Iterator[Team], super().__iter__())

    def create_hidden(self) -> Tensor:
        """The recurrent state at the start of an episode."""
        first = next(iter(self))
        return first.value.weight.new_zeros(len(self), *first.hidden_shape)

    def run_policy(
        self, observations: Tensor, state: Tensor, hidden: Tensor, computes_wagers: bool = False
    ) -> PolicyOutput:
        """One step of every actor and critic, and with `computes_wagers` of every wager, for a `RolloutCollector`.

        Each tensor holds one or more games, concatenated along its first dimension.
        """
        game_count = len(hidden) // len(self)
        observations, state, hidden = (
            item.view(1, game_count, len(item) // game_count, *item.shape[1:]) for item in (observations, state, hidden)
        )
        outputs = [(team, team(observations, state, hidden[0, :, index], None)) for index, team in enumerate(self)]
        values = [team.value.unstandardise_values(output.values) for team, output in outputs]
        log_odds = [
            team.compute_wagers(output.x, output.y) for team, output in outputs if computes_wagers and team.wager
        ]
        return PolicyOutput(
            concatenate_parts([output.logits for _, output in outputs], 2).flatten(0, 2),
            concatenate_parts(values, 2).flatten(),
            concatenate_parts(log_odds, 2).flatten() if log_odds else hidden.new_empty(0),
            concatenate_parts([output.hidden[:, None] for _, output in outputs], 1).flatten(0, 1),
        )

    def forward(self, observations: Tensor, hidden: Tensor | None) -> ActorOutput:
        """One step of every actor and wager, for a batch of independent games."""
        outputs = []
        for team in self:
            if hidden is None:
                hidden = team.value.weight.new_zeros(*observations.shape[:2], team.actor.hidden_size)
            (x,), (y,), h = team.actor(observations[None, :, team.players], hidden[:, team.players], None)
            outputs.append([team.policy(y), h, *([team.compute_wagers(x, y)] if team.wager else [])])
        return ActorOutput(*(torch.cat(parts, dim=1) for parts in zip(*outputs, strict=True)))
