"""Reading the results of a run directory. Nothing here runs or imports code from it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .files import CorruptFileError, load_tensors
from .imported import TRIAL_COLUMNS, load_import
from .run_directory import RunDirectory, get_seeds
from .trial_table import tabulate_subject_trials, tabulate_trials

NOT_COMPUTED = "it was not computed when these seeds were trained"


@dataclass
class CellResults:
    """One cell's finished seeds. Every array has a row for each of `seeds`."""

    labels: dict[str, Any]
    settings: dict[str, Any]
    algorithm: str
    """Equal for cells whose settings differ only in ways that change nothing."""
    step_unit: str
    headline: list[str]
    published: dict[str, float]
    seeds: np.ndarray
    metrics: dict[str, np.ndarray]
    trials: dict[str, np.ndarray]
    curves: dict[str, np.ndarray]
    curve_steps: dict[str, np.ndarray]
    undefined: dict[tuple[str, str], list[int]]
    """The seeds that lack a metric, by (metric, reason)."""
    notes: dict[str, list[int]] = field(default_factory=dict)
    """The seeds to which each of their task's `notes` applies."""
    subjects: list[str] = field(default_factory=list)
    """For imported trials, the name of each row. `undefined` and `notes` then list indices into it."""
    subject_trials: pd.DataFrame | None = None
    """For imported trials, their `TRIAL_COLUMNS` in this cell. `trials` is empty, since subjects differ in length."""

    @property
    def name(self) -> str:
        return describe_labels(self.labels)

    @property
    def task(self) -> str:
        return self.settings["model"]["class_path"]


class JobResults(NamedTuple):
    """The part of one job's record that a report uses. `reasons` has each undefined value's, by metric and seed."""

    seeds: range
    metrics: dict[str, np.ndarray]
    trials: dict[str, np.ndarray]
    curves: dict[str, np.ndarray]
    curve_steps: dict[str, np.ndarray]
    reasons: dict[str, dict[int, str]]
    notes: list[str]


def group_by_condition[Value](table: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """Metrics or trial columns, grouped by the test condition that prefixes them; the main one is "".

    Example:
        >>> group_by_condition({"accuracy": 0.9, "noisy/accuracy": 0.6})
        {'': {'accuracy': 0.9}, 'noisy': {'accuracy': 0.6}}
    """
    groups: dict[str, dict[str, Value]] = {}
    for key, value in table.items():
        condition, _, name = key.rpartition("/")
        groups.setdefault(condition, {})[name] = value
    return groups


def describe_labels(labels: Mapping[str, Any]) -> str:
    """A cell's name in tables and figures.

    Example:
        >>> describe_labels({"model": "blindsight", "model.setting": 6})
        'blindsight, setting 6'
        >>> describe_labels({"model.noise": 0, "lesion.noise": 1})
        'model.noise 0, lesion.noise 1'
    """
    names = [key.rpartition(".")[2] for key in labels]
    named = (
        str(value) if key in ("model", "run") else f"{name if names.count(name) == 1 else key} {value}"
        for name, (key, value) in zip(names, labels.items(), strict=True)
    )
    return ", ".join(named)


class Results:
    """The finished jobs of a run, whether or not the run is complete.

    Args:
        path: A run directory.

    Attributes:
        cells: Each cell of the sweep that has a finished seed.
        problems: A sentence for each damaged job file and each incomplete cell, or on how a file was imported.
        subjects: For a directory of `lightning import` or `lightning fit`, the subject that each seed stands for.
    """

    def __init__(self, path: str | Path) -> None:
        self.directory = RunDirectory(path)
        self.path, self.manifest = self.directory.path, self.directory.read_manifest(allow_import=True)
        self.problems: list[str] = []
        self.subjects: list[str] = []
        if "imported" in self.manifest:
            self.cells = list(self._iter_imported_cells())
            self.seeds = range(len(self.subjects))
        else:
            self.seeds = get_seeds(self.manifest)
            self.cells = [cell for stored in self.manifest["cells"] if (cell := self._read_cell(stored))]

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r})"

    def _iter_imported_cells(self) -> Iterator[CellResults]:
        self._subject_trials, cells = load_import(self.directory, self.manifest)
        self.subjects = list(dict.fromkeys(subject for cell in cells for subject in cell.subjects))
        self.problems += self._subject_trials.attrs["notes"]
        seeds, conditions = pd.Index(self.subjects), self._subject_trials.attrs["conditions"]
        trials = self._subject_trials.filter([*TRIAL_COLUMNS, *conditions])
        groups = dict(iter(trials.groupby(conditions))) if conditions else {(): trials}
        for cell in cells:
            yield CellResults(
                **{key: value for key, value in vars(cell).items() if key != "metrics"},
                metrics={name: np.array(values) for name, values in cell.metrics.items()},
                settings={},
                algorithm="",
                step_unit="",
                published={},
                seeds=seeds.get_indexer(cell.subjects),
                trials={},
                curves={},
                curve_steps={},
                subject_trials=groups[tuple(cell.labels.values())],
            )

    def _iter_jobs(self, stored: dict[str, Any]) -> Iterator[JobResults]:
        for cohort in self.directory.list_finished_cohorts(stored):
            if seeds := range(max(cohort.start, self.seeds.start), min(cohort.stop, self.seeds.stop)):
                try:
                    yield read_job(self.directory.get_job_path(stored, cohort), cohort, seeds)
                except CorruptFileError as error:
                    self.problems.append(f"{error}, and is left out.")

    def _read_cell(self, stored: dict[str, Any]) -> CellResults | None:
        jobs = list(self._iter_jobs(stored))
        seeds = [seed for job in jobs for seed in job.seeds]
        if len(seeds) < len(self.seeds):
            name = describe_labels(stored["labels"]) or "The run"
            self.problems.append(f"{name}: {len(seeds)} of {len(self.seeds)} seeds are finished.")
        if not jobs:
            return None
        sizes = [len(job.seeds) for job in jobs]
        metrics = concatenate_cohorts([job.metrics for job in jobs], sizes)
        steps = {
            name: np.unique(np.concatenate([job.curve_steps[name] for job in jobs if name in job.curves]))
            for name in dict.fromkeys(name for job in jobs for name in job.curves)
        }
        curves = [
            {name: align_curve(values, job.curve_steps[name], steps[name]) for name, values in job.curves.items()}
            for job in jobs
        ]
        undefined: dict[tuple[str, str], list[int]] = defaultdict(list)
        notes: dict[str, list[int]] = defaultdict(list)
        for job in jobs:
            for name in metrics:
                for seed, reason in job.reasons.get(name, dict.fromkeys(job.seeds, NOT_COMPUTED)).items():
                    undefined[name, reason].append(seed)
            for note in dict.fromkeys(job.notes):
                notes[note] += job.seeds
        return CellResults(
            **{key: stored[key] for key in ("labels", "settings", "algorithm", "step_unit", "published")},
            headline=[name for name in stored["headline"] if name in metrics] or list(metrics),
            seeds=np.array(seeds),
            metrics=metrics,
            trials=concatenate_cohorts([job.trials for job in jobs], sizes),
            curves=concatenate_cohorts(curves, sizes),
            curve_steps=steps,
            undefined=dict(undefined),
            notes=dict(notes),
        )

    @cached_property
    def table(self) -> pd.DataFrame:
        """results.csv: a column for each swept key, then seed or subject, metric and value."""
        frames = []
        for cell in self.cells:
            names, values = list(cell.metrics), np.array(list(cell.metrics.values())).T
            key, units = ("subject", np.array(cell.subjects, object)) if cell.subjects else ("seed", cell.seeds)
            columns = {key: units.repeat(len(names)), "metric": names * len(cell.seeds)}
            frames.append(pd.DataFrame(cell.labels | columns | {"value": values.ravel()}))
        return pd.concat(frames or [pd.DataFrame(columns=["seed", "metric", "value"])], ignore_index=True)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """curves.csv: a column for each swept key, then seed, step and a column for each curve."""
        frames = []
        for cell in self.cells:
            steps = np.unique(np.concatenate([np.empty(0, int), *cell.curve_steps.values()]))
            columns = {"seed": cell.seeds.repeat(len(steps)), "step": np.tile(steps, len(cell.seeds))}
            for name, values in cell.curves.items():
                columns[name] = align_curve(values, cell.curve_steps[name], steps).ravel()
            frames.append(pd.DataFrame(cell.labels | columns))
        return pd.concat(frames or [pd.DataFrame(columns=["seed", "step"])], ignore_index=True)

    def trials(self, levels: int = 4) -> pd.DataFrame:
        """trials.csv: a row for each test trial, with the columns that metadpy reads and then the task's own.

        Args:
            levels: `Confidence` is each seed's `ratings` of `certainty`, from 1 to `levels`. Subjects keep theirs.
        """
        if self.subjects:
            return tabulate_subject_trials(self._subject_trials)
        frames = []
        for cell in self.cells:
            is_scored = np.isfinite([*cell.metrics.values(), np.full(len(cell.seeds), np.nan)]).any(axis=0)
            for condition, columns in group_by_condition(cell.trials).items():
                for frame in tabulate_trials(condition, columns, cell.seeds, is_scored, levels):
                    frames.append(frame.assign(**cell.labels)[[*cell.labels, *frame]])
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["Subject", "condition"])


