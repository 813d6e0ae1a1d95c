"""Evaluating a policy on whole episodes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metacog.graphs import StepGraph, supports_graphs

from .collector import Policy
from .environments import VectorEnvironment
from .streams import RandomStreams, to_indices

STEPS_PER_CHECK = 16


class Episodes(NamedTuple):
    """Each tensor has the shape `(seed_count, env_count)`."""

    returns: Tensor
    lengths: Tensor
    truncated: Tensor


@torch.no_grad()
def run_first_episodes(
    envs: VectorEnvironment,
    policy: Policy,
    epsilons: Sequence[float],
    streams: RandomStreams,
    module: nn.Module | None = None,
) -> Episodes:
    """Run exactly one episode in each environment, so that short episodes are not over-represented.

    Each environment takes a random action with its probability in `epsilons`, and otherwise the greedy one of `policy`.
    On a GPU, a tensor game's step is replayed as a graph unless the policy's `module` has hooks or Python state.
    """
    is_active = torch.ones_like(envs.awaits_reset)
    totals = torch.zeros(len(Episodes._fields), *is_active.shape, dtype=torch.float64, device=streams.device)
    copies = torch.arange(env_count := is_active.shape[1], device=streams.device).expand_as(is_active)
    seeds = torch.arange(len(streams), device=streams.device)[:, None]
    probabilities = torch.tensor(epsilons, device=streams.device)

    def take_step(uniforms: Tensor) -> None:
        greedy_actions, _ = policy(envs.states)
        actions = to_indices(uniforms[..., 1], envs.action_count).where(
            uniforms[..., 0] < probabilities[copies], greedy_actions
        )
        step = envs.step(actions, uniforms[..., 2:])
        outcomes = torch.stack([step.reward, is_active, step.truncated]).where(is_active, 0).double()
        totals.scatter_add_(2, copies.expand_as(outcomes), outcomes)
        is_active.masked_fill_(step.terminated | step.truncated, False)

    has_fixed_shapes = envs.is_tensor and supports_graphs(streams.device)
    run_step = partial(StepGraph(streams.device).run, take_step, module=module) if has_fixed_shapes else take_step
    while is_active.any():
        if not has_fixed_shapes:  # each seed keeps its active copies, and as many finished ones as pad them
            selected = seeds, (~is_active).argsort(dim=1, stable=True)[:, : int(is_active.sum(1).max())]
            envs.select_copies(*selected)
            copies, is_active = copies[selected], is_active[selected]
        draws = streams.draw_uniforms(STEPS_PER_CHECK, env_count, 2 + envs.draw_count).transpose(1, 2)
        for uniforms in draws[seeds, copies].unbind(2):
            run_step(uniforms)
    returns, lengths, truncated = totals.cpu()
    return Episodes(returns, lengths.long(), truncated.bool())
