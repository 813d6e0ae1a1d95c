from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from metacog.components import Cascade, checked
from metacog.metrics import score_trials

from .learner import Learner
from .network import QNetwork
from .rendering import render_game
from .stages import TESTING
from .trials import collect_wager_trials

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults


class SingleAgent(Learner):
    """The `Learner` on one environment; it takes all of its arguments.

    Args:
        env: A MinAtar game, or the id of a Gymnasium environment with discrete actions.

    Example:
        >>> import torch
        >>> values, log_odds = SingleAgent("CartPole-v1", setting=3)(torch.zeros(5, 4))
        >>> values.shape, log_odds.shape
        (torch.Size([5, 2]), torch.Size([5]))
    """

    headline = ("return", "greedy_return")
    test_conditions = ("env", "evaluation_epsilon", "episode_cap")

    @checked
    def __init__(self, env: str = "breakout", **learner: Any) -> None:
        super().__init__([env], False, **learner)
        self.env = env

    def get_equivalent_settings(self) -> dict[str, Any]:
        cascade = self.q.cascade
        is_inert = type(self.q) is QNetwork and type(cascade) is Cascade and cascade.start == "first"
        return {"setting": self.setting - 1} if is_inert else {}

    def collect_test_trials(self) -> dict[str, Tensor]:
        epsilons = {"return": self.evaluation_epsilon, "greedy_return": 0.0, "random_return": 1.0}
        returns, _, capped = self.run_episodes(
            self.env, [x for x in epsilons.values() for _ in range(self.episodes)], TESTING
        )
        trials: dict[str, Tensor] = {}
        for name, *columns in zip(epsilons, returns.chunk(3, dim=1), capped.chunk(3, dim=1), strict=True):
            trials[f"episodes/{name}"], trials[f"episodes/{name}_capped"] = columns
        return trials | collect_wager_trials(self, self.env)

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        scores = {name: trials[f"episodes/{name}"].mean() for name in ("return", "random_return", "greedy_return")}
        capped = sum(trials[f"episodes/{name}_capped"].sum() for name in ("return", "greedy_return"))
        return scores | {"capped_episodes": capped} | score_trials(trials)

    def render_episode(self, max_frames: int) -> list[Image]:
        return render_game(self, self.env, max_frames)

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from .plots import plot_relative_returns  # matplotlib is slow to import

        return plot_relative_returns(cells)
