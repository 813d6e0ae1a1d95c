"""Wager labels, test episodes and rendering."""

from itertools import islice

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from metacog.components import WagerTarget
from metacog.errors import SimulatorError
from metacog.rl.rollout import Rollout
from metacog.rl.rollout_collector import RolloutCollector
from metacog.rl.signals import label_trials
from metacog.tasks.rendering import render_frame

from .scripted import list_scripted_policies


def label_steps(target: WagerTarget, rollout: Rollout, gamma: float) -> dict[str, Tensor]:
    """`label_trials`, with a row for each step of each active player, in the order of `rollout`."""
    value_errors = rollout.compute_td_errors(gamma)[rollout.active].abs()
    return label_trials(target, value_errors, rollout.recent_rewards[rollout.active])


def record_episode(collector: RolloutCollector, target: WagerTarget) -> dict[str, Tensor]:
    """The trial columns of the next episode, with a row for each step of each active player."""
    collector.start_episode()
    rollout, gamma = Rollout.stack_steps(list(collector.iter_steps())), collector.centring.gamma
    columns = {"entropy": rollout.compute_entropies()}
    if rollout.log_odds.numel():
        columns |= {"log_odds": rollout.log_odds[rollout.active]} | label_steps(target, rollout, gamma)
    return columns


def record_trials(
    collector: RolloutCollector, target: WagerTarget, start_count: int, action_count: int, scripted_index: int
) -> dict[str, Tensor]:
    """From each of `start_count` starts, run the policy, random play and the scripted policy `scripted_index`."""
    policies, episodes = list_scripted_policies(action_count), []
    for _ in range(start_count):
        episodes.append(record_episode(collector, target))
        for index in (0, scripted_index):
            policies[index].play_episode(collector, action_count)
    returns = torch.from_numpy(np.stack(collector.finished_returns)).unflatten(0, (start_count, -1))
    players = torch.arange(1, len(collector.returns) + 1).repeat(start_count)
    columns = {"episodes/player": players}
    for index, name in enumerate(["return", "random_return", "scripted_return"]):
        columns[f"episodes/{name}"] = returns[:, index].flatten()
    columns["episodes/scripted_policy"] = torch.full_like(players, scripted_index)
    return columns | {name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]}


def render_frames(collector: RolloutCollector, max_frames: int) -> list[Image]:
    """The first frames of the next episode, each beside the players' confidences."""
    collector.start_episode()
    image, mean_return, frames = collector.frame.image, 0.0, list[Image]()
    for step in islice(collector.iter_steps(), max_frames):
        if image is None:
            raise SimulatorError("it has no rgb_array rendering.")
        frames.append(render_frame(image, len(frames), mean_return, step.log_odds.sigmoid().tolist()))
        image, mean_return = collector.frame.image, round(collector.returns.mean(), 1)
    return frames
