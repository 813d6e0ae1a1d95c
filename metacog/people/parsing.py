"""From a file to its columns: the encoding, the delimiter, the header row, and numbers and codes in text."""

import csv
import io
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import pandas as pd

from metacog.errors import RecipeError

MAX_FILE_BYTES, MAX_ROW_COUNT, MAX_FIELD_COUNT = 400_000_000, 5_000_000, 60_000_000
MAX_TITLE_ROWS, SAMPLE_LENGTH = 100, 100_000  # below the csv module's limit for a field
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of precedence, since most UTF-8 is valid Windows-1252 too
DELIMITERS = ",;\t| "
MISSING_LABELS = ("", "nan", "#n/a", "<na>", "#null!")
MISSING_CODES = (*MISSING_LABELS, "na", "n/a", "null", ".", "-", "–", "—")  # the others may be a condition's name
BOOLEAN_NUMBERS = {"true": "1", "false": "0"}


class Layout(NamedTuple):
    """How a file is written. Its header is row `header_index`, counting from 0, and `line_count` lines follow."""

    encoding: str
    delimiter: str
    decimal: str
    header_index: int
    header: list[str]
    line_count: int


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def detect_layout(path: Path, expected_names: Iterable[str]) -> Layout:
    """The layout of `path`, whose size is checked against the limits."""
    if not path.is_file():
        raise RecipeError("There is no such file.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise RecipeError(f"The file has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Split it by subject.")
    matches = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise RecipeError("The file is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    if not (sample := text[:SAMPLE_LENGTH]).strip():
        raise RecipeError("The file is empty.")
    delimiter, header_index, header = find_header(sample, set(map(normalize_name, expected_names)))
    row_count = max(text.count("\n"), text.count("\r")) - text.endswith(("\n", "\r")) - header_index
    if row_count > MAX_ROW_COUNT or row_count * len(header) > MAX_FIELD_COUNT:
        raise RecipeError(
            f"The file has {row_count:,} rows of {len(header):,} columns, and the limits are {MAX_ROW_COUNT:,} rows "
            f"and {MAX_FIELD_COUNT:,} fields. Split it by subject, or remove columns."
        )
    decimal = "," if delimiter != "," and re.search(r"\d,\d", sample) else "."
    return Layout(match.encoding, delimiter, decimal, header_index, [name.strip() for name in header], row_count)


def read_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")


def find_header(sample: str, expected_names: set[str]) -> tuple[str, int, list[str]]:
    """The delimiter, and the index and fields of the first row, that give most `expected_names`."""

    def score_header(candidate: tuple[str, int, list[str]]) -> tuple[int, ...]:
        """A title may have the columns' names as words, so a space is the last choice of delimiter."""
        delimiter, index, row = candidate
        match_count = len(expected_names & set(map(normalize_name, row)))
        return match_count >= 3, delimiter != " ", match_count, len(row) > 1, -index

    readers = {delimiter: read_rows(io.StringIO(sample, newline=None), delimiter) for delimiter in DELIMITERS}
    rows = ((key, *item) for key, reader in readers.items() for item in enumerate(islice(reader, MAX_TITLE_ROWS + 1)))
    return max(rows, key=score_header)


def parse_table(path: Path, layout: Layout, text_columns: Iterable[int]) -> pd.DataFrame:
    """The rows below the header, indexed by their row number from 1, with columns labelled by position.

    `text_columns` are stripped text, and are empty where a field is. pandas infers the other columns' types.
    """
    width, text_columns = len(layout.header), set(text_columns)
    try:
        with (
            path.open(encoding=layout.encoding) as file,  # pandas miscounts `skiprows` where lines end in CR alone
            warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning),
        ):
            warnings.simplefilter("error", pd.errors.ParserWarning)  # a first row with too many fields
            table = pd.read_csv(
                file,
                sep=layout.delimiter,
                skipinitialspace=layout.delimiter != " ",
                decimal=layout.decimal,
                skiprows=layout.header_index + 1,
                names=range(width),
                index_col=False,
                skip_blank_lines=False,
                dtype=dict.fromkeys(text_columns, object),
                keep_default_na=False,
                na_values={index: ["", "NaN", "nan", "NA"] for index in range(width) if index not in text_columns},
            )
    except pd.errors.ParserWarning:
        raise RecipeError(f"Row {layout.header_index + 2} has more fields than the header's {width}.") from None
    except pd.errors.ParserError as error:
        raise RecipeError(f"The file is not a table: {str(error).rpartition('error: ')[2].strip()}.") from None
    table.index += layout.header_index + 2
    for index in text_columns:
        table[index] = map_distinct(table[index].fillna(""), str.strip, object)
    if len(table) < layout.line_count:
        reject_quoted_rows(table, layout)
    reject_short_rows(path, table, layout)
    return table


def reject_short_rows(path: Path, table: pd.DataFrame, layout: Layout) -> None:
    """Refuse a row that lacks a field, since pandas pads it at the end and its later values may be in wrong columns."""
    last_index = max((index for index, name in enumerate(layout.header) if name), default=0)
    if not (may_be_short := table[last_index].isna() | (table[last_index] == "")).any():
        return
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        with path.open(encoding=layout.encoding) as file:
            rows = islice(read_rows(file, layout.delimiter), layout.header_index + 1, None)
            counts = pd.Series([len(row) if any(map(str.strip, row)) else math.nan for row in rows], dtype=float)
    finally:
        csv.field_size_limit(previous_limit)
    counts.index += layout.header_index + 2
    expected_count = max([last_index + 1, *counts.mode()[:1]])  # every row may end in a delimiter
    if (is_short := may_be_short & (counts < expected_count)).any():
        raise RecipeError(
            f"Row {is_short.idxmax()} has {counts[is_short.idxmax()]:.0f} field(s) instead of {expected_count:.0f}. "
            "Add an empty field for each missing value, or remove the row."
        )


def reject_quoted_rows(table: pd.DataFrame, layout: Layout) -> None:
    """Refuse a field that contains whole rows, as it does between two stray quotation marks in one column."""

    def has_rows(value: Any) -> bool:
        line_count = value.count("\n") if isinstance(value, str) else 0
        return line_count > 0 and value.count(layout.delimiter) == line_count * (len(layout.header) - 1)

    for index, name in enumerate(layout.header):
        if not pd.api.types.is_numeric_dtype(column := table[index].rename(name)):
            problem = "continues over the next rows. Remove the quotation mark at its start."
            reject_rows(column, map_distinct(column, has_rows, bool), problem)


def map_distinct(values: pd.Series, convert: Callable[[Any], Any], dtype: type) -> pd.Series:
    """`values.map(convert)`, with one call for each distinct value."""
    indices, distinct = pd.factorize(values.to_numpy(), use_na_sentinel=False)
    converted = pd.Series(list(map(convert, distinct)), dtype=dtype).to_numpy()
    return pd.Series(converted[indices], values.index, dtype, values.name)


def parse_number(text: str) -> float:
    """The finite number in `text`, or NaN.

    Example:
        >>> parse_number("−0,5"), parse_number("80 %"), parse_number("high")
        (-0.5, 80.0, nan)
    """
    try:
        number = float(text.replace(",", ".").replace("−", "-").removesuffix("%")) if "_" not in text else math.nan
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def normalize_code(text: str, missing: tuple[str, ...] = MISSING_CODES) -> str:
    """One spelling for each code, which is empty for any of `missing`.

    Example:
        >>> [normalize_code(text) for text in ("Left", "1,0", "TRUE", "NaN")]
        ['left', '1', '1', '']
    """
    if not math.isnan(number := parse_number(text)):
        code = repr(number + 0.0).removesuffix(".0")
        return text if code == text else code  # one object, since a slider has a distinct value in each row
    code = unicodedata.normalize("NFKC", text).strip().casefold()
    return "" if code in missing else BOOLEAN_NUMBERS.get(code, code)


def normalize_label(text: str) -> str:
    """`normalize_code` for a column in which `NA` or a dash may be a value."""
    return normalize_code(text, MISSING_LABELS)


def sort_naturally(texts: Iterable[str]) -> list[str]:
    """Sort numbers by value, and then other text by its words and integers.

    Example:
        >>> sort_naturally(["s10", "s9", "10", "-1", "9"])
        ['-1', '9', '10', 's9', 's10']
    """

    def get_key(text: str) -> tuple[float, str, str]:
        number, padded = parse_number(text), re.sub(r"\d+", lambda digits: digits[0].zfill(20), text.casefold())
        return math.inf if math.isnan(number) else number, padded, text

    return sorted(texts, key=get_key)


def reject_rows(values: pd.Series, is_invalid: pd.Series, problem: str) -> None:
    """Raise RecipeError for the first row of the column `values` that `is_invalid`, if there is one."""
    if is_invalid.any():
        row = is_invalid.idxmax()
        raise RecipeError(f"Column {values.name!r}, row {row}: {str(values[row])[:40]!r} {problem}")


def parse_numbers(codes: pd.Series, advice: str) -> pd.Series:
    """The column `codes` as floats, with NaN where it is empty."""
    numbers = map_distinct(codes, parse_number, float)
    reject_rows(codes, numbers.isna() & (codes != ""), f"is not a number. {advice}")
    return numbers


def reject_digit_grouping(texts: pd.Series) -> None:
    """Refuse a column such as 876 and 1,234, in which the separator may mark thousands or decimals."""
    distinct = texts.unique()
    separated = (text for text in distinct if re.search(r"\d[.,]\d", text))
    is_grouped = (re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) for text in separated)
    if next(is_grouped, False) and all(is_grouped) and any(re.fullmatch(r"\d{3}", text) for text in distinct):
        problem = "may have a thousands separator or a decimal one. Save the file without thousands separators."
        reject_rows(texts, texts.str.contains(r"\d[.,]\d"), problem)
