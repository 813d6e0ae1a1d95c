"""Several games in one process, which saves a context switch and a message for each step of each."""

from collections.abc import Callable

import numpy as np

from metacog.rl.games import Frame, Game, concatenate_frames, repeat_final_frame


class GameGroup:
    """`game_count` games that appear as one, with the players of each in turn. They must share no global state."""

    def __init__(self, make_game: Callable[[], Game], game_count: int) -> None:
        self.games = [make_game() for _ in range(game_count)]
        self.spec = self.games[0].spec

    def reset(self, seed: int) -> Frame:
        """Start the games from consecutive seeds."""
        self.frames = [game.reset(seed + index) for index, game in enumerate(self.games)]
        return concatenate_frames(self.frames)

    def step(self, actions: np.ndarray) -> Frame:
        self.frames = [
            game.step(row) if frame.active.any() else repeat_final_frame(frame)
            for game, frame, row in zip(self.games, self.frames, actions.reshape(len(self.games), -1), strict=True)
        ]
        return concatenate_frames(self.frames)

    def close(self) -> None:
        for game in self.games:
            game.close()
