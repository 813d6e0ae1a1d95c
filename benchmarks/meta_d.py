"""Compares metacog's meta-d′ with metadpy's on simulated subjects: agreement and speed, in one run.

metadpy (GPL) is not a dependency. Install it in a scratch environment that also has metacog:

    pip install metadpy 'arviz<1'
    OMP_NUM_THREADS=1 python benchmarks/meta_d.py
"""

import argparse
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

import numpy as np
from metadpy.mle import metad
from scipy.optimize import minimize
from scipy.stats import norm

from metacog.metrics import meta_d, rating_counts, ratings

LEVELS = 4
TOLERANCE = 0.001


def simulate_counts(rng: np.random.Generator, trial_count: int) -> np.ndarray:
    """The two count vectors of a subject with random sensitivity, bias and confidence noise."""
    sensitivity, bias, noise = rng.uniform(0.8, 2.2), rng.uniform(-0.4, 0.4), rng.uniform(0, 0.8)
    stimuli = np.arange(trial_count) % 2
    evidence = rng.normal((stimuli - 0.5) * sensitivity) - bias
    confidence = np.abs(evidence) + rng.normal(0, noise, trial_count)
    return np.array(rating_counts(stimuli, evidence > 0, ratings(confidence, LEVELS), LEVELS))


def fit_metacog(table: np.ndarray) -> float:
    return meta_d(*table).meta_d


def fit_metadpy(table: np.ndarray) -> float:
    with warnings.catch_warnings(action="ignore"), suppress(ZeroDivisionError):  # it fails on some sparse tables
        return metad(nR_S1=table[0], nR_S2=table[1], nRatings=LEVELS, padding=True)["meta_d"].item()
    return np.nan


def time_fit(fit: Callable[[np.ndarray], float], table: np.ndarray) -> tuple[float, float]:
    start = time.perf_counter()
    return fit(table), time.perf_counter() - start


def compute_log_likelihood(table: np.ndarray, estimate: float) -> float:
    """The best log-likelihood that an estimate allows, computed without either package."""
    counts = table + 1 / (2 * LEVELS)
    false_alarm, hit = norm.ppf(counts[:, LEVELS:].sum(axis=1) / counts.sum(axis=1))
    criterion = -(hit + false_alarm) / 2 / (hit - false_alarm) * estimate
    means = np.array([[-estimate / 2], [estimate / 2]]) - criterion

    def compute_loss(log_gaps: np.ndarray) -> float:
        below, above = np.exp(log_gaps).reshape(2, -1).cumsum(axis=1)
        edges = np.concatenate([[-np.inf], -below[::-1], [0], above, [np.inf]])
        cells = np.diff(norm.cdf(edges - means)).reshape(2, 2, LEVELS)
        return -counts.ravel() @ np.log(cells / cells.sum(axis=2, keepdims=True)).ravel()

    return -minimize(compute_loss, np.full(2 * LEVELS - 2, -1.0), method="BFGS", jac="3-point").fun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--subjects", type=int, default=450)
    parser.add_argument("--trials", type=int, default=400)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    tables = [simulate_counts(rng, options.trials) for _ in range(options.subjects)]

    fits = fit_metacog, fit_metadpy
    for fit in fits:
        fit(tables[0])  # leaves compilation and lazy imports out of the timing
    # Alternating the two spreads any other load on the machine over both.
    estimates, seconds = np.array([[time_fit(fit, table) for fit in fits] for table in tables]).T
    metacog_seconds, metadpy_seconds = seconds.sum(axis=1)
    differences = np.abs(estimates[0] - estimates[1])

    print(f"{options.subjects} subjects of {options.trials} trials; metadpy {version('metadpy')}")
    ratio = metadpy_seconds / metacog_seconds
    print(f"speed      metacog {metacog_seconds:.2f} s, metadpy {metadpy_seconds:.2f} s, ratio {ratio:.1f}")
    print(
        f"agreement  {np.sum(differences <= TOLERANCE)} within {TOLERANCE}; "
        f"median difference {np.nanmedian(differences):.1e}, largest {np.nanmax(differences):.1e}"
    )
    print("no value   metacog {}, metadpy {}".format(*np.isnan(estimates).sum(axis=1)))
    for subject in np.flatnonzero(differences > TOLERANCE):
        estimate, reference = estimates[:, subject]
        advantage = compute_log_likelihood(tables[subject], estimate) - compute_log_likelihood(
            tables[subject], reference
        )
        print(f"subject {subject}: {estimate:.4f} against {reference:.4f}; log-likelihood higher by {advantage:+.1e}")


if __name__ == "__main__":
    main()
