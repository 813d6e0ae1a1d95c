"""Games in processes of their own, so that a slow reset overlaps with training and a crash is reported."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from metacog.errors import SimulatorError
from metacog.processes import ChildProcess

from .games import Frame, Game, GameSpec, concatenate_frames, repeat_final_frame
from .part import Part

INTERRUPTED_CLOSE_TIMEOUT_SECONDS = 10.0


def serve_requests(connection: Connection, make_game: Callable[[], Game]) -> None:
    """Respond to each request with `request(game)`. The request None closes the game, and the response None ends."""
    os.setpgrp()  # so that the processes which a game starts are killed with it
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
    with suppress(EOFError, ConnectionError), ExitStack() as stack:
        stack.callback(connection.send, None)
        try:
            game = stack.enter_context(closing(make_game()))
            while request := connection.recv():
                connection.send(request(game))
        except Exception as error:
            connection.send(SimulatorError(f"the simulator raised {type(error).__name__}: {error}"))


def stop_simulator(process: ChildProcess, timeout: float) -> None:
    """Wait up to `timeout` seconds a response for the game to be closed, then kill the process and its children."""
    try:
        with suppress(OSError):
            process.connection.send(None)
        with suppress(EOFError, OSError):
            while process.connection.poll(timeout) and process.connection.recv() is not None:
                pass
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()


class Simulator:
    """One game in a child process, which has `timeout` seconds for each response."""

    def __init__(self, make_game: Callable[[], Game], timeout: float) -> None:
        self.process, self.timeout = ChildProcess(serve_requests, make_game), timeout
        # At exit, a finaliser runs before multiprocessing joins its children.
        self.close = Finalize(self, stop_simulator, [self.process, timeout], exitpriority=0)

    def send_request(self, request: Callable[[Game], Any]) -> None:
        with suppress(OSError):  # `receive_response` reports a process that has exited
            self.process.connection.send(request)

    def receive_response(self) -> Any:
        if not self.process.connection.poll(self.timeout):
            self.process.send_signal(signal.SIGALRM)  # interrupts the request, so that the game is closed
            self.close.cancel()
            stop_simulator(self.process, INTERRUPTED_CLOSE_TIMEOUT_SECONDS)
            raise SimulatorError(f"the simulator did not respond in {self.timeout:g} s (model.patience for each game).")
        try:
            response = self.process.connection.recv()
        except (EOFError, OSError):
            response = None
        if response is None:
            raise SimulatorError(f"the simulator {self.process.describe_exit_status()}.")
        if isinstance(response, SimulatorError):
            raise response
        return response


def read_spec(make_game: Callable[[], Game], timeout: float) -> GameSpec:
    """A game's sizes. Raises `ValueError` if it cannot be made."""
    with closing(Simulator(make_game, timeout)) as simulator:
        simulator.send_request(attrgetter("spec"))
        try:
            return simulator.receive_response()
        except SimulatorError as error:
            raise ValueError(str(error).removeprefix("the simulator raised ValueError: ")) from None


class SimulatorPool(Part):
    """`MultiAgent`'s `environments`: one group of simulators plays while the others reset for the next episodes.

    A group's games start together and step concurrently. They appear as one game, with the players of each in turn.

    Args:
        make_game: Creates the game, in each simulator's process.
        simulator_count: The number of groups.
        timeout: The seconds that each has for a response.
        seeds: The seed of each process of each group that `reset` starts, in order.
        game_count: The number of processes in a group. On a substrate, each one's game may join several worlds.

    Attributes:
        prefetch_count: The maximum number of groups that are reset ahead. `close` has to wait for them.

    Example:
        >>> class ClippedRewards(SimulatorPool):
        ...     def step(self, actions):
        ...         frame = super().step(actions)
        ...         return frame._replace(rewards=frame.rewards.clip(-1, 1))
    """

    def __init__(
        self,
        *,
        make_game: Callable[[], Game],
        simulator_count: int,
        timeout: float,
        seeds: Iterator[int],
        game_count: int = 1,
    ) -> None:
        self.groups = deque([Simulator(make_game, timeout) for _ in range(game_count)] for _ in range(simulator_count))
        self.seeds, self.prefetch_count, self.game_count = seeds, simulator_count - 1, game_count
        self.pending_count = 0  # the first groups in the queue have a reset pending; the last one is stepped

    def reset(self) -> Frame:
        """Start the episodes of the next `game_count` seeds."""
        while self.pending_count < min(self.prefetch_count + 1, len(self.groups)):
            if not (seeds := list(islice(self.seeds, self.game_count))):
                break
            for simulator, seed in zip(self.groups[self.pending_count], seeds, strict=True):
                simulator.send_request(methodcaller("reset", seed))
            self.pending_count += 1
        self.groups.rotate(-1)
        self.pending_count -= 1
        self.frames = [simulator.receive_response() for simulator in self.groups[-1]]
        return concatenate_frames(self.frames)

    def step(self, actions: np.ndarray) -> Frame:
        """Advance by `actions`, one for each player of the last frame. A game that has ended waits for the others."""
        group, rows = self.groups[-1], actions.reshape(self.game_count, -1)
        for simulator, frame, row in zip(group, self.frames, rows, strict=True):
            if frame.active.any():
                simulator.send_request(methodcaller("step", row))
        self.frames = [
            simulator.receive_response() if frame.active.any() else repeat_final_frame(frame)
            for simulator, frame in zip(group, self.frames, strict=True)
        ]
        return concatenate_frames(self.frames)

    def close(self) -> None:
        """Close every game and end its process."""
        with ExitStack() as stack:
            for simulator in chain(*self.groups):
                stack.callback(simulator.close)
