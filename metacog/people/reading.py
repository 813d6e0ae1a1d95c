"""`read_trials`: a file of two-choice trials with confidence, as one table."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from metacog.errors import RecipeError, suggest_choice
from metacog.metrics.signatures import DESIGN_SIGNATURES, MAX_LEVEL_COUNT
from metacog.storage.trial_table import CSV_NAMES

from . import coding
from .columns import assign_roles, find_column
from .names import check_subjects, merge_spellings, normalize_subject, read_subjects
from .options import KNOWN_NAMES, NO_COLUMN, ImportOptions, list_values
from .parsing import (
    detect_layout,
    map_distinct,
    normalize_code,
    normalize_label,
    parse_number,
    parse_numbers,
    parse_table,
    reject_digit_grouping,
)

MAX_CONDITION_COUNT, MAX_SCORE_COUNT, MAX_LEVELS = 200, 20_000, 50
EXPORT_COLUMNS = {role: CSV_NAMES[role] for role in ("subject", "stimulus", "response", "confidence")}
RESERVED_NAMES = {*KNOWN_NAMES, *CSV_NAMES.values()}
RESERVED_NAMES |= {"rating", "run", "seed", "step", "metric", "value", "subjects", "n"}
"""The columns of the table and of a report's CSV files. A file's column with such a name gains an underscore."""


def read_trials(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read trials in the layout of the Confidence Database, metadpy, statConfR or a report's trials.csv.

    Args:
        path: A CSV file.
        options: The fields of `ImportOptions`.

    Returns:
        A row for each trial that was not missed, with the columns `subject` (text), `stimulus`, `response` and
        `correct` (0 or 1), `confidence`, and `rating` (from 1 to `attrs["levels"]`). Then come, where the file has
        them, `reaction_time`, `strength`, `emphasis`, `positive_evidence`, the conditions (text; listed in
        `attrs["conditions"]`) and its other columns. `attrs["excluded_count"]` is the number of missed trials, which
        is also logged, and `attrs["notes"]` says how the file was read.

    Raises:
        RecipeError: If the file is ambiguous, with the column, the row and the option that settles it.

    Example:
        >>> _ = Path("lab.csv").write_text("Subj_idx;Stimulus;Response;Confidence\\n07;1;2;0,6\\n07;2;2;0,9\\n")
        >>> read_trials("lab.csv")
          subject  stimulus  response  correct  confidence  rating
        0      07         0         1        0         0.6       1
        1      07         1         1        1         0.9       2
    """
    trials = parse_trials(Path(path).expanduser(), ImportOptions(**options))
    if excluded_count := trials.attrs["excluded_count"]:
        logging.getLogger(__name__).warning("%s: %d missed trial(s) are excluded.", path, excluded_count)
    return trials


def parse_trials(path: Path, options: ImportOptions) -> pd.DataFrame:
    """`read_trials` without its log message."""
    if options.levels is not None and options.levels not in range(2, MAX_LEVELS + 1):
        raise RecipeError(f"--levels: {options.levels!r} is not an integer from 2 to {MAX_LEVELS}.")
    try:
        return TrialReader(path, options).read_table()
    except RecipeError as error:
        raise RecipeError(f"{path}: {error}") from None


