from collections.abc import Mapping

import numpy as np

from metacog.metrics import Undefined, d_prime, score_trials

from .sequences import NOVEL

INTERFERENCE_TRIALS = 3
LATE_FRACTION = 5 / 6  # of an episode: trials 40 to 48 of 48


def score_nback(trials: Mapping[str, np.ndarray], n: int) -> dict[str, float]:
    def get_probe_accuracy(lag: int) -> float:
        return trials["probes/correct"][trials["probes/lag"] == lag].mean()

    match, response, correct = trials["stimulus"], trials["response"], trials["correct"]
    return score_trials(trials) | {
        "seen_before_accuracy": np.mean(trials["seen_before"] == match),
        "late_accuracy": correct[trials["trial"] >= LATE_FRACTION * trials["trial"].max()].mean(),
        "match_accuracy": get_probe_accuracy(n),
        "novel_accuracy": get_probe_accuracy(NOVEL),
        "lure_accuracy": get_probe_accuracy(n - 1) if n > 1 else Undefined("1-back has no n−1 lure"),
        "interference_gap": (trials["interference/low"] - trials["interference/high"])[-INTERFERENCE_TRIALS:].mean(),
        "d_prime": d_prime(match, response),
        "memories_read": trials["memories_read"].mean(),
    }
