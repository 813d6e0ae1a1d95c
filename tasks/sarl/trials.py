"""Testing an agent's wager on new episodes."""

import torch
from torch import Tensor

from metacog.components import WagerTarget
from metacog.rl.signals import label_trials

from .learner import Learner
from .minibatches import select_values
from .stages import TESTING_WAGERS

ENV_COUNT, STEP_COUNT = 8, 500


def collect_wager_trials(agent: Learner, game: str) -> dict[str, Tensor]:
    """For each seed, a row for each transition. In a cohort all have as many as the seed with most truncations."""
    if agent.wager is None:
        return {}
    replay = agent.collect_test_replay(game, ENV_COUNT, STEP_COUNT, TESTING_WAGERS)
    steps = torch.arange(0, STEP_COUNT, agent.design.sequence, device=agent.device)
    starts = (ENV_COUNT * steps[:, None] + replay.env_indices).flatten().expand(agent.seed_count, -1)

    def compute_wagers(states: Tensor, actions: Tensor, td_targets: Tensor) -> dict[str, Tensor]:
        values, log_odds = agent.compute_wagers(states)
        return {"value_error": (select_values(values, actions) - td_targets).abs(), "log_odds": log_odds}

    chunks = []
    for indices in starts.split(-(-agent.batch_size // agent.design.sequence), dim=1):
        *inputs, is_valid, rewards, _ = agent.read_transitions(replay, indices)
        chunks.append([*agent.map_seeds(compute_wagers, "compute_wagers", *inputs).values(), rewards, is_valid])
    *columns, is_valid = (torch.cat(column, dim=1) for column in zip(*chunks, strict=True))
    rows = (~is_valid).argsort(dim=1, stable=True)[:, : int(is_valid.sum(1).min())]
    errors, log_odds, rewards = (column[replay.seed_indices[:, None], rows] for column in columns)

    def compute_labels(*signals: Tensor) -> dict[str, Tensor]:
        assert isinstance(agent.target, WagerTarget)
        return label_trials(agent.target, *signals)

    return {"value_error": errors, **agent.map_seeds(compute_labels, "target", errors, rewards), "log_odds": log_odds}
