import math
import os
import socket
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchmetrics import MetricCollection

from metacog import metrics
from metacog.processes import ChildProcess

TRIAL_COUNT = 300
SPLITS = [70, 0]  # how many trials rank 0 gets


def create_cases():
    """A new metric, its columns of trials and the pure function's value."""
    rng = np.random.default_rng(0)
    stimuli = rng.integers(2, size=TRIAL_COUNT)
    evidence = rng.normal(stimuli - 0.5)
    responses, confidence = evidence > 0, np.tanh(np.abs(evidence))
    choices, wagers = (stimuli, responses), (confidence, responses == stimuli)
    counts = metrics.rating_counts(*choices, metrics.ratings(confidence, 3), 3)
    return [
        (metrics.DPrime(), choices, metrics.d_prime(*choices)),
        (metrics.Criterion(), choices, metrics.criterion(*choices)),
        (metrics.Type2AUROC(), wagers, metrics.type2_auroc(*wagers)),
        (metrics.CalibrationError(bins=30), wagers, metrics.calibration_error(*wagers, bins=30)),
        (metrics.BrierScore(), wagers, metrics.brier_score(*wagers)),
        (metrics.MetaDPrime(levels=3), (*choices, confidence), metrics.meta_d(*counts).meta_d),
    ]


def update_in_batches(metric, columns, start, stop):
    for first in range(start, stop, 64):
        metric(*(torch.tensor(column[first : min(first + 64, stop)]) for column in columns))


def run_rank(connection, rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    store = (directory / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=2, rank=rank)
    values = []
    for split in SPLITS:
        for metric, columns, _ in create_cases():
            update_in_batches(metric, columns, *((split, TRIAL_COUNT) if rank else (0, split)))
            values.append(metric.compute().item())
    connection.send(values)
    dist.destroy_process_group()


def test_accumulated_batches_equal_the_pure_function_in_any_precision():
    for metric, columns, expected in create_cases():
        update_in_batches(metric.to(torch.bfloat16), columns, 0, TRIAL_COUNT)
        assert metric.compute().item() == pytest.approx(expected, abs=1e-12)


def test_two_ranks_with_unequal_data_agree_with_the_pure_function(tmp_path):
    processes = [ChildProcess(run_rank, rank, tmp_path) for rank in range(2)]
    expected = [value for *_, value in create_cases()] * len(SPLITS)
    for process in processes:
        assert process.connection.recv() == pytest.approx(expected, abs=1e-12)


def test_reason_describes_the_last_computed_value():
    metric = metrics.Type2AUROC()
    metric.update([0.1, 0.9], [1, 1])
    assert math.isnan(metric.compute())
    assert metric.reason == "every trial was correct"
    metric.reset()
    metric.update([0.2, 0.8], [0, 1])
    assert (metric.compute(), metric.reason) == (1, None)


def test_a_collection_keeps_metrics_apart_whose_first_batches_are_equal():
    collection = MetricCollection([metrics.BrierScore(), metrics.Type2AUROC()])
    collection.update(confidence=[0.25, 0.5], labels=[0, 1], correct=[0, 1])
    collection.update(confidence=[0.75, 1.0], labels=[1, 1], correct=[0, 1])
    scores = collection.compute()
    assert (scores["BrierScore"], scores["Type2AUROC"]) == (0.375 / 4, 0.75)


def test_meta_d_prime_keeps_integer_ratings():
    counts = np.array([[50, 9, 3, 2, 1, 1], [1, 2, 2, 4, 8, 60]])
    stimuli, cells = (indices.ravel().repeat(counts.ravel()) for indices in np.indices(counts.shape))
    value = metrics.MetaDPrime(levels=3)(stimuli, cells >= 3, np.abs(cells - 2.5) + 0.5)
    assert value.item() == metrics.meta_d(*counts).meta_d
