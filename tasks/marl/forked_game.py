"""Repeating a slow reset at the cost of a fork."""

import os
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import numpy as np

from metacog.rl.games import Frame, Game


class ForkedGame:
    """The game of `make_game()`, which is not reset again if a seed is the same as the previous one.

    Each episode runs in a fork of the process as it was after the reset. `reset` returns in that fork while the
    original process waits, so this class is only for a simulator's process.
    """

    def __init__(self, make_game: Callable[[], Game]) -> None:
        self.game = make_game()
        self.spec = self.game.spec
        self.seed_sender: Connection | None = None  # set only in a fork

    def reset(self, seed: int) -> Frame:
        if self.seed_sender is not None:
            self.seed_sender.send(seed)
            os._exit(0)
        receiver, sender = Pipe(duplex=False)
        frame = self.game.reset(seed)
        while pid := os.fork():
            exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if exit_code < 0:  # the simulator's exit status names the signal
                signal.raise_signal(-exit_code)
            if not receiver.poll():
                os._exit(exit_code)
            if (next_seed := receiver.recv()) != seed:
                frame = self.game.reset(seed := next_seed)
        self.seed_sender = sender
        return frame

    def step(self, actions: np.ndarray) -> Frame:
        return self.game.step(actions)

    def close(self) -> None:
        self.game.close()