class TrialReader:
    """Reads one file. `roles`, `conditions` and `filters` refer to its columns by position."""

    def __init__(self, path: Path, options: ImportOptions) -> None:
        named = [name for role in KNOWN_NAMES if (name := getattr(options, role)) not in (None, NO_COLUMN)]
        layout = detect_layout(path, [*named, *(name for names in KNOWN_NAMES.values() for name in names)])
        self.path, self.header = path, layout.header
        self.is_export = {"condition", *EXPORT_COLUMNS.values()} <= set(self.header)
        if self.is_export:
            defaults: dict[str, Any] = EXPORT_COLUMNS | {"scale": "ascending"}
            options = replace(options, **{key: getattr(options, key) or value for key, value in defaults.items()})
        self.options, self.notes = options, list[str]()
        self.roles = assign_roles(self.header, options)
        self.conditions = [find_column(self.header, name, "conditions") for name in list_values(options.conditions)]
        self.filters = {
            find_column(self.header, name, "where"): list_values(values) for name, values in options.where.items()
        }
        self.missing = [
            (find_column(self.header, name, "missing") if name else None, value)
            for name, _, value in (item.rpartition("=") for item in list_values(options.missing))
        ]
        flags = [index for index, _ in self.missing if index is not None]
        labels = [*range(self.header.index("Subject")), self.header.index("condition")] if self.is_export else []
        text_columns = [*self.roles.values(), *self.conditions, *self.filters, *flags, *labels]
        self.table = parse_table(path, layout, text_columns)
        self.labels = [index for index in labels if index not in self.conditions]

    def get_text(self, index: int) -> pd.Series:
        return self.table[index].rename(self.header[index])

    def get_keys(self, index: int, values: list[str]) -> tuple[pd.Series, list[str]]:
        """The column `index` and an option's `values` for it, in the spelling by which they are compared."""
        texts = self.get_text(index)
        normalize: Callable[[str], str] = normalize_code
        if index == self.roles.get("subject"):
            normalize = normalize_subject
        elif index not in self.roles.values() or (texts == "+").any():
            normalize = normalize_label
        return map_distinct(texts, normalize, object), list(map(normalize, values))

    def get_codes(self, role: str) -> pd.Series:
        """The column of `role` in one spelling, and empty where it is missing."""
        # A response or rating of 0 may be missed, but an accuracy or strength of 0 is a value.
        kept = () if role in ("stimulus", "response", "confidence") else ("0", "1")
        index = self.roles[role]
        values = [value for key, value in self.missing if key == index or (key is None and value not in kept)]
        codes, missing = self.get_keys(index, values)
        return codes.mask(codes.isin(missing), "")

    def select_rows(self) -> None:
        """Drop blank rows, repeated headers, and the rows that `where` leaves out."""
        texts = self.table[list(dict.fromkeys(self.roles.values()))]
        is_header = (texts == [self.header[index] for index in texts]).sum(axis=1) > 1  # one name may be a code
        self.table = self.table[~((texts == "").all(axis=1) | is_header)]
        for index, values in self.filters.items():
            codes, keys = self.get_keys(index, values)
            for value, key in zip(values, keys, strict=True):
                if not (codes == key).any():
                    choices = suggest_choice(value, self.table[index].unique()[:100])
                    raise RecipeError(f"--where: no selected row has {value!r} in {self.header[index]!r}. {choices}")
            self.table = self.table[codes.isin(keys)]

    def exclude_missed_trials(self) -> dict[str, pd.Series]:
        """Drop each trial that lacks a stimulus, response, confidence or condition. Returns the remaining codes."""
        roles = [role for role in ("stimulus", "response", "correct", "confidence") if role in self.roles]
        codes = {role: self.get_codes(role) for role in roles}
        is_kept = pd.Series(True, self.table.index)

        def exclude_codes(column: pd.Series, missed: list[str]) -> None:
            for code, count in column[is_kept & column.isin(missed)].value_counts().items():
                self.notes.append(f"{count:,} trial(s) are excluded, where {column.name!r} is {code or 'missing'}.")
            is_kept[column.isin(missed)] = False

        answer = codes["response" if "response" in codes else "correct"]
        for column in (codes["stimulus"], answer, codes["confidence"]):
            exclude_codes(column, [""])
        for index in self.conditions:
            exclude_codes(*self.get_keys(index, [""]))
        measures = [index for role, index in self.roles.items() if role not in ("subject", "correct")]
        for key, value in self.missing:
            if key is not None and key not in measures:
                exclude_codes(*self.get_keys(key, [value]))
        stimulus, confidence = codes["stimulus"][is_kept], codes["confidence"][is_kept]
        missed = coding.find_missed_responses(stimulus, answer[is_kept], confidence)
        exclude_codes(answer, [code for code in missed if code not in self.get_response_map()])
        if self.options.scale in (None, *coding.SCALES):
            exclude_codes(codes["confidence"], coding.find_missed_ratings(codes["confidence"][is_kept]))
        if not is_kept.any():
            raise RecipeError(" ".join(["There is no complete trial.", *self.notes]))
        self.table = self.table[is_kept]
        return {role: column[is_kept] for role, column in codes.items()}

    def get_response_map(self) -> dict[str, str]:
        return {normalize_label(str(key)): normalize_label(str(value)) for key, value in self.options.responses.items()}

    def read_numbers(self, role: str) -> pd.Series:
        reject_digit_grouping(self.get_text(self.roles[role]))
        codes = self.get_codes(role)
        if role in ("difficulty", "strength") and (is_missing := codes.isin(coding.find_missed_ratings(codes))).any():
            self.notes.append(f"Column {codes.name!r}: {codes[is_missing].iloc[0]} is read as an unknown strength.")
            codes = codes.mask(is_missing, "")
        return parse_numbers(codes, f"Use --missing, or --{role} with another column or with none.")

    def read_optional_columns(self, trials: pd.DataFrame) -> dict[str, pd.Series]:
        columns = {}
        if "reaction_time" in self.roles and ((times := self.read_numbers("reaction_time")) >= 0).any():
            columns["reaction_time"] = times.where(times >= 0)
        for role in ("difficulty", "strength"):
            if role in self.roles and "strength" not in columns:
                is_named = getattr(self.options, role) is not None
                try:
                    values = self.read_numbers(role)
                except RecipeError as error:
                    if is_named:
                        raise
                    self.notes.append(f"No figure shows this column as strength. {error}")
                    continue
                if values.nunique() > 1:
                    columns["strength"] = coding.code_strength(
                        values, role == "difficulty", is_named, trials, self.notes
                    )
        for role in DESIGN_SIGNATURES:
            if role in self.roles:
                codes = self.get_codes(role)
                has_labels = codes.nunique() <= MAX_LEVEL_COUNT and any(
                    code and math.isnan(parse_number(code)) for code in codes.unique()
                )
                columns[role] = codes.where(codes != "").astype(str) if has_labels else self.read_numbers(role)
        return columns

    def read_table(self) -> pd.DataFrame:
        self.select_rows()
        all_subjects = pd.Series(self.path.stem, self.table.index)
        if "subject" in self.roles:
            all_subjects = read_subjects(self.get_text(self.roles["subject"]), self.is_export, self.notes)
        codes = self.exclude_missed_trials()
        check_subjects(subjects := all_subjects.loc[self.table.index], all_subjects, self.notes)
        for index in self.conditions:
            self.table[index] = merge_spellings(self.get_text(index), normalize_label, self.notes)
        stimulus, correct = coding.code_judgements(
            codes["stimulus"], codes.get("response"), codes.get("correct"), self.get_response_map(), self.notes
        )
        judgements = {"stimulus": stimulus, "response": stimulus == correct, "correct": correct}
        trials = pd.DataFrame(judgements).astype(int)
        trials.insert(0, "subject", subjects.astype(str))
        self.notes += coding.describe_reversed_subjects(trials)
        trials["confidence"] = coding.code_confidence(codes["confidence"], self.options.scale, trials)

        self.conditions += [index for index in self.labels if self.table[index].nunique() > 1]
        used = {*self.roles.values(), *self.labels}
        others = [index for index, name in enumerate(self.header) if name and index not in used]
        names = {
            index: self.header[index] + "_" * (self.header[index] in RESERVED_NAMES)
            for index in self.conditions + others
        }
        conditions = {names[index]: self.table[index].astype(str) for index in self.conditions}
        groups = [trials["subject"], *conditions.values()]
        check_group_counts(groups)
        trials["rating"], levels = coding.rate_confidence(trials["confidence"], groups, self.options.levels)
        columns = self.read_optional_columns(trials) | conditions
        if not self.is_export:
            columns |= {names[index]: self.table[index] for index in others if names[index] not in columns}
        trials = pd.concat([trials, pd.DataFrame(columns, trials.index)], axis=1).reset_index(drop=True)
        trials.attrs = {
            "columns": {role: self.header[index] for role, index in self.roles.items()},
            "conditions": list(conditions),
            "levels": levels,
            "excluded_count": len(all_subjects) - len(trials),
            "notes": self.notes,
        }
        return trials


def check_group_counts(groups: list[pd.Series]) -> None:
    """Refuse more conditions, or pairs of a subject and a condition, than can be scored in a minute."""
    if (condition_count := math.prod(column.nunique() for column in groups[1:])) > MAX_CONDITION_COUNT:
        raise RecipeError(f"--conditions: {condition_count:,} combinations exceed the limit of {MAX_CONDITION_COUNT}.")
    if (score_count := groups[0].groupby(groups).ngroups) > MAX_SCORE_COUNT:
        raise RecipeError(
            f"There are {score_count:,} subjects × conditions, and the limit is {MAX_SCORE_COUNT:,}. "
            "Check --subject, or select trials with --where."
        )
