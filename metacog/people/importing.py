"""`lightning import`: score each subject of a file, and write a run directory with its report."""

import hashlib
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from metacog import metrics
from metacog.errors import RecipeError
from metacog.report.publish import write_report
from metacog.storage.imported import ScoredCell, load_import, save_import
from metacog.storage.results import Results
from metacog.storage.run_directory import RunDirectory, create_run_directory

from .options import ImportOptions
from .parsing import sort_naturally
from .reading import parse_trials


def import_trials(
    path: str | Path,
    output: str | Path | None = None,
    quiet: bool = False,
    population: str | None = None,
    **options: Any,
) -> Results:
    """Make a run directory from a file of trials. A subject stands where a seed does, and a condition is a cell.

    Args:
        path: A CSV file.
        output: A new or empty directory; by default a new one under `runs/`.
        quiet: Print no tables and no notes.
        population: A name for the subjects. Imports with equal names are paired by subject, and others are not.
        options: The fields of `ImportOptions`.

    Raises:
        RecipeError: If the file is ambiguous or `output` has files, before anything is written.

    Example:
        >>> _ = Path("lab.csv").write_text("Subject,Stimulus,Response,Confidence\\nann,1,2,1\\nann,2,2,4\\n")
        >>> import_trials("lab.csv", "people", quiet=True).table.head(1)
          subject    metric  value
        0     ann  accuracy    0.5
    """
    path = Path(path).expanduser()
    if output is not None:
        RunDirectory(output).check_empty()
    trials = parse_trials(path, ImportOptions(**options))
    columns = ", ".join(f"{role} is {name!r}" for role, name in trials.attrs["columns"].items())
    summary = f"Read {len(trials):,} trials and excluded {trials.attrs['excluded_count']:,}: {columns}."
    Console(quiet=quiet).print(Text(summary))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    option_text = ", ".join(f"{key}={value!r}" for key, value in options.items())
    trials.attrs |= {"file": path.name, "sha256": digest, "options": option_text, "population": population}
    description = f"{len(trials):,} trials of {trials['subject'].nunique():,} subject(s), from {path.name}."
    return write_subject_run(trials, score_cells(trials), output, path.stem, description, quiet)


def write_subject_run(
    trials: pd.DataFrame, cells: list[ScoredCell], output: str | Path | None, name: str, description: str, quiet: bool
) -> Results:
    """Store `trials` and their `cells` in the new directory `output`, and write its report.

    `trials.attrs` must be those of `read_imported_trials`. The report shows its `notes`.
    """
    directory = RunDirectory(create_run_directory(name) if output is None else output)
    directory.check_empty()
    with directory.acquire_lock():
        directory.check_empty()  # another process may have held the lock
        save_import(directory, name, description, trials, cells)
        results = Results(directory.path)
        write_report({name: results}, directory.path, Console(quiet=quiet))
    return results


def read_imported_trials(run: str | Path) -> pd.DataFrame:
    """The table of `read_trials` that `lightning import` or `lightning fit` stored in the directory `run`."""
    directory = RunDirectory(run)
    manifest = directory.read_manifest(allow_import=True)
    if "imported" not in manifest:
        raise RecipeError(f"{directory.path} holds trained networks, not subjects' trials from `lightning import`.")
    return load_import(directory, manifest)[0]


def score_cells(trials: pd.DataFrame) -> list[ScoredCell]:
    """A cell for each combination of the conditions, with the scores of the subjects that have trials in it."""
    conditions, levels = trials.attrs["conditions"], trials.attrs["levels"]
    columns = [trials[name].to_numpy() for name in ("stimulus", "response", "correct", "confidence", "rating")]
    keys = [pd.Categorical(trials[name], sort_naturally(trials[name].unique())) for name in (*conditions, "subject")]
    groups = pd.RangeIndex(len(trials)).to_series().groupby([key.codes for key in keys])
    cells: dict[tuple[str, ...], ScoredCell] = {}
    for _, group in groups:
        rows = group.to_numpy()
        *labels, subject = (key[rows[0]] for key in keys)
        stimulus, response, correct, confidence, rating = (column[rows] for column in columns)
        fit = metrics.meta_d(*metrics.rating_counts(stimulus, response, rating, levels))
        scores = {
            "accuracy": correct.mean(),
            "d_prime": metrics.d_prime(stimulus, response),
            "criterion": metrics.criterion(stimulus, response),
            "type2_auroc": metrics.type2_auroc(confidence, correct),
            "meta_d": fit.meta_d,
            "m_ratio": fit.m_ratio,
        }
        cell = cells.setdefault(tuple(labels), ScoredCell(labels=dict(zip(conditions, labels, strict=True))))
        cell.add_subject(subject, scores, [f"meta-d′ may be unreliable ({caution})." for caution in fit.cautions])
    return list(cells.values())
