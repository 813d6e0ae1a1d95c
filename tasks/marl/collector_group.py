"""Training's collectors. Two run in threads, so that one's policy acts while the other's simulators step."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch

from metacog.rl.rollout import Rollout
from metacog.rl.rollout_collector import RolloutCollector


class CollectorGroup:
    """`collectors` that play equal shares of `game_count` concurrent games."""

    def __init__(self, collectors: list[RolloutCollector], game_count: int) -> None:
        self.collectors, self.game_count = collectors, game_count

    def start_episodes(self, prefetch_count: int) -> None:
        """Start each game's next episode, and reset at most `prefetch_count` later ones ahead."""
        for collector in self.collectors:
            collector.environments.prefetch_count = prefetch_count
            collector.finished_returns.clear()
        self.map_collectors(lambda collector: collector.start_episode())

    def collect_rollout(self, step_count: int) -> Rollout:
        """`step_count` steps in all: those of the first game, then of the second, and so on."""
        length, share = step_count // self.game_count, self.game_count // len(self.collectors)
        rollouts = self.map_collectors(lambda collector: collector.collect_rollout(length).split_games(share))
        return Rollout._make(map(torch.cat, zip(*rollouts, strict=True)))

    def get_finished_returns(self) -> list[np.ndarray]:
        """The players' returns in each episode that has ended since `start_episodes`."""
        return [returns for collector in self.collectors for returns in collector.finished_returns]

    def map_collectors[Result](self, function: Callable[[RolloutCollector], Result]) -> list[Result]:
        """Call `function` on all collectors concurrently, under the caller's autocast."""
        first, *others = self.collectors
        device = first.device.type
        dtype, is_enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def call_function(collector: RolloutCollector) -> Result:
            with torch.autocast(device, dtype, is_enabled):
                return function(collector)

        with ThreadPoolExecutor() as executor:
            results = executor.map(call_function, others)
            return [function(first), *results]

    def close(self) -> None:
        with ExitStack() as stack:
            for collector in self.collectors:
                stack.callback(collector.close)
