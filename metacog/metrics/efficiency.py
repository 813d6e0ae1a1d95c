"""Meta-d′ (Maniscalco & Lau 2012): the d′ at which an ideal observer would give the observed ratings."""

from dataclasses import dataclass

import numpy as np

from ._inputs import Values, Vector, explain_unusable_data, get_mask, require_valid, to_columns, to_vector
from ._type2_model import fit_meta_d
from .detection import compute_d_prime_and_criterion
from .undefined import Undefined

MIN_D_PRIME = 0.1  # the model and the M-ratio both divide by d′
MIN_TRIAL_COUNT = 100
MIN_OUTCOME_COUNT = 5


@dataclass(frozen=True)
class MetaD:
    """The result of `meta_d`. `cautions` lists the reasons why a defined estimate may be unreliable.

    Example:
        >>> MetaD(d_prime=2.0, meta_d=1.5).m_ratio
        0.75
    """

    d_prime: float
    meta_d: float
    cautions: tuple[str, ...] = ()

    @property
    def m_ratio(self) -> float:
        return self.meta_d if self.reason else self.meta_d / self.d_prime

    @property
    def reason(self) -> str | None:
        """Why meta-d′ is undefined, or None."""
        return self.meta_d.reason if isinstance(self.meta_d, Undefined) else None


def meta_d(counts_s1: Values, counts_s2: Values) -> MetaD:
    """Fit meta-d′ by maximum likelihood. 1 / len(counts_s1) is added to each count, and a masked count is 0.

    Args:
        counts_s1: nR_S1, of shape `(2 * levels,)`, as `rating_counts` returns it.
        counts_s2: nR_S2, of the same shape.

    Example:
        >>> fit = meta_d([52, 32, 35, 37, 26, 12, 4, 2], [2, 5, 15, 22, 33, 38, 40, 45])
        >>> round(fit.d_prime, 3), round(fit.meta_d, 3)
        (1.535, 1.634)
    """
    counts = _build_table(counts_s1=counts_s1, counts_s2=counts_s2)
    outcomes = counts.sum(axis=2)
    if reason := explain_unusable_data(counts.ravel()) or _explain_undefined_d_prime(outcomes):
        return MetaD(Undefined(reason), Undefined(reason))
    padded = outcomes + 0.5
    false_alarm_rate, hit_rate = padded[:, 1] / padded.sum(axis=1)
    d_prime, criterion = compute_d_prime_and_criterion(hit_rate, false_alarm_rate)
    if reason := _explain_undefined_meta_d(counts, outcomes, d_prime):
        return MetaD(d_prime, Undefined(reason))
    estimate = fit_meta_d(counts + 1 / counts[0].size, d_prime, criterion)
    return MetaD(d_prime, estimate, _list_cautions(outcomes, d_prime))


def _build_table(**vectors: Values) -> Vector:
    """The counts, with shape `(stimulus, response, rating)`."""
    unmasked = {
        name: np.where(get_mask(values).ravel(), 0, to_vector(name, values)) for name, values in vectors.items()
    }
    counts = np.array(to_columns(**unmasked))
    require_valid("counts", counts, counts >= 0, "zero or more")
    if counts.shape[1] % 2:
        raise ValueError(f"counts must have an even length (2 responses × ratings), got {counts.shape[1]}")
    table = counts.reshape(2, 2, counts.shape[1] // 2)
    table[:, 0] = table[:, 0, ::-1]
    return table


def _explain_undefined_d_prime(outcomes: Vector) -> str | None:
    if not outcomes.any():
        return "there are no data"
    return None if outcomes.any(axis=1).all() else "only one stimulus was shown"


def _explain_undefined_meta_d(counts: Vector, outcomes: Vector, d_prime: float) -> str | None:
    """The cases in which a fit would describe the padding, or noise, and not the observer."""
    (rejections, false_alarms), (misses, hits) = outcomes.tolist()
    reasons = {
        "confidence was constant for each response": counts.any(axis=0).sum(axis=1).max() < 2,
        "only one response was given": not (rejections + misses and false_alarms + hits),
        "every trial was correct": misses + false_alarms == 0,
        "every trial was wrong": hits + rejections == 0,
        f"d′ is near zero (within {MIN_D_PRIME})": abs(d_prime) < MIN_D_PRIME,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _list_cautions(outcomes: Vector, d_prime: float) -> tuple[str, ...]:
    cautions = {
        "d′ is negative, so the M-ratio does not have its usual meaning": d_prime < 0,
        f"low counts: fewer than {MIN_TRIAL_COUNT} trials": outcomes.sum() < MIN_TRIAL_COUNT,
        f"low counts: fewer than {MIN_OUTCOME_COUNT} hits, misses, false alarms or correct rejections": (
            outcomes.min() < MIN_OUTCOME_COUNT
        ),
    }
    return tuple(caution for caution, applies in cautions.items() if applies)