def read_job(path: Path, cohort: range, seeds: range) -> JobResults:
    """Copy the rows of `seeds` out of the job file of `cohort`."""
    record, rows = load_tensors(path), [seed - cohort.start for seed in seeds]
    try:
        metrics, trials, curves = (
            {name: values.numpy()[rows] for name, values in record[part].items()}
            for part in ("metrics", "trials", "curves")
        )
        reasons = {
            name: {
                cohort[row]: record["reasons"][name][row] or "it was NaN" for row in np.compress(np.isnan(values), rows)
            }
            for name, values in metrics.items()
        }
        steps = {name: record["curve_steps"][name].numpy().copy() for name in curves}
        return JobResults(seeds, metrics, trials, curves, steps, reasons, list(map(str, record["notes"])))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise CorruptFileError(f"{path} is damaged: it is not the record of a job") from error


def align_curve(values: np.ndarray, steps: np.ndarray, all_steps: np.ndarray) -> np.ndarray:
    """`values`, which has a column for each of `steps`, with one for each of the sorted `all_steps`; NaN if absent."""
    aligned = np.full((len(values), len(all_steps)), np.nan, np.promote_types(values.dtype, np.float32))
    aligned[:, all_steps.searchsorted(steps)] = values
    return aligned


def concatenate_cohorts(parts: list[dict[str, np.ndarray]], sizes: list[int]) -> dict[str, np.ndarray]:
    """Concatenate each array along its seeds. One that a cohort lacks, or has fewer columns of, is padded with NaN."""
    joined = {}
    for name, example in {name: block for part in parts for name, block in part.items()}.items():
        blocks = [
            part[name] if name in part else np.full((size, *example.shape[1:]), np.nan)
            for part, size in zip(parts, sizes, strict=True)
        ]
        if len({block.shape[1:] for block in blocks}) > 1:
            width = max(block.shape[1] for block in blocks)
            blocks = [
                np.pad(block.astype(float), ((0, 0), (0, width - block.shape[1])), constant_values=np.nan)
                for block in blocks
            ]
        joined[name] = np.concatenate(blocks)
    return joined
