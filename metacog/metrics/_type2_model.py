"""The equal-variance model of ratings behind meta-d′, and its fit by Newton's method.

Evidence is measured outwards from the type 1 criterion, so both responses take one form: it is normal with mean
`slope × meta_d`, and a rating is the interval between two thresholds. With `margin = mean − threshold`, an interval
has the probability Φ(upper margin) − Φ(lower margin). Ratings are conditional on the response, so each pair of
stimulus and response has one more interval, the whole response, with minus its total count as its weight.

The parameters are meta-d′ and then each response's thresholds. Every margin is linear in them.
"""

from functools import cache

import numpy as np
from scipy.special import log_ndtr, ndtri

from ._inputs import Vector
from .undefined import Undefined

SIGNS = np.array([-1.0, 1.0])
LOG_SQRT_TAU = np.log(2 * np.pi) / 2
OPEN_MARGIN = -1e6  # stands for −∞, which would give ∞ × 0 in the Hessian
MAX_ITERATIONS, MAX_HALVINGS = 200, 50
TOLERANCE = 1e-11  # of the predicted gain in log-likelihood per trial
MIN_CURVATURE = 1e-12


def fit_meta_d(counts: Vector, d_prime: float, criterion: float) -> float:
    """The maximum-likelihood meta-d′. The criterion scales with it.

    Args:
        counts: Shape `(stimulus, response, rating)`, all positive.
        d_prime: The type 1 sensitivity, which is not zero.
        criterion: The type 1 criterion.
    """
    shares = counts / counts.sum()
    weights = np.concatenate([shares, -shares.sum(axis=2, keepdims=True)], axis=2).ravel()
    design, offsets = _build_design(counts.shape[2])
    design = design.copy()
    design[..., 0] = ((SIGNS / 2 - criterion / d_prime)[:, None] * SIGNS)[..., None]
    design = design.reshape(2, len(weights), -1)

    # Start from meta-d′ = 0, where the best thresholds are known exactly.
    tails = shares.sum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    parameters = np.append(0.0, -ndtri(tails[:, 1:] / tails[:, :1] / 2))
    with np.errstate(all="ignore"):  # a step that reorders the thresholds gives NaN, and is then halved
        margins = design @ parameters + offsets
        log_probabilities = _compute_log_probabilities(margins)
        for _ in range(MAX_ITERATIONS):
            step, gain = _compute_newton_step(design, weights, margins, log_probabilities)
            if gain < TOLERANCE:
                return float(parameters[0] + step[0])
            likelihood = weights @ log_probabilities
            for _ in range(MAX_HALVINGS):
                margins = design @ (parameters + step) + offsets
                log_probabilities = _compute_log_probabilities(margins)
                if weights @ log_probabilities > likelihood:
                    break
                step /= 2
            else:
                break
            parameters += step
    return Undefined("the fit did not converge")


@cache
def _build_design(levels: int) -> tuple[Vector, Vector]:
    """The margins' coefficients, with shape `(bound, stimulus, response, interval, parameter)`, and their offsets."""
    thresholds = np.zeros((2, levels + 1, 2 * levels - 1))  # the first is the criterion, and the last is open
    thresholds[:, 1:-1, 1:] = np.eye(2 * levels - 2).reshape(2, levels - 1, -1)
    upper, lower = [*range(levels), 0], [*range(1, levels + 1), levels]
    design = -np.stack([thresholds[:, upper], thresholds[:, lower]])[:, None].repeat(2, axis=1)
    offsets = np.zeros(design.shape[:-1])
    offsets[1, ..., -2:] = OPEN_MARGIN
    return design, offsets.reshape(2, -1)


def _compute_log_probabilities(margins: Vector) -> Vector:
    upper, lower = log_ndtr(margins)
    return upper + np.log(-np.expm1(lower - upper))


def _compute_newton_step(
    design: Vector, weights: Vector, margins: Vector, log_probabilities: Vector
) -> tuple[Vector, float]:
    """The step and its product with the gradient. Absolute curvatures keep it uphill where the model is not concave."""
    by_margin = np.exp(margins * margins / -2 - (LOG_SQRT_TAU + log_probabilities))
    by_margin[1] *= -1
    by_bound = by_margin[..., None] * design
    scores = by_bound[0] + by_bound[1]
    gradient = weights @ scores
    bound_terms = (design.mT * (weights * margins)[:, None]) @ by_bound
    curvatures, axes = np.linalg.eigh((scores.T * weights) @ scores + bound_terms[0] + bound_terms[1])
    step = axes @ (gradient @ axes / (np.abs(curvatures) + MIN_CURVATURE))
    return step, gradient @ step
