"""Stage 2: the axes of a sweep, and their expansion into one tree of settings for each cell."""

import itertools
import json
import math
from typing import Any

from metacog.errors import RecipeError

from .trees import Tree, merge_trees, nest_value

SWEEPABLE_KEYS = ("model", "trainer.precision", "trainer.gradient_clip_val")
MAX_CELL_COUNT, MAX_COHORT_SIZE, MAX_NETWORK_COUNT, MAX_SEED = 1000, 1000, 1_000_000, 2**31

Axis = list[Any] | dict[Any, Any]
"""A swept key's values, or those values by their labels."""

Sweep = dict[str, Axis]


def get_label(value: Any) -> Any:
    """How a swept value, or its explicit label, appears in tables."""
    return value if isinstance(value, str | int | float) else json.dumps(value, default=str, skipkeys=True)


def label_values(axis: Axis) -> dict[Any, Any]:
    """The values of `axis` by their labels."""
    if isinstance(axis, list):
        return {get_label(value): value for value in axis}
    return {label if isinstance(label, str | int | float) else str(label): value for label, value in axis.items()}


def check_axis(key: str, axis: Any, has_lesion: bool = False) -> None:
    """Refuse a `key` that cannot be swept, or a malformed `axis`. None, which removes an axis, is accepted."""
    if not (key in SWEEPABLE_KEYS or key.startswith("model.") or (has_lesion and key.partition(".")[0] == "lesion")):
        raise RecipeError(f"sweep: {key} cannot be swept. Choose from: model.*, {', '.join(SWEEPABLE_KEYS)}.")
    if axis is None:
        return
    if not isinstance(axis, list | dict) or not axis:
        raise RecipeError(f"sweep: {key} needs a list of values, such as [1, 6].")
    if len(label_values(axis)) < len(axis):
        raise RecipeError(f"sweep: {key} lists a value twice.")


def expand_sweep(settings: Tree, sweep: Sweep) -> list[tuple[dict[str, Any], Tree]]:
    """The labels and the settings of every combination of swept values.

    Example:
        >>> expand_sweep({"model": {"n": 2, "length": 10}}, {"model.n": [1, 3]})[1]
        ({'model.n': 3}, {'model': {'n': 3, 'length': 10}})
    """
    if (cell_count := math.prod(map(len, sweep.values()))) > MAX_CELL_COUNT:
        raise RecipeError(f"sweep: {cell_count:,} cells are too many. A run may hold {MAX_CELL_COUNT:,}.")
    axes = {key: label_values(axis) for key, axis in sweep.items()}
    cells = []
    for combination in itertools.product(*axes.values()):
        labels = dict(zip(axes, combination, strict=True))
        changes: Tree = {}
        for key in sorted(axes, key=lambda key: key.count(".")):  # a slot before its arguments
            changes = merge_trees(changes, nest_value(key, axes[key][labels[key]]), keeps_null=True)
        cells.append((labels, merge_trees(settings, changes)))
    return cells
