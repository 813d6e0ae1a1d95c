"""A report's tables, as plain text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from metacog.metrics import Contrast, interval
from metacog.storage.results import CellResults, group_by_condition

from .comparisons import CellComparison, Effect, analyze_cells, compare_with_constant_bet
from .grouping import describe_units, list_keys
from .number_format import format_compact, format_estimate, format_p_value, format_published, format_statistic

VERDICT_COLUMN = "vs constant"
MAX_SUMMARY_ROWS, MAX_SUBJECT_ROWS = 24, 500
DETAIL_COLUMNS = ("test", "Hedges' g", "significant", "z")


@dataclass(frozen=True)
class Table:
    """Rows of text by column name. The first `key_count` columns identify a row, and `name` names the files."""

    name: str
    caption: str
    rows: list[dict[str, str]]
    key_count: int
    footnote: str = ""

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def body(self) -> list[list[str]]:
        header = self.header
        return [[row.get(column, "") for column in header] for row in self.rows]

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.footnote}".strip()


def prefix_condition(condition: str, name: str) -> str:
    return f"{condition}/{name}" if condition else name


def build_result_tables(cells: Sequence[CellResults]) -> list[Table]:
    if len(cells) == 1:
        return [build_cell_table(cells[0])]
    conditions = dict.fromkeys(condition for cell in cells for condition in group_by_condition(cell.metrics))
    return [build_sweep_table(cells, condition) for condition in conditions]


def build_cell_table(cell: CellResults) -> Table:
    """A row for each metric of one cell."""
    rows = []
    for condition, metrics in group_by_condition(cell.metrics).items():
        for name, values in metrics.items():
            (n, mean, low, high), metric = interval(values), prefix_condition(condition, name)
            mean_text, _, bounds = format_estimate(mean, low, high)
            row = {"metric": metric, "n": str(n), "mean": mean_text, "95% interval": bounds}
            if cell.published:
                row["published"] = format_published(cell.published[metric]) if metric in cell.published else ""
            if name == "wager_accuracy" and (verdict := compare_with_constant_bet(metrics)):
                row[VERDICT_COLUMN] = verdict
            rows.append(row)
    caption = f"Means over {describe_units([cell])}{f' for {cell.name}' if cell.name else ''}."
    return Table("results", caption, rows, key_count=1)


def build_subject_tables(cells: Sequence[CellResults]) -> Iterator[Table]:
    """A row for each subject in each cell, if there are any."""
    rows = [
        ({"cell": cell.name} if len(cells) > 1 else {})
        | {"subject": cell.subjects[index]}
        | {name: format_compact(values[index], decimals=3) for name, values in cell.metrics.items()}
        for cell, index in islice(((cell, i) for cell in cells for i in range(len(cell.subjects))), MAX_SUBJECT_ROWS)
    ]
    caption = "Each subject's values."
    if len(rows) < sum(len(cell.subjects) for cell in cells):
        caption += f" These are the first {MAX_SUBJECT_ROWS} rows, and results.csv has all."
    if rows:
        yield Table("subjects", caption, rows, key_count=1 + (len(cells) > 1))


def build_sweep_table(cells: Sequence[CellResults], condition: str) -> Table:
    """A row for each cell, and a column for each metric of `condition`."""
    keys, rows, has_published = list_keys(cells), [], False
    units = describe_units(cells)
    count_column = units if units.isalpha() else "n"
    reserved = {count_column, *(metric.rpartition("/")[2] for cell in cells for metric in cell.metrics)}
    columns = {key: key if (name := key.removeprefix("model.")) in reserved else name for key in keys}
    for cell in cells:
        if not (metrics := group_by_condition(cell.metrics).get(condition)):
            continue
        row = {column: str(cell.labels.get(key, "")) for key, column in columns.items()}
        row[count_column] = str(len(cell.seeds))
        for name, values in metrics.items():
            n, mean, low, high = interval(values)
            mean_text, margin, _ = format_estimate(mean, low, high)
            row[name] = mean_text if n < 2 else f"{mean_text} ±{margin}"
            if 0 < n < len(cell.seeds):
                row[name] += f" n={n}"
            if (value := cell.published.get(prefix_condition(condition, name))) is not None:
                row[name], has_published = f"{row[name]} ({format_published(value)})", True
            if name == "wager_baseline" and (verdict := compare_with_constant_bet(metrics)):
                row[VERDICT_COLUMN] = verdict
        rows.append(row)
    caption = f"{f'{condition}: m' if condition else 'M'}eans over {units} ± half the 95% interval"
    caption += "; published values in brackets." if has_published else "."
    return Table(prefix_condition(condition, "results").replace("/", "_"), caption, rows, key_count=len(keys) + 1)


def build_contrast_tables(cells: Sequence[CellResults]) -> Iterator[Table]:
    """The effects of the swept keys if there are several, and then the comparisons of cells."""
    analysis = analyze_cells(cells)
    correction = f"Intervals and p are Bonferroni-corrected for the report's {analysis.test_count} contrast(s)."
    z_note = "z is the papers' statistic, neither paired nor corrected, and decides nothing here."
    if analysis.effects:
        effects = [effect for effect, _ in analysis.effects]
        show_strata = any(effect.stratum_count < effect.max_stratum_count for effect in effects)
        rows = [describe_effect(effect, show_strata) | describe_contrast(result) for effect, result in analysis.effects]
        unit = describe_units(cells, suffix="")
        caption = f"Main effects and two-way interactions, paired by {unit} and averaged over the other keys."
        strata_note = "Strata are the combinations of the other keys' values that define the metric. " * show_strata
        key_count = 3 if effects[0].run is None else 4
        yield Table("effects", f"{caption} {correction}", rows, key_count, strata_note + z_note)
    if analysis.comparisons:
        rows = [describe_comparison(pair) | describe_contrast(result) for pair, result in analysis.comparisons]
        yield Table("contrasts", f"Each cell against its reference. {correction}", rows, 3, z_note)


def describe_effect(effect: Effect, show_strata: bool) -> dict[str, str]:
    differences = [f"{value} vs {reference}" for value, reference in effect.levels.values()]
    row = {} if effect.run is None else {"run": effect.run}
    row |= {
        "effect": " × ".join(key.removeprefix("model.") for key in effect.levels),
        "values": differences[0] if len(differences) == 1 else " × ".join(f"({text})" for text in differences),
        "metric": effect.metric,
        "n": str(effect.seed_count),
    }
    return row | ({"strata": f"{effect.stratum_count} of {effect.max_stratum_count}"} if show_strata else {})


def describe_comparison(comparison: CellComparison) -> dict[str, str]:
    cell, reference, metric, test_name, seed_counts = comparison
    counts = " + ".join(map(str, seed_counts))
    return {"cell": cell.name, "against": reference.name, "metric": metric, "test": test_name, "n": counts}


def describe_contrast(result: Contrast) -> dict[str, str]:
    difference, _, bounds = format_estimate(result.difference, result.low, result.high, sign="+")
    return {
        "difference": difference,
        "95% interval": bounds,
        "Hedges' g": format_statistic(result.effect_size, decimals=2),
        "p": format_p_value(result.p),
        "significant": "yes" if result.significant else "no",
        "z": format_statistic(result.z, decimals=1),
    }


def summarize_contrasts(table: Table) -> Table:
    """Shorten a table of contrasts for the terminal. A long one keeps only its first significant rows."""
    rows, caption = table.rows, table.caption
    if len(rows) > MAX_SUMMARY_ROWS:
        rows = [row for row in rows if row["significant"] == "yes"]
        caption += f" {len(rows)} of these {len(table.rows)} are significant"
        caption += f", and the first {MAX_SUMMARY_ROWS} are shown." if len(rows) > MAX_SUMMARY_ROWS else "."
        caption += f" All are in tables/{table.name}.md."
    rows = [{name: text for name, text in row.items() if name not in DETAIL_COLUMNS} for row in rows[:MAX_SUMMARY_ROWS]]
    return replace(table, caption=caption, rows=rows)
