"""Measuring every game's return throughout a curriculum."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from metacog.metrics import score_trials
from metacog.randomness import use_seed
from metacog.tasks.sarl.learner import Learner
from metacog.tasks.sarl.stages import TESTING, Phase
from metacog.tasks.sarl.trials import collect_wager_trials

from . import transfer

MAX_EPISODES = 1000


class Evaluation(NamedTuple):
    """A point of training, after `step` updates, at which games are played."""

    step: int
    phase: Phase
    ends_stage: bool


class MeasuredLearner(Learner):
    """Plays all games before training and after each stage, and within a stage the games up to the current one."""

    is_joint: bool

    def create_history(self, evaluation_count: int, evaluation_frames: int) -> None:
        """`evaluation_count` is the least number of evaluations after the first stage."""
        game_count, self.evaluation_frames = len(self.games), evaluation_frames
        self.evaluations_per_phase = -(-evaluation_count // max(1, game_count - 1)) if game_count > 1 else 1
        self.returns = nn.Buffer(torch.zeros(transfer.TRAINED + game_count, game_count, MAX_EPISODES))
        self.played = nn.Buffer(torch.zeros_like(self.returns, dtype=torch.bool))
        self.online_returns = nn.Buffer(torch.zeros(2 * game_count * self.evaluations_per_phase, game_count, 2))
        """For each evaluation within a stage, and each game, the mean return and the episode count."""

    def list_evaluations(self) -> list[Evaluation]:
        """`evaluations_per_phase` equally spaced evaluations in each phase."""
        phases, count = self.list_phases(), self.evaluations_per_phase
        last_phases = {phase.stage: phase for phase in phases}
        return [
            Evaluation(
                end - phase.steps * remaining // count, phase, phase == last_phases[phase.stage] and not remaining
            )
            for phase, end in zip(phases, accumulate(phase.steps for phase in phases), strict=True)
            for remaining in reversed(range(count))
        ]

    def training_step(self, batch: int) -> None:
        """The returns after the last stage are left to the test."""
        start = self.global_step
        super().training_step(batch)
        for index, (step, phase, ends_stage) in enumerate(self.list_evaluations()):
            if start < step <= self.global_step and not ends_stage:
                self.record_online_returns(index, self.games if self.is_joint else self.games[: phase.stage + 1])
            elif start < step <= self.global_step and step < self.steps:
                self.record_returns(transfer.TRAINED + phase.stage, self.evaluation_epsilon)

    def begin_stage(self, stage: int) -> None:
        if stage == 0:
            self.record_returns(transfer.RANDOM, 1.0)
            self.record_returns(transfer.UNTRAINED, self.evaluation_epsilon)
        super().begin_stage(stage)

    def measure_returns(self, games: Sequence[str], epsilon: float) -> Tensor:
        """Shape `(seed_count, game_count, MAX_EPISODES)`, padded with NaN.

        Each game has `episodes` episodes, or as many as take about `evaluation_frames` frames.
        """
        table = torch.full((len(games), self.seed_count, MAX_EPISODES), torch.nan)
        for rows, game in zip(table, games, strict=True):
            returns, lengths, _ = self.run_episodes(game, [epsilon] * self.episodes, TESTING)
            counts = (self.evaluation_frames / lengths.double().mean(1)).long().clamp(self.episodes, MAX_EPISODES)
            if extra_count := int(counts.max()) - self.episodes:
                extra_returns = self.run_episodes(game, [epsilon] * extra_count, TESTING, 1).returns
                returns = torch.cat([returns, extra_returns], dim=1)
            rows[:, : returns.shape[1]] = returns.where(torch.arange(returns.shape[1]) < counts[:, None], torch.nan)
        return table.transpose(0, 1)

    def record_returns(self, row: int, epsilon: float) -> None:
        returns = self.measure_returns(self.games, epsilon).squeeze(0)
        self.returns[..., row, :, :], self.played[..., row, :, :] = returns.nan_to_num(), returns.isfinite()

    def record_online_returns(self, index: int, games: Sequence[str]) -> None:
        with use_seed(0, self.device):  # a component or an environment may draw from the global generators
            returns = self.measure_returns(games, self.evaluation_epsilon)
        self.online_returns[..., index, : len(games), :] = summarize_episodes(returns).nan_to_num().squeeze(0)

    def collect_test_trials(self) -> dict[str, Tensor]:
        episodes = self.returns.where(self.played, torch.nan).cpu().view(self.seed_count, *self.returns.shape[-3:])
        episodes[:, -1] = self.measure_returns(self.games, self.evaluation_epsilon)
        summaries = summarize_episodes(episodes)
        above_random = np.vectorize(transfer.is_above_random, signature="(n),(n)->()")
        trials = tabulate_returns("evaluations", summaries, stage=range(-transfer.UNTRAINED, len(self.games) + 1))
        trials["evaluations/above_random"] = torch.from_numpy(
            above_random(episodes, episodes[:, [transfer.RANDOM]])
        ).flatten(1)

        evaluations = self.list_evaluations()
        online = self.online_returns.cpu().view(self.seed_count, -1, len(self.games), 2)[:, : len(evaluations)].clone()
        online[:, [point.ends_stage for point in evaluations]] = summaries[:, -1 - evaluations[-1].phase.stage :]
        trials |= tabulate_returns(
            "online",
            online,
            stage=[1 + point.phase.stage for point in evaluations],
            frame=[self.count_frames(point.step) for point in evaluations],
            in_review=[not point.phase.collects for point in evaluations],
        )
        return trials | collect_wager_trials(self, self.games[-1])

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        def read_table(name: str) -> np.ndarray:
            return trials[name].reshape(-1, len(self.games))

        means = read_table("evaluations/return")
        if self.is_joint:
            return transfer.score_joint_training(means, self.games) | score_trials(trials)
        online = transfer.OnlineReturns(*(read_table(f"online/{name}") for name in ("return", "stage", "in_review")))
        scores = transfer.score_transfer(means, read_table("evaluations/above_random"), self.games, online)
        return scores | score_trials(trials)


def summarize_episodes(returns: Tensor) -> Tensor:
    """The mean and the count of `returns`, which are padded with NaN, in place of their last dimension."""
    return torch.stack([returns.nanmean(-1), returns.isfinite().sum(-1)], dim=-1)


def tabulate_returns(prefix: str, summaries: Tensor, **labels: Sequence[int]) -> dict[str, Tensor]:
    """Trial columns from `summaries` of shape `(seed_count, row_count, game_count, 2)`, and `labels` for each row."""
    means, counts = summaries.unbind(3)
    columns = {name: torch.tensor(list(values))[:, None] for name, values in labels.items()}
    columns |= {"game": torch.arange(means.shape[2]), "episodes": counts.long()}
    columns["return"] = means.where(counts > 0, torch.nan)
    return {f"{prefix}/{name}": column.expand(means.shape).flatten(1) for name, column in columns.items()}
