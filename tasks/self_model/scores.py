"""Individuality, stability and competence, from probes shaped `(agents, kinds, probes)`."""

from collections.abc import Mapping

import numpy as np

from metacog.metrics import Undefined, score_trials
from metacog.storage.results import group_by_condition

from .crossroads import KIND_COUNT, MISS, TRAP, A, B
from .protocol import PROBE_COUNT, WITHHELD_KIND_COUNT

MIN_LATENT_STD, MIN_COST_R2, HABIT_THRESHOLD = 0.1, 0.25, 0.5


def score_population(trials: Mapping[str, np.ndarray]) -> dict[str, float]:
    parts = group_by_condition(trials)
    jepa_scores = {name: float(values[0]) for name, values in parts["jepa"].items()}
    if "probes" in parts:
        scores = score_crossroads(
            {name: column.reshape(-1, KIND_COUNT, PROBE_COUNT) for name, column in parts["probes"].items()}
        )
    else:
        scores = {name: returns.mean() for name, returns in parts["episodes"].items()}
    scores["categories"] = parts["agents"]["categories"].mean()
    if jepa_scores["latent_std"] < MIN_LATENT_STD:
        scores = dict.fromkeys(scores, Undefined("the encoder collapsed"))
    elif jepa_scores["cost_r2"] < MIN_COST_R2:
        scores = dict.fromkeys(scores, Undefined("the environment is unsuitable: its states do not tell their cost"))
    return scores | jepa_scores | score_trials(parts.get("", {}))


def score_crossroads(probes: Mapping[str, np.ndarray]) -> dict[str, float]:
    choices = probes["choice"]
    final, halfway, swapped, withheld = (
        compute_preferences(probes[f"{prefix}choice"]).mean(2) for prefix in ("", "halfway_", "swapped_", "withheld_")
    )
    habitual = probes["reversed_choice"][final > HABIT_THRESHOLD]
    within, between = compute_agreement(choices)
    return {
        "icc": compute_icc(compute_preferences(choices)),
        "within": within,
        "between": between,
        "retest": compute_correlation(halfway, final),
        "retention": compute_correlation(final[:, :WITHHELD_KIND_COUNT], withheld[:, :WITHHELD_KIND_COUNT]),
        "swap_donor": compute_correlation(swapped, np.roll(final, 1, axis=0)),
        "swap_recipient": compute_correlation(swapped, final),
        "perseveration": np.mean(habitual == A) if habitual.size else Undefined("no agent had a habit of choosing A"),
        "trap_rate": np.mean(choices == TRAP),
        "miss_rate": np.mean(choices == MISS),
        "cost": probes["cost"].mean(),
        "prediction_error": probes["error"].mean(),
        "error_ratio": probes["error"].mean() / max(probes["unaided_error"].mean(), 1e-30),
    }


def compute_preferences(choices: np.ndarray) -> np.ndarray:
    """+1 for A, −1 for B, and otherwise 0. Their mean over a kind's probes is a trait."""
    return (choices == A).astype(float) - (choices == B)


def compute_icc(values: np.ndarray) -> float:
    """One-way and single-probe, with mean squares pooled over the kinds."""
    agents, _, probes = values.shape
    if agents < 2:
        return Undefined("there is only one agent")
    between, within = probes * values.mean(2).var(0, ddof=1).mean(), values.var(2, ddof=1).mean()
    if between + within == 0:
        return Undefined("all the agents always chose alike")
    return (between - within) / (between + (probes - 1) * within)


def compute_agreement(choices: np.ndarray) -> tuple[float, float]:
    """The chance that two probes of a kind end alike, if they are one agent's and if they are two agents'."""
    agents, _, probes = choices.shape
    counts = (choices[..., None] == np.arange(MISS + 1)).sum(2)
    within = (counts * (counts - 1)).sum(2).mean() / (probes * (probes - 1))
    if agents < 2:
        return within, Undefined("there is only one agent")
    return within, (counts * (counts.sum(0) - counts)).sum(2).mean() / (probes**2 * (agents - 1))


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of traits, `(agents, kinds)`, after what all agents share in a kind is taken out."""
    first, second = first - first.mean(0), second - second.mean(0)
    if not (first.any() and second.any()):
        return Undefined("the agents' traits do not differ")
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]
