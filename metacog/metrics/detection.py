"""Type 1 signal detection: the sensitivity and bias of binary responses."""

import numpy as np
from scipy.special import ndtri

from ._inputs import Values, explain_unusable_data, require_binary, to_columns
from .undefined import Undefined


def d_prime(stimuli: Values, responses: Values) -> float:
    """z(hit rate) − z(false-alarm rate). Over n trials, a rate of 0 counts as 1/2n and 1 as 1 − 1/2n.

    Args:
        stimuli: Shape `(trial_count,)`, 0 or 1.
        responses: The same.

    Example:
        >>> round(d_prime([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1, 1, 1]), 3)
        1.349
    """
    return _score_responses(stimuli, responses)[0]


def criterion(stimuli: Values, responses: Values) -> float:
    """−(z(hit rate) + z(false-alarm rate)) / 2, corrected as in `d_prime`. A positive value favours response 0.

    Args:
        stimuli: Shape `(trial_count,)`, 0 or 1.
        responses: The same.

    Example:
        >>> round(criterion([0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 0, 1, 1]), 3)
        0.337
    """
    return _score_responses(stimuli, responses)[1]


def compute_d_prime_and_criterion(hit_rate: float, false_alarm_rate: float) -> tuple[float, float]:
    hit, false_alarm = float(ndtri(hit_rate)), float(ndtri(false_alarm_rate))
    return hit - false_alarm, -(hit + false_alarm) / 2


def _score_responses(stimuli: Values, responses: Values) -> tuple[float, float]:
    stimuli, responses = to_columns(stimuli=stimuli, responses=responses)
    require_binary(stimuli=stimuli, responses=responses)
    if reason := explain_unusable_data(stimuli, responses):
        return Undefined(reason), Undefined(reason)
    if stimuli.min() == stimuli.max():
        return (Undefined("only one stimulus was shown"),) * 2
    groups = responses[stimuli == 1], responses[stimuli == 0]
    return compute_d_prime_and_criterion(
        *(np.clip(group.sum(), 0.5, len(group) - 0.5) / len(group) for group in groups)
    )
