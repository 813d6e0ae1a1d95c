"""The value of a substrate's world to all players together, and each player's share of its changes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.rl.returns import compute_gae
from metacog.rl.rollout import Rollout

from .network import locate_player
from .tile_features import BIN_COUNT, hash_colours, hash_world_tiles, sum_near_players

RIDGE = 10.0
DECAY = 0.97  # of the earlier rollouts' equations, at each new rollout


def find_continuations(rollout: Rollout) -> Tensor:
    """Whether the next row of `rollout` is the next step of the same game, with shape `(step_count, 1)`."""
    return F.pad(~rollout.is_last[:-1], (0, 1))[:, None]


def select_successors(rows: Tensor, rollout: Rollout) -> Tensor:
    """The next step's row. A rollout has no state after a game's last step, so that step keeps its own."""
    return rows.flatten(1).roll(-1, 0).where(find_continuations(rollout), rows.flatten(1)).view_as(rows)


def hash_tiles(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """The bins of the world's tiles, and of each player's own tile in its view, where all have the same colours."""
    row, column = locate_player(*rollout.observations.shape[2:4])
    return hash_world_tiles(rollout.states), hash_colours(rollout.observations[:, :, row, column])


class TeamCritic(nn.Module):
    """A value of the players' mean reward that is a sum over tiles, fitted by LSTD(λ).

    A tile's term depends on its colour and on how many neighbours share it. That describes what a team accumulates:
    claimed walls, dense patches of apples, held molecules. Least squares fits the terms in a few episodes, so an action
    is credited at once with the rewards that it causes hundreds of steps later. A player's TD error holds only its own
    reward and the changes near it, which removes most of the other players' noise.

    The fit is undiscounted: V = (1 − t / T) Σ w at step t of T, since with a discount near 1 the equations become
    singular while the world drifts. Players have no clock, so every TD error uses t = T / 2.

    Args:
        episode_length: T.
        gae_lambda: The decay of the eligibility trace, and of generalised advantage estimation.
    """

    def __init__(self, episode_length: int, gae_lambda: float) -> None:
        super().__init__()
        self.episode_length, self.gae_lambda = episode_length, gae_lambda
        self.equations = nn.Buffer(torch.zeros(BIN_COUNT, BIN_COUNT + 1, dtype=torch.float64))  # [A | b] of A w = b
        self.weights = nn.Buffer(torch.zeros(BIN_COUNT))

    def forward(self, rollout: Rollout, sum_over_ranks: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The advantages, as `(step_count, player_count)`. `sum_over_ranks` first adds all ranks' steps to the fit."""
        world_bins, own_bins = hash_tiles(rollout)
        if sum_over_ranks:
            self.update_weights(torch.cat([world_bins.flatten(1), own_bins], 1), rollout, sum_over_ranks)
        weights, player_count = self.weights / 2, own_bins.shape[1]
        values = weights.take(world_bins).sum(1), weights.take(own_bins)
        world_changes, own_changes = (select_successors(item, rollout) - item for item in values)
        changes = own_changes + sum_near_players(world_changes, rollout.states, player_count)
        td_errors = rollout.recent_rewards[..., -1] / player_count + changes
        return self.accumulate_terms(td_errors * rollout.active, rollout)

    def accumulate_terms(self, terms: Tensor, rollout: Rollout) -> Tensor:
        """Each step's terms plus those of the game's later steps, which decay by `gae_lambda`."""
        sums = compute_gae(terms.cpu().numpy(), find_continuations(rollout).cpu().numpy(), 1, self.gae_lambda)
        return torch.from_numpy(sums).to(terms)

    def update_weights(self, bins: Tensor, rollout: Rollout, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Add the equations of `rollout`, whose tiles are in `bins`, and solve them for the bins that have occurred."""
        counts = self.weights.new_zeros(len(bins), BIN_COUNT)
        counts.scatter_add_(1, bins, counts.new_ones(()).expand(bins.shape))
        used = sum_over_ranks(counts.sum(0) + self.equations.diagonal().abs()).nonzero()[:, 0]
        counts, step_fraction = counts[:, used].double(), 1 / self.episode_length
        remaining = 1 - rollout.step_indices[:, None].double() * step_fraction
        features, next_features = remaining * counts, (remaining - step_fraction) * select_successors(counts, rollout)
        terms = torch.cat([features - next_features, rollout.recent_rewards[..., -1].mean(1, keepdim=True)], 1)
        terms *= rollout.active.any(1, keepdim=True)  # a game may have ended before the others
        block = used[:, None], F.pad(used, (0, 1), value=BIN_COUNT)
        equations = DECAY * self.equations[block] + sum_over_ranks(features.T @ self.accumulate_terms(terms, rollout))
        self.equations[block] = equations
        matrix = equations[:, :-1] + RIDGE * torch.eye(len(used)).to(equations)
        self.weights[used] = torch.linalg.solve(matrix, equations[:, -1]).to(self.weights)
