"""The files of `lightning import` and `lightning fit`: run.json, and the trials and scores in subjects.pt."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd
import torch

from metacog.errors import RecipeError

from .files import CorruptFileError, load_tensors, save_tensors
from .run_directory import FORMAT, RunDirectory

SUBJECTS_FILE = "subjects.pt"
TRIAL_COLUMNS = ["subject", "stimulus", "response", "correct", "confidence", "rating"]
TRIAL_COLUMNS += ["reaction_time", "strength", "emphasis", "positive_evidence"]


@dataclass
class ScoredCell:
    """One condition's scores, in plain data. `undefined` and `notes` list indices into `subjects`."""

    labels: dict[str, str]
    headline: list[str] = field(default_factory=lambda: ["accuracy", "d_prime", "type2_auroc", "meta_d", "m_ratio"])
    subjects: list[str] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    undefined: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    notes: dict[str, list[int]] = field(default_factory=dict)

    def add_subject(self, subject: str, scores: Mapping[str, float], notes: Iterable[str]) -> None:
        for name, value in scores.items():
            self.metrics.setdefault(name, []).append(float(value))
            if reason := getattr(value, "reason", None):
                self.undefined.setdefault((name, reason), []).append(len(self.subjects))
        for note in notes:
            self.notes.setdefault(note, []).append(len(self.subjects))
        self.subjects.append(subject)


def save_import(
    directory: RunDirectory, name: str, description: str, trials: pd.DataFrame, cells: list[ScoredCell]
) -> None:
    """Store the table of `read_trials` and its scores. The manifest is last, so that it marks a complete import."""
    columns = {key: encode_column(column) for key, column in trials.items()}
    save_tensors(directory.path / SUBJECTS_FILE, {"columns": columns, "cells": list(map(asdict, cells))}, plain=True)
    header = {"format": FORMAT, "name": name, "description": description, "source": None, "invocations": []}
    directory.write_manifest(header | {"imported": trials.attrs})


def load_import(directory: RunDirectory, manifest: Mapping[str, Any]) -> tuple[pd.DataFrame, list[ScoredCell]]:
    """What `save_import` stored."""
    path = directory.path / SUBJECTS_FILE
    try:
        record = load_tensors(path)
        trials = pd.DataFrame({name: decode_column(*column) for name, column in record["columns"].items()})
        cells = [ScoredCell(**cell) for cell in record["cells"]]
    except (CorruptFileError, LookupError, TypeError, AttributeError, ValueError):
        raise RecipeError(f"{path} is missing or damaged. Import the file again, to a new directory.") from None
    trials.attrs = dict(manifest["imported"])
    return trials, cells


def encode_column(column: pd.Series) -> tuple[torch.Tensor, list[str] | None]:
    """Numbers as a tensor, and text as indices into its distinct values, with −1 for a missing one."""
    if pd.api.types.is_numeric_dtype(column):
        return torch.tensor(column.to_numpy()), None
    indices, distinct = column.astype(str).factorize()
    return torch.tensor(indices, dtype=torch.int32), distinct.tolist()


def decode_column(values: torch.Tensor, distinct: list[str] | None) -> Any:
    return values.numpy() if distinct is None else pd.array(distinct, str).take(values.numpy(), allow_fill=True)
