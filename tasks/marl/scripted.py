"""Policies that learn nothing, as the control of a learned one."""

from typing import NamedTuple

import numpy as np

from metacog.rl.rollout_collector import RolloutCollector

MAX_ACTION_COUNT = 20
FINALIST_COUNT, FINAL_ROUND_COUNT = 4, 2


class ScriptedPolicy(NamedTuple):
    """Each player draws uniformly from `actions`, or with probability `persistence` repeats its previous action.

    If none of `actions` is legal, it draws from the legal ones.
    """

    actions: tuple[int, ...]
    persistence: float = 0.0

    def play_episode(self, collector: RolloutCollector, action_count: int) -> np.ndarray:
        """Each player's return in the next episode."""
        collector.start_episode()
        rng, shape = collector.rng, (len(collector.returns), action_count)
        is_listed, priorities = np.isin(range(action_count), self.actions), rng.random(shape)
        while not collector.is_done:
            priorities = np.where(rng.random((shape[0], 1)) < self.persistence, priorities, rng.random(shape))
            masks = collector.frame.action_masks
            collector.apply_actions((priorities + is_listed + (0 if masks is None else 2 * masks)).argmax(1))
        return collector.returns


def list_scripted_policies(action_count: int) -> list[ScriptedPolicy]:
    """Random; persistent; and for up to `MAX_ACTION_COUNT` actions, random without each action, then each alone."""
    actions = tuple(range(action_count))
    policies = [ScriptedPolicy(actions), ScriptedPolicy(actions, persistence=0.75)]
    if action_count <= MAX_ACTION_COUNT:
        policies += [ScriptedPolicy(actions[:action] + actions[action + 1 :]) for action in actions]
        policies += [ScriptedPolicy((action,)) for action in actions]
    return policies


def list_round_sizes(action_count: int) -> list[int]:
    """How many policies play in each round of `select_scripted_policy`."""
    policy_count = len(list_scripted_policies(action_count))
    return [policy_count] + [min(FINALIST_COUNT, policy_count)] * FINAL_ROUND_COUNT


def select_scripted_policy(collector: RolloutCollector, action_count: int) -> int:
    """The index of the best policy. In each round, those with the highest total so far play one more episode."""
    policies = list_scripted_policies(action_count)
    totals, ranking = np.zeros(len(policies)), list(range(len(policies)))
    for size in list_round_sizes(action_count):
        for index in ranking[:size]:
            totals[index] += policies[index].play_episode(collector, action_count).mean()
        ranking = sorted(ranking[:size], key=lambda index: -totals[index])
    return ranking[0]
