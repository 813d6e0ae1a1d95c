import re

import numpy as np
import pytest
from report_helpers import make_cell
from rich.console import Console

from metacog.report.formats import render_terminal
from metacog.report.notes import describe_cells, describe_environment_changes
from metacog.report.number_format import format_published
from metacog.report.tables import build_contrast_tables, build_result_tables, summarize_contrasts


@pytest.mark.parametrize(("mean", "step"), [(1.234e-5, 1e-7), (0.62, 1e-2), (0.62, 1e-5), (1.234e7, 1), (-2e9, 1e8)])
def test_tables_show_significant_digits_at_any_magnitude(mean, step):
    values = mean + step * np.array([-1, 0, 1])
    cells, margin = [make_cell({"k": 0}, score=values), make_cell({"k": 1}, score=2 * values)], 2.484 * step
    for row, column in [
        (build_result_tables(cells[:1])[0].rows[0], "mean"),
        (next(build_contrast_tables(cells)).rows[0], "difference"),
    ]:
        printed = [float(text) for text in (row[column], *row["95% interval"].split(" to "))]
        assert printed == pytest.approx([mean, mean - margin, mean + margin], abs=step / 2)
    printed = [float(text) for text in build_result_tables(cells)[0].rows[0]["score"].split(" ±")]
    assert printed == pytest.approx([mean, margin], abs=step / 2)
    assert float(format_published(mean)) == mean


def test_a_swept_key_and_a_metric_of_one_name_get_a_column_each():
    cells = [make_cell({"model.loss": name, "model.n": 1}, loss=[0.5]) for name in ("huber", "squared")]
    (table,) = build_result_tables(cells)
    assert table.rows[0] == {"model.loss": "huber", "n": "1", "seeds": "1", "loss": "0.500"}


def test_long_labels_leave_a_contrast_in_one_terminal_table():
    wagers = {"SecondOrderWager": [0.5, 0.6, 0.9], "my_lab.SquaredError": [0.6, 0.8, 0.9]}
    cells = [make_cell({"model": "grammar", "wager": name}, score=values) for name, values in wagers.items()]
    (part,) = render_terminal(summarize_contrasts(next(build_contrast_tables(cells))), width=80)
    console = Console(record=True, width=80)
    console.print(part)
    first, second, third = console.export_text().splitlines()[-3:]
    assert re.match(r"grammar, wager my_lab.SquaredError +3 +\+0.100 +-0.148 to \+0.348 +0.225", first)
    assert (second.strip(), third.strip()) == ("grammar, wager SecondOrderWager", "score")


def test_cells_with_identical_results_are_named():
    scores = {1: [0.5, 0.6], 50: [0.5, 0.6], 99: [0.6, 0.5]}
    cells = [make_cell({"ticks": ticks}, score=values) for ticks, values in scores.items()]
    (note,) = describe_cells(cells)
    assert note == "These are one algorithm, with identical results for every seed: ticks 1; ticks 50."
    cells[1].trials["reaction_time"] = np.ones((2, 3))
    assert list(describe_cells(cells)) == []


def test_task_notes_are_listed_with_their_seeds_and_cells():
    cells = [make_cell({"k": k}, score=np.arange(9) + k) for k in range(3)]
    cells[0].notes["Stopped early."] = cells[2].notes["Stopped early."] = [0, 1, 2, 3, 8]
    assert list(describe_cells(cells)) == ["Seed(s) 0 to 3, 8 (k 0; k 2): Stopped early."]


def test_only_changed_versions_and_devices_are_noted():
    first = {"device": "cpu", "workers": 1, "versions": {"torch": "2.11", "numpy": "2.5"}}
    assert describe_environment_changes([first, first | {"workers": 2}]) == []
    (note,) = describe_environment_changes([first, {"device": "cuda", "versions": {"torch": "2.16", "numpy": "2.5"}}])
    assert "(device cpu, then cuda; torch 2.11, then 2.16)" in note
