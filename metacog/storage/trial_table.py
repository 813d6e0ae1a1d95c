"""Trial columns as the rows of trials.csv."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from metacog.metrics import ratings
from metacog.metrics.trials import get_certainty

Columns = Mapping[str, np.ndarray]

CSV_NAMES = {
    "subject": "Subject",
    "stimulus": "Stimuli",
    "response": "Responses",
    "correct": "Accuracy",
    "rating": "Confidence",
    "confidence": "certainty",
}
"""The name in trials.csv of each column of `read_trials`."""
JUDGEMENT_COLUMNS = ("stimulus", "response"), ("label", "answer")


def tabulate_trials(
    condition: str, columns: Columns, seeds: np.ndarray, is_scored: np.ndarray, levels: int
) -> Iterator[pd.DataFrame]:
    """The rows of one condition: one table, or one for each length if the columns' lengths differ.

    Args:
        condition: The prefix of the columns, which is empty for the main condition.
        columns: Shape `(seed_count, trial_count)` each. A trial that is NaN in all of them is padding.
        seeds: Shape `(seed_count,)`.
        is_scored: Shape `(seed_count,)`. The other seeds' judgement columns are NaN, as their metrics are.
        levels: The number of ratings in `Confidence`.
    """
    by_length: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for name, values in columns.items():
        by_length[values[0].size][name] = values.reshape(len(seeds), values[0].size)
    for length, group in by_length.items():
        is_padding = np.all([np.isnan(values) for values in group.values()], axis=0)
        judgement = build_metadpy_columns(group, is_padding, levels)
        if not is_scored.all():
            judgement = {name: np.where(is_scored[:, None], values, np.nan) for name, values in judgement.items()}
        flat = {
            name: (values.astype(int) if values.dtype == bool else values).ravel()
            for name, values in (judgement | group).items()
        }
        frame = pd.DataFrame({"Subject": seeds.repeat(length), "condition": condition or "main"} | flat)
        yield frame[~is_padding.ravel()]


def tabulate_subject_trials(trials: pd.DataFrame) -> pd.DataFrame:
    """A table of `read_trials` with the column names of trials.csv."""
    table = trials.rename(columns=CSV_NAMES).assign(condition=trials.get("condition", "main"))
    labels = [name for name in trials.attrs["conditions"] if name != "condition"]
    return table[list(dict.fromkeys([*labels, "Subject", "condition", *CSV_NAMES.values(), *table]))]


def build_metadpy_columns(columns: Columns, is_padding: np.ndarray, levels: int) -> dict[str, np.ndarray]:
    """The columns that metadpy reads, as far as `columns` give them, for the judgement that `score_trials` scores."""
    judgement, certainty = {}, get_certainty(columns)
    if names := next((pair for pair in JUDGEMENT_COLUMNS if set(pair) <= columns.keys()), None):
        judgement = {"Stimuli": columns[names[0]], "Responses": columns[names[1]]}
    if "correct" in columns:
        judgement["Accuracy"] = columns["correct"]
    elif judgement and all(values.dtype.kind != "f" or "certainty" in columns for values in judgement.values()):
        judgement["Accuracy"] = judgement["Stimuli"] == judgement["Responses"]
    if "Accuracy" in judgement and certainty is not None:
        rated = [ratings(row, levels) for row in np.ma.array(certainty, mask=is_padding)]
        judgement |= {"Confidence": np.stack(list(map(np.ma.getdata, rated))), "certainty": certainty}
    return judgement
