"""Where an agent's episodes come from: the game that `env` names, and the seeds of each use."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, tee
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count
from torch import Tensor

from metacog.meltingpot_setup import require_meltingpot
from metacog.processes.inheritance import is_own_import_hook
from metacog.randomness import GeneratorFactory
from metacog.rl.games import Game
from metacog.rl.rollout_collector import PolicyOutput, RolloutCollector
from metacog.rl.simulators import SimulatorPool

from .collector_group import CollectorGroup
from .forked_game import ForkedGame
from .game_group import GameGroup
from .pettingzoo_adapter import PettingZooGame, find_constructor
from .substrate import Substrate
from .team import Teams

TRAINING, TESTING, ACTING, VALIDATION, SELECTION = range(5)  # random streams
POLICY_LOCK = Lock()  # components need not be thread-safe
POLICIES_PER_TEST_START = 3  # the agents, random play and the scripted policy


def is_substrate(env: str) -> bool:
    """Whether `env` has the form of a Melting Pot substrate's name. That of a PettingZoo game has a separator."""
    return env.isidentifier()


def find_game(
    env: str, players: int | None, has_state: bool, marks_positions: bool, preprocess: bool | None
) -> Callable[..., Game]:
    """The constructor of the game `env`, which takes the keywords `renders` and `observes`."""
    if is_substrate(env):
        require_meltingpot()
        return partial(Substrate, env, players, has_state, marks_positions)
    if players:
        raise ValueError(f"players: applies only to Melting Pot's substrates, got {players} with env={env!r}.")
    return partial(PettingZooGame, find_constructor(env), has_state, preprocess)


def count_processes(game_count: int, core_count: int) -> int:
    """The largest divisor of `game_count` that does not exceed `core_count`, and at least 1."""
    return max((divisor for divisor in range(1, core_count + 1) if game_count % divisor == 0), default=1)


@contextmanager
def use_import_hooks(hooks: list[Any]) -> Iterator[None]:
    """Child processes that start in this context inherit `hooks`."""
    sys.meta_path[:0] = hooks
    try:
        yield
    finally:
        for hook in hooks:
            sys.meta_path.remove(hook)


class GameLayout(NamedTuple):
    """A collector's games: the index of the first, and how they are divided among processes."""

    first_index: int = 0
    process_count: int = 1
    games_per_process: int = 1


@dataclass(kw_only=True)
class EpisodeSource:
    """Creates an agent's collectors. Training, validation and testing draw from separate random streams.

    Attributes:
        timeout: The seconds that a game has for a response.
        game_count: The concurrent games of training.
        episodes_per_reset: How many consecutive training episodes of a simulator have the same seed.
        is_substrate: Whether games may share a process, and it may be forked so that a repeated seed needs no reset.
        computes_training_wagers: Whether wagers are computed in training and validation too.
        training_count: How many groups of training episodes this rank has started.
        import_hooks: Those active at construction. They keep a loaded run's directory out of its simulators' imports.
    """

    make_game: Callable[..., Game]
    teams: Teams
    generator: GeneratorFactory
    simulator_count: int
    timeout: float
    create_pool: Callable[..., SimulatorPool]
    create_collector: Callable[..., RolloutCollector]
    game_count: int
    episodes_per_reset: int
    is_substrate: bool
    computes_training_wagers: bool
    training_count: int = 0
    import_hooks: list[Any] = field(default_factory=lambda: list(filter(is_own_import_hook, sys.meta_path)))

    def open_group(self, rank: int) -> CollectorGroup:
        """The collectors of training. An even number of a substrate's games is divided between two."""
        part_count = 2 if self.is_substrate and self.game_count % 2 == 0 else 1
        return CollectorGroup([self.open_training(rank, i, part_count) for i in range(part_count)], self.game_count)

    def open_training(self, rank: int, part: int = 0, part_count: int = 1) -> RolloutCollector:
        """The episodes after the first `training_count`, of the games in one of `part_count` equal parts."""
        group_count, period = self.simulator_count, self.simulator_count * self.episodes_per_reset
        streams = ((TRAINING, rank, i // period * group_count + i % group_count) for i in count(self.training_count))
        generators = (self._start_episode(rank, number, part) for number in count(self.training_count + 1))
        share = self.game_count // part_count
        process_count = count_processes(share, cpu_count() // part_count) if self.is_substrate else share
        layout = GameLayout(part * share, process_count, share // process_count)
        return self._open_collector(streams, group_count, layout, generators, self.episodes_per_reset > 1)

    def open_validation(self, seed: int) -> RolloutCollector:
        """The same episodes for the same `seed`."""
        return self._open_collector(((VALIDATION, seed, index) for index in count()), 1)

    def open_test(self, start_count: int, renders: bool = False) -> RolloutCollector:
        """`POLICIES_PER_TEST_START` consecutive episodes from each of the first `start_count` seeds, with wagers."""
        streams = [(TESTING, index) for index in range(start_count) for _ in range(POLICIES_PER_TEST_START)]
        group_count = 1 if self.is_substrate else min(start_count, self.simulator_count)
        return self._open_collector(
            streams, group_count, repeats_seeds=self.is_substrate, computes_wagers=True, renders=renders
        )

    def open_selection(self, round_sizes: Sequence[int]) -> RolloutCollector:
        """Episodes without observations for `select_scripted_policy`. Those of one round have the same seed."""
        streams = [(SELECTION, index) for index, size in enumerate(round_sizes) for _ in range(size)]
        return self._open_collector(streams, 1, repeats_seeds=self.is_substrate, observes=False)

    def _start_episode(self, rank: int, number: int, part: int) -> np.random.Generator:
        """Count the training episode `number`, and return the generator of its actions."""
        self.training_count = max(self.training_count, number)
        generator = self.generator(ACTING, TRAINING, rank, number)
        return generator.spawn(part)[-1] if part else generator

    def _open_collector(
        self,
        streams: Iterable[tuple[int, ...]],
        simulator_count: int,
        layout: GameLayout = GameLayout(),
        generators: Iterator[np.random.Generator] | None = None,
        repeats_seeds: bool = False,
        computes_wagers: bool = False,
        **options: bool,
    ) -> RolloutCollector:
        first_index, process_count, games_per_process = layout
        if generators is None:
            streams, acting_streams = tee(streams)  # simulators are reset ahead of the episode that is played
            generators = (self.generator(ACTING, *stream) for stream in acting_streams)
        make_game: Callable[[], Game] = partial(self.make_game, **options)
        if games_per_process > 1:
            make_game = partial(GameGroup, make_game, games_per_process)
        if repeats_seeds:
            make_game = partial(ForkedGame, make_game)
        offsets = [first_index + index * games_per_process for index in range(process_count)]
        seeds = (int(self.generator(*stream).integers(1, 2**31)) + offset for stream in streams for offset in offsets)
        with use_import_hooks(self.import_hooks):
            sizes = {"simulator_count": simulator_count, "game_count": process_count}
            pool = self.create_pool(make_game=make_game, timeout=self.timeout * games_per_process, seeds=seeds, **sizes)

        def run_policy(observations: Tensor, state: Tensor, hidden: Tensor) -> PolicyOutput:
            with POLICY_LOCK:
                return self.teams.run_policy(
                    observations, state, hidden, computes_wagers or self.computes_training_wagers
                )

        hidden = self.teams.create_hidden().repeat(process_count * games_per_process, 1, 1)
        return self.create_collector(environments=pool, policy=run_policy, initial_hidden=hidden, generators=generators)
