"""Subjects' names and conditions' labels, which a file may spell in several ways."""

import re
import unicodedata
from collections.abc import Callable

import pandas as pd

from .parsing import map_distinct, normalize_code, normalize_name, reject_rows, sort_naturally

MISSING_SUBJECTS = ("", "NaN", "nan", "#N/A")


def normalize_subject(name: str) -> str:
    """One spelling for names that differ in letter case, spacing, invisible characters or a zero fraction.

    Example:
        >>> [normalize_subject(name) for name in ("Ann  LEE", "7.0", "007", "1.10")]
        ['ann lee', '7', '007', '1.10']
    """
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(visible.split()).casefold())


def merge_spellings(texts: pd.Series, get_key: Callable[[str], str], notes: list[str]) -> pd.Series:
    """Give the `texts` that have equal keys their most frequent spelling, and add a note if any changes."""
    spellings: dict[str, str] = {}
    for text in texts.value_counts().index:
        spellings.setdefault(get_key(text), text)
    merged = map_distinct(texts, lambda text: spellings[get_key(text)], object)
    if (is_changed := merged != texts).any():
        row = is_changed.idxmax()
        notes.append(
            f"Column {texts.name!r}, row {row}: {texts[row]!r} is read as {merged[row]!r}, and {is_changed.sum():,} "
            "row(s) are respelt in all. If they differ, rename either."
        )
    return merged


def read_subjects(names: pd.Series, is_export: bool, notes: list[str]) -> pd.Series:
    """The column `names` with one spelling for each subject. `is_export` is whether a report wrote the file."""
    is_float = all(re.fullmatch(r"(\d+[.,]0+)?", name) for name in names.unique())  # as pandas saves integers

    def clean_name(name: str) -> str:
        name = re.sub(r"^'(?=\s*[=+\-@])", "", name) if is_export else name  # see `escape_formula`
        name = "" if name in MISSING_SUBJECTS else name
        return unicodedata.normalize("NFC", normalize_subject(name) if is_float else name)

    return merge_spellings(map_distinct(names, clean_name, object), normalize_subject, notes)


def check_subjects(subjects: pd.Series, all_subjects: pd.Series, notes: list[str]) -> None:
    """Check the `subjects` of the complete trials. `all_subjects` includes those of the missed ones."""
    reject_rows(subjects, subjects == "", "is no subject's name. Fill in every row.")
    names = pd.Series(subjects.unique())
    if absent := sort_naturally(set(all_subjects.unique()) - {"", *names}):
        notes.append(f"{len(absent):,} subject(s) have no complete trial, first {absent[0]!r}.")
    keys = names.map(normalize_code).map(normalize_name)
    if (is_repeated := keys.duplicated()).any():
        first, second, *_ = names[keys == keys[is_repeated].iloc[0]]
        notes.append(f"{first!r} and {second!r} are read as two subjects. If they are one, respell either.")
