"""Rendering tables for the terminal, spreadsheets, Markdown and LaTeX. Each format escapes a recipe's text."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich import box
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from .tables import Table

LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


def replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", replace_control_characters(text))


def escape_latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", replace_control_characters(text).translate(LATEX_ESCAPES))


def render_csv(frame: pd.DataFrame) -> str:
    escaped = frame.reset_index(drop=True)
    for name, column in escaped.select_dtypes(exclude="number").items():
        if changes := {value: text for value in column.unique() if (text := escape_formula(value)) is not value}:
            escaped[name] = column.mask(column.isin(changes), column.map(changes))
    return escaped.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")


def render_markdown(table: Table) -> str:
    alignment = ["---" if index < table.key_count else "---:" for index in range(len(table.header))]
    rows = [map(escape_markdown, table.header), alignment, *(map(escape_markdown, row) for row in table.body)]
    return "\n".join([escape_markdown(table.full_caption), "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def render_latex(table: Table) -> str:
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in [table.header, *table.body])
    alignment = "l" * table.key_count + "r" * (len(table.header) - table.key_count)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}\centering",
        rf"\caption{{{escape_latex(table.full_caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def measure_width(columns: list[list[str]]) -> int:
    """The terminal width of `columns` side by side, with two spaces between them."""
    return sum(max(map(len, "\n".join(texts).split("\n"))) + 2 for texts in columns) - 2


def render_terminal(table: Table, width: int) -> Iterator[RichTable]:
    """Split a table that is wider than `width` into several, each with the key columns.

    Key columns that would take over two thirds of `width` become lines of one column, to leave room for the values.
    """
    columns = [list(map(replace_control_characters, column)) for column in zip(table.header, *table.body, strict=True)]
    keys = columns[: table.key_count]
    if is_stacked := measure_width(columns) > width and measure_width(keys) > width * 2 / 3:
        keys = [["\n".join(textwrap.fill(text, max(width // 2, 1)) for text in row) for row in zip(*keys, strict=True)]]
    parts: list[list[Any]] = []
    for column in columns[table.key_count :]:
        if not parts or measure_width([*keys, *parts[-1], column]) > width:
            parts.append([])
        parts[-1].append(column)
    for part in parts:
        header = [Column(Text(column[0]), overflow="fold") for column in keys + part]
        rendered = RichTable(*header, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
        for row in list(zip(*keys, *part, strict=True))[1:]:
            if any(row[len(keys) :]):
                rendered.add_row(*map(Text, row), end_section=is_stacked)
        yield rendered
