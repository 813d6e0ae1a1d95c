"""The checks of a task. Each takes a `TaskHarness`, and is named for the property that it tests."""

from collections.abc import Iterator, Mapping
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from metacog import cohort, randomness
from metacog.components.layers import to_full_precision
from metacog.components.neighbours import MAX_FLOAT32
from metacog.config.serialization import find_unsaved
from metacog.metrics import score_trials
from metacog.storage.results import group_by_condition

from .checks import require_condition
from .task_harness import SaveCheckpoint, TaskHarness, create_checkpoint_path


def require_equal(actual: Mapping[str, Any], expected: Mapping[str, Any], message: str) -> None:
    """Require equal keys and exactly equal values, with NaN equal to NaN. A failure fills in `{name}` in `message`."""
    for name in dict.fromkeys([*expected, *actual]):
        try:
            np.testing.assert_equal(*(tree_map_only(Tensor, to_array, values[name]) for values in (actual, expected)))
        except (AssertionError, KeyError):
            raise AssertionError(message.format(name=name)) from None


def to_array(tensor: Tensor) -> np.ndarray:
    return to_full_precision(tensor.detach()).cpu().numpy()


def check_seeds_are_independent(harness: TaskHarness) -> None:
    """A seed trains to the same weights beside two very different partners."""
    task = harness.build_task()
    if not task.can_stack:
        raise SkipTest(f"{task.describe_stacking_obstacle()}, so its seeds are never trained in a cohort.")
    results = []
    for partner_seed, noise_scale in ((1, 0.0), (2, 0.5)):
        partner = harness.build_task(partner_seed)
        with torch.no_grad():
            for weight in partner.parameters():
                weight.add_(noise_scale * torch.randn_like(weight))
        stacked = harness.fit_task(task.stack([harness.build_task(), partner]))
        results.append({name: tensor[0] for name, tensor in cohort.get_tensors(stacked).items()})
    require_equal(results[0], results[1], "a seed's {name} depends on the other seeds of its cohort")


def check_resumption_is_exact(harness: TaskHarness) -> None:
    """A new task, resumed from a checkpoint of the middle step, ends in the state of the uninterrupted one."""
    task = harness.build_task()
    if (step_count := harness.count_steps(task)) < 2:
        raise SkipTest(f"{type(task).__name__} has {step_count} step(s), so it cannot be interrupted.")
    with create_checkpoint_path() as path:
        harness.fit_task(task, callbacks=[SaveCheckpoint(path, step_count // 2)])
        resumed = harness.fit_task(harness.build_task(), path)
    message = "{name} differs after resuming. Keep all state in buffers, or return it from get_resume_state"
    require_equal(resumed.state_dict(), task.state_dict(), message)


def check_checkpoint_round_trip(harness: TaskHarness) -> None:
    """`load_from_checkpoint`, with `weights_only=True`, restores the state and the test results."""
    task = harness.fit_task(harness.build_task())
    template = harness.build_task(seed=1)
    arguments = dict(template.constructor_arguments)  # a user passes the unsaved ones again, too
    unsaved_arguments = {
        name: arguments[name] for name, data in template.serialize_arguments().items() if find_unsaved(data)
    }
    with create_checkpoint_path() as path:
        task.trainer.save_checkpoint(path, weights_only=False)
        randomness.seed_all(1)
        loaded = type(task).load_from_checkpoint(path, weights_only=True, **unsaved_arguments)
    require_equal(loaded.state_dict(), task.state_dict(), "{name} differs after loading")
    task, loaded = harness.test_task(task), harness.test_task(loaded)
    advice = " differs after loading. Some state is neither a constructor argument nor in state_dict"
    require_equal(loaded.trials, task.trials, "the trial column {name}" + advice)
    require_equal(loaded.scores[0], task.scores[0], "the metric {name}" + advice)


def iter_conditions(harness: TaskHarness) -> Iterator[tuple[str, dict[str, np.ndarray], dict[str, float]]]:
    """Train and test a task, and yield each test condition's prefix, trial columns and metrics."""
    task = harness.test_task(harness.fit_task(harness.build_task()))
    require_condition(not task.find_diverged_seeds()[0], "training diverged, so every metric is undefined")
    scores = group_by_condition(task.scores[0])
    for condition, columns in group_by_condition(
        {name: to_array(rows[0]) for name, rows in task.trials.items()}
    ).items():
        yield f"{condition}/" if condition else "", columns, scores.get(condition, {})


def check_correct_matches_response(harness: TaskHarness) -> None:
    """The column `correct` is `stimulus == response`, wherever all three exist."""
    for prefix, columns, _ in iter_conditions(harness):
        if {"correct", "stimulus", "response"} <= columns.keys():
            is_equal = np.array_equal(columns["correct"], columns["stimulus"] == columns["response"])
            require_condition(is_equal, f"the column {prefix}correct is not stimulus == response")


def check_metrics_match_trials(harness: TaskHarness) -> None:
    """Every metric that both `score` and `score_trials` compute has one value.

    The wager's threshold is 0, or the one that a column `high_wager` implies. `accuracy` may follow a paper's
    definition if the mean of `correct` is reported too, under a name of the task's own that ends in `_accuracy`.
    """
    for prefix, columns, scores in iter_conditions(harness):
        threshold = 0.0
        if {"high_wager", "log_odds"} <= columns.keys():
            threshold = float(columns["log_odds"][columns["high_wager"] == 0].max(initial=-MAX_FLOAT32))
        expected = score_trials(columns, threshold)
        for name in [name for name in expected if name in scores]:
            aliases = [
                key for key in scores if name == "accuracy" and key.endswith("_accuracy") and key not in expected
            ]
            values = [scores[key] for key in (name, *aliases)]
            message = f"{prefix}{name} is {scores[name]:.6g}, and the trials give {expected[name]:.6g}"
            require_condition(np.isclose(values, expected[name], rtol=1e-4, atol=1e-6, equal_nan=True).any(), message)
