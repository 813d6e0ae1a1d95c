"""Episodes that start from copies of one reset."""

import os
import signal
from contextlib import closing
from functools import partial
from operator import methodcaller

import numpy as np
import psutil
import pytest

from metacog.errors import SimulatorError
from metacog.rl.simulators import Simulator
from metacog.tasks import MultiAgent
from metacog.tasks.marl.forked_game import ForkedGame


class CountingGame:
    """A step returns the seed, the resets that the process has made, and the episode's steps."""

    spec, reset_count = None, 0

    def reset(self, seed):
        self.seed, self.reset_count, self.step_count = seed, self.reset_count + 1, 0
        return seed

    def step(self, action):
        if action:
            os.kill(os.getpid(), action)
        self.step_count += 1
        return self.seed, self.reset_count, self.step_count

    def close(self):
        pass


@pytest.fixture
def simulator():
    with closing(Simulator(partial(ForkedGame, CountingGame), timeout=120)) as simulator:
        yield simulator


def call_method(simulator, name, argument):
    simulator.send_request(methodcaller(name, argument))
    return simulator.receive_response()


def test_a_repeated_seed_starts_anew_without_a_reset(simulator):
    for seed, reset_count in [(5, 1), (5, 1), (6, 2), (6, 2), (5, 3)]:
        assert call_method(simulator, "reset", seed) == seed
        assert [call_method(simulator, "step", 0) for _ in range(2)] == [(seed, reset_count, 1), (seed, reset_count, 2)]
    forks = psutil.Process(simulator.process.pid).children(recursive=True)
    assert len(forks) == 1
    simulator.close()
    assert not simulator.process.is_alive()
    psutil.wait_procs(forks, timeout=1)
    assert not forks[0].is_running() or forks[0].status() == psutil.STATUS_ZOMBIE


def test_the_signal_that_killed_a_fork_is_reported(simulator):
    call_method(simulator, "reset", 1)
    with pytest.raises(SimulatorError, match="killed by SIGKILL"):
        call_method(simulator, "step", signal.SIGKILL)


@pytest.mark.usefixtures("require_meltingpot")
def test_each_simulator_reuses_a_reset_in_training_and_each_test_start_is_new():
    source = MultiAgent("coins", episodes_per_reset=2, simulators=2, critic="central").source
    with closing(source.open_training(rank=0)) as collector:
        worlds = []
        for _ in range(5):
            collector.start_episode()
            worlds.append(collector.frame.state)
            collector.collect_rollout(10)
    assert [np.array_equal(worlds[0], world) for world in worlds] == [True, False, True, False, False]
    with closing(source.open_test(4)) as collector:
        assert len(set(collector.environments.seeds)) == 4
