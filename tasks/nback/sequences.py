"""Sequences of items, as integers shaped `(episode_count, trial_count)`."""

import torch
from torch import Tensor
from torch.nn import functional as F

NOVEL = 0


def sample_items(episodes: int, trials: int, n: int, stimuli: int, match_rate: float) -> Tensor:
    """The first n items are uniform. Each later one repeats the item n back, or else is any other."""
    shifts = torch.randint(1, stimuli, (episodes, trials)) * (torch.rand(episodes, trials) >= match_rate)
    shifts[:, :n] = torch.randint(stimuli, (episodes, n))
    chains = F.pad(shifts, (0, -trials % n)).unflatten(1, (-1, n))
    return chains.cumsum(1).flatten(1)[:, :trials] % stimuli


def find_matches(items: Tensor, n: int) -> Tensor:
    return F.pad(items[:, n:] == items[:, :-n], (n, 0))


def find_repeats(items: Tensor) -> Tensor:
    return (items[:, :, None] == items[:, None, :]).tril(-1).any(2)


def sample_probes(episodes: int, n: int) -> tuple[Tensor, Tensor]:
    """Three random items of A, B and C, then A B C, then a probe; and how far back the probe was last seen.

    Each lag, NOVEL among them, gets `episodes` sequences. Beyond 3-back there are n letters.
    """
    letters = max(3, n)
    lags = torch.arange(letters + 1).repeat_interleave(episodes)
    lead_in, in_order = torch.randint(letters, (len(lags), letters)), torch.arange(letters).expand(len(lags), -1)
    return torch.cat([lead_in, in_order, letters - lags[:, None]], dim=1), lags
