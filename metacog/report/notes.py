"""Sentences about what a reader of the tables could miss."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from metacog.storage.results import CellResults, group_by_condition
from metacog.task import DIVERGED

from .comparisons import BETTER, UNCLEAR, compare_with_constant_bet
from .grouping import RUN_KEY, group_items

MAX_LISTED_ITEMS = 20


def describe_environment_changes(invocations: Sequence[Mapping[str, Any]]) -> list[str]:
    """A note if a manifest's `invocations` differ in their device or in a library's version."""
    values = defaultdict(list)
    for invocation in invocations:
        for name, value in ({"device": invocation["device"]} | invocation["versions"]).items():
            values[name].append(str(value))
    changes = [f"{name} {', then '.join(dict.fromkeys(seen))}" for name, seen in values.items() if len(set(seen)) > 1]
    note = f"The run was continued in a different environment ({'; '.join(changes)}), and its seeds are pooled."
    return [note] if changes else []


def describe_cells(cells: Sequence[CellResults]) -> Iterator[str]:
    """Every note about `cells`."""
    network_cells = [cell for cell in cells if not cell.subjects]
    yield from describe_seed_notes(network_cells)
    yield from describe_equivalent_cells(network_cells)
    yield from describe_constant_wagers(network_cells)
    yield from describe_undefined_metrics(network_cells)
    yield from describe_subject_notes([cell for cell in cells if cell.subjects])


def describe_subject_notes(cells: Sequence[CellResults]) -> Iterator[str]:
    """The subjects for whom a metric is undefined or may be unreliable, by name."""
    noted = defaultdict(list)
    for cell in cells:
        metrics = defaultdict(list)
        for (metric, reason), rows in cell.undefined.items():
            metrics[reason, tuple(rows)].append(metric)
        undefined = {f"there is no {' or '.join(names)}: {key[0]}.": list(key[1]) for key, names in metrics.items()}
        for note, rows in (undefined | cell.notes).items():
            listed = join_items([cell.subjects[row] for row in rows], ", ")
            noted[note].append(listed + format_cell_names([cell.name]))
    for note, subjects in noted.items():
        yield f"For subject(s) {join_items(subjects, '; ')}, {note}"


def describe_seed_notes(cells: Sequence[CellResults]) -> Iterator[str]:
    """The seeds that diverged, and each of the tasks' own `notes` with its seeds."""
    diverged, noted = defaultdict(list), defaultdict(list)
    for cell in cells:
        seeds = [seed for (_, reason), seeds in cell.undefined.items() if reason == DIVERGED.reason for seed in seeds]
        if seeds:
            diverged[format_seeds(seeds)].append(cell.name)
        for note, seeds in cell.notes.items():
            noted[note, format_seeds(seeds)].append(cell.name)
    for seed_list, names in diverged.items():
        yield f"Training diverged{format_cell_names(names)} for seed(s) {seed_list}, which the means leave out."
    for (note, seed_list), names in noted.items():
        yield f"Seed(s) {seed_list}{format_cell_names(names)}: {note}"


def describe_equivalent_cells(cells: Sequence[CellResults]) -> Iterator[str]:
    """Cells whose results are identical, as when a swept key is inactive, or that their task declares equivalent."""
    identical = [
        [cell.name for cell in group]
        for candidates in group_items(cells, lambda cell: hash_arrays(cell.metrics | {"": cell.seeds})).values()
        if len(candidates) > 1
        for group in group_items(candidates, lambda cell: (hash_arrays(cell.curves), hash_arrays(cell.trials))).values()
        if len(group) > 1
    ]
    for names in identical:
        yield f"These are one algorithm, with identical results for every seed: {join_items(names, '; ')}."
    for group in group_items(cells, lambda cell: (cell.labels.get(RUN_KEY), cell.algorithm)).values():
        if len(group) > 1 and (names := [cell.name for cell in group]) not in identical:
            yield f"These are one algorithm, so any difference between them is chance: {join_items(names, '; ')}."


def hash_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.digest()


def describe_constant_wagers(cells: Sequence[CellResults]) -> Iterator[str]:
    cell_names = defaultdict(list)
    for cell in cells:
        for condition, metrics in group_by_condition(cell.metrics).items():
            if (verdict := compare_with_constant_bet(metrics)) not in (None, BETTER):
                cell_names[condition, verdict == UNCLEAR].append(cell.name)
    for (condition, is_unclear), names in cell_names.items():
        test = f" in the {condition} test" if condition else ""
        finding = "is not shown to do better than" if is_unclear else "does no better than"
        yield f"The wager{test} {finding} a constant bet{format_cell_names(names)}."


def describe_undefined_metrics(cells: Sequence[CellResults]) -> Iterator[str]:
    counts: dict[tuple[str, str], int] = defaultdict(int)
    for cell in cells:
        for (metric, reason), seeds in cell.undefined.items():
            counts[metric, reason] += len(seeds)
    for (metric, reason), count in counts.items():
        if reason != DIVERGED.reason:
            yield f"{metric} is undefined for {count} network(s): {reason}."


def format_seeds(seeds: Sequence[int]) -> str:
    """List seeds, with a range for three or more consecutive ones.

    Example:
        >>> format_seeds([0, 1, 2, 3, 7, 8])
        '0 to 3, 7, 8'
    """
    items = []
    for _, pairs in groupby(enumerate(sorted(set(seeds))), lambda pair: pair[1] - pair[0]):
        consecutive = [str(seed) for _, seed in pairs]
        items += consecutive if len(consecutive) < 3 else [f"{consecutive[0]} to {consecutive[-1]}"]
    return join_items(items, ", ")


def format_cell_names(names: list[str]) -> str:
    return f" ({join_items(names, '; ')})" if any(names) else ""


def join_items(items: list[str], separator: str) -> str:
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return separator.join(items[:MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
