"""Which subjects of several imports are the same people, so that contrasts pair them, and never with a seed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from metacog.storage.results import CellResults, Results

from .grouping import RUN_KEY

MIN_SHARED_FRACTION = 0.75


def is_same_population(run: Results, other: Results) -> bool:
    """Two studies may both number their subjects from 1, so sharing a few names does not suffice."""
    sources, names = [each.manifest["imported"] for each in (run, other)], [set(each.subjects) for each in (run, other)]
    if sources[0]["population"] or sources[1]["population"]:
        return sources[0]["population"] == sources[1]["population"]
    shared_fraction = len(names[0] & names[1]) / len(names[0] | names[1])
    return sources[0]["sha256"] == sources[1]["sha256"] or shared_fraction >= MIN_SHARED_FRACTION


def combine_cells(runs: Mapping[str, Results]) -> tuple[list[CellResults], list[str]]:
    """The cells of several runs, labelled by run, and notes on the pairing. Each person gets one negative seed."""
    cells, notes = [], []
    populations: dict[str, Results] = {}
    seeds: dict[tuple[str, str], int] = {}
    for name, run in runs.items():
        population = name
        if run.subjects:
            population = next((key for key, first in populations.items() if is_same_population(run, first)), name)
            if population != name:
                notes.append(
                    f"Subjects of {name} and {population} with equal names are paired. If they are different people, "
                    "import the files with different --population names."
                )
            elif any(not set(run.subjects).isdisjoint(first.subjects) for first in populations.values()):
                notes.append(
                    f"Subjects of {name} are not paired with an earlier run's, although some have equal names. If they "
                    "are the same people, import the files with one --population name."
                )
            populations.setdefault(population, run)
        for cell in run.cells:
            numbers = [seeds.setdefault((population, subject), -1 - len(seeds)) for subject in cell.subjects]
            labels = {RUN_KEY: name} | cell.labels
            cells.append(replace(cell, labels=labels, seeds=np.array(numbers) if numbers else cell.seeds))
    return cells, notes
