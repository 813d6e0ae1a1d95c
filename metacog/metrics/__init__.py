"""Measures of metacognition, and statistics across seeds."""

from metacog.metrics.accumulators import BrierScore, CalibrationError, Criterion, DPrime, MetaDPrime, Type2AUROC
from metacog.metrics.confidence import (
    accuracy_by_coverage,
    auroc,
    brier_score,
    calibration_error,
    selective_accuracy,
    type2_auroc,
    wager_metrics,
)
from metacog.metrics.contrasts import Contrast, compute_linear_contrast, compute_paired_contrast, contrast
from metacog.metrics.detection import criterion, d_prime
from metacog.metrics.efficiency import MetaD, meta_d
from metacog.metrics.rating import rating_counts, ratings
from metacog.metrics.seeds import Interval, interquartile_mean, interval, probability_of_improvement
from metacog.metrics.timing import reaction_times, speed_accuracy
from metacog.metrics.trials import score_trials
from metacog.metrics.undefined import Undefined

__all__ = [
    "BrierScore",
    "CalibrationError",
    "Contrast",
    "Criterion",
    "DPrime",
    "Interval",
    "MetaD",
    "MetaDPrime",
    "Type2AUROC",
    "Undefined",
    "accuracy_by_coverage",
    "auroc",
    "brier_score",
    "calibration_error",
    "compute_linear_contrast",
    "compute_paired_contrast",
    "contrast",
    "criterion",
    "d_prime",
    "interquartile_mean",
    "interval",
    "meta_d",
    "probability_of_improvement",
    "rating_counts",
    "ratings",
    "reaction_times",
    "score_trials",
    "selective_accuracy",
    "speed_accuracy",
    "type2_auroc",
    "wager_metrics",
]
