import csv
import json
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from report_helpers import Page
from rich.console import Console

import metacog
from metacog.cli import main
from metacog.report.publish import write_report
from metacog.report.report_directory import INDEX_FILE, ReportDirectory, hash_content

MARKUP = r"=1+1 <script>alert(1)</script> $\input{x}$ 100% a|b [/red]"
TASK_WITH_FIGURES = """
    from matplotlib.figure import Figure
    from metacog.report.plotting import Plot
    from metacog.tasks import ArtificialGrammar

    class Drawn(ArtificialGrammar):
        @classmethod
        def plots(cls, cells):
            yield Plot("own", "The lab's own figure.", Figure())
            raise KeyError("a column")
"""


@pytest.fixture
def run_grammar(working_directory, tiny_overrides):
    def run(overrides, output="run", quiet=True):
        return metacog.run("agl_low", tiny_overrides | {"seeds": 2} | overrides, output, workers=1, quiet=quiet)

    return run


@pytest.fixture
def skip_common_figures(monkeypatch):
    monkeypatch.setattr("metacog.report.figures.COMMON_FIGURES", {})


def test_a_report_is_self_contained_and_reproducible(working_directory):
    overrides = {"seeds": 3, "cohort": 3, "model.epochs": 3, "sweep.model.setting": [1, 6]}
    path = metacog.run("blindsight", overrides, workers=1, quiet=True).path
    page, figures = Page(path), sorted(path.glob("figures/*"))
    assert [figure.stem for figure in figures] == ["curves", "distributions", "stimulus_strength", "wagers"]
    assert page.decode_images() == {figure.read_bytes() for figure in figures}
    for text in ("(0.95)", "Hedges' g", "paired", "does no better than a constant bet", "torch 2."):
        assert text in page.text
    assert {table.name for table in path.glob("tables/*")} >= {"results.md", "results.tex", "contrasts.tex"}

    expected = (path / "report.html").read_bytes()
    (path / "report.html").unlink()
    assert main(["report", str(path), "--trials"]) == 0
    assert (path / "report.html").read_bytes() == expected
    trials = pd.read_csv(path / "trials.csv")
    assert len(trials) == 2 * 3 * 3 * 100
    accuracy = trials.query("condition == 'main'").groupby(["model.setting", "Subject"]).correct.mean()
    assert accuracy.to_numpy() == pytest.approx(pd.read_csv(path / "results.csv").query("metric == 'accuracy'").value)


def test_recipe_text_is_escaped_in_every_format(run_grammar, capsys):
    published = {"source": MARKUP, "values": [{"accuracy": 0.5}]}
    sweep = {"model.setting": {MARKUP: 1, "$x^2$": 6}}
    path = run_grammar({"description": MARKUP, "published": published, "sweep": sweep}, quiet=False).path
    page = Page(path)
    assert "script" not in page.tags
    assert page.text.count(MARKUP) >= 4
    drawn = "".join(ElementTree.parse(path / "figures/curves.svg").getroot().itertext())  # long labels are truncated
    assert "<script>alert(1)</script>" in drawn
    assert "$x^2$" in drawn
    for name in ("results.csv", "curves.csv"):
        with (path / name).open() as file:
            assert {row["model.setting"] for row in csv.DictReader(file)} == {f"'{MARKUP}", "$x^2$"}
    assert r"\$\textbackslash{}input\{x\}\$ 100\% a\textbar{}b" in (path / "tables/results.tex").read_text()
    assert r"\<script\>alert(1)\</script\> \$\\input{x}\$ 100% a\|b" in (path / "tables/results.md").read_text()
    assert "[/red]" in capsys.readouterr().out


def test_runs_are_compared_cell_by_cell(working_directory, run_grammar, skip_report_page, capsys):
    for name, epochs in (("short", 1), ("long", 12)):
        run_grammar({"model.epochs": epochs, "sweep.model.setting": [3, 6]}, name)
    for _ in range(2):
        assert main(["report", "short", "long", "--output", "both"]) == 0
    contrasts = (working_directory / "both/tables/contrasts.md").read_text()
    assert re.search(r"\| long, setting 6 \| short, setting 6 \| accuracy \| paired \| 2 \| \+0\.", contrasts)
    assert list(pd.read_csv("both/results.csv")) == ["run", "model.setting", "seed", "metric", "value"]
    assert main(["report", "both"]) == 2
    assert "is not a run" in capsys.readouterr().err

    (foreign := working_directory / "foreign").mkdir()
    (foreign / "comparison.txt").write_text("another tool's")
    for output in ("long", "foreign", "foreign/comparison.txt"):
        assert main(["report", "short", "long", "--output", output]) == 2
    assert [(file.name, file.read_text()) for file in foreign.iterdir()] == [("comparison.txt", "another tool's")]


def test_effects_and_notes_reach_the_terminal_and_the_page(run_grammar, skip_common_figures, monkeypatch):
    monkeypatch.setattr("metacog.tasks.ArtificialGrammar.plots", lambda cells: [])
    results = run_grammar({"model.setting": 3, "sweep": {"model.epochs": [1, 3], "model.wager.cascade.ticks": [1, 5]}})
    results.cells[0] = replace(results.cells[0], notes={"Stopped early.": [1]})
    results.manifest["invocations"].append(results.manifest["invocations"][0] | {"device": "cuda"})
    console = Console(record=True, width=200)
    write_report({"run": results}, results.path, console)
    for text in (console.export_text(), Page(results.path).text):
        assert re.search(r"epochs × wager.cascade.ticks\s*\(3 vs 1\) × \(5 vs 1\)", text)
        assert "identical results for every seed: epochs 1, ticks 1; epochs 1, ticks 5" in text
        assert "Seed(s) 1 (epochs 1, ticks 1): Stopped early." in text
        assert "device cpu, then cuda" in text
    assert r"epochs $\times$ wager.cascade.ticks" in (results.path / "tables/effects.tex").read_text()


def test_trials_are_updated_when_a_run_is_extended(run_grammar, skip_report_page):
    run_grammar({})
    assert main(["report", "run", "--trials"]) == 0
    run_grammar({"seeds": 4})
    assert list(pd.read_csv("run/trials.csv").Subject.unique()) == [0, 1, 2, 3]


def test_a_user_task_keeps_its_figures_without_being_imported(run_grammar, write_user_module, skip_common_figures):
    module = write_user_module(TASK_WITH_FIGURES)
    path = run_grammar({"model.class_path": f"{module}.Drawn"}).path
    svg = (path / "figures/own.svg").read_bytes()
    assert "failed and is left out: KeyError: 'a column'" in Page(path).text

    del sys.modules[module]
    assert main(["report", "run"]) == main(["report", "run", "--output", "copy"]) == 0
    (path / INDEX_FILE).unlink()  # as in a run of format 1
    assert main(["report", "run"]) == 0
    assert module not in sys.modules
    for directory in (path, path.with_name("copy")):
        assert Page(directory).decode_images() == {svg} == {(directory / "figures/own.svg").read_bytes()}
        assert "The lab's own figure." in Page(directory).text
        assert "svg" not in Page(directory).tags
    assert not list(path.rglob("*backup*"))


def test_only_unmodified_stale_files_are_removed(tmp_path):
    ReportDirectory(tmp_path).write_files(dict.fromkeys(["figures/a.svg", "figures/b.svg", "tables/c.md"], "old"))
    for name in ("figures/b.svg", "figures/mine.svg"):
        (tmp_path / name).write_text("the user's")
    directory = ReportDirectory(tmp_path)
    directory.write_files({"tables/c.md": "new"})
    directory.remove_stale_files()
    files = {file.name: file.read_text() for file in tmp_path.glob("*/*")}
    assert files == {"b.svg": "the user's", "mine.svg": "the user's", "c.md": "new"}


def test_a_report_without_an_index_removes_no_user_file(run_grammar, skip_common_figures, monkeypatch):
    monkeypatch.setattr("metacog.tasks.ArtificialGrammar.plots", lambda cells: [])
    results = run_grammar({"sweep.model.setting": [1, 6]})
    for cell in results.cells:
        cell.metrics["noise & blur/accuracy"] = cell.metrics["accuracy"]
    write_report({"run": results}, results.path, Console(quiet=True))
    (results.path / INDEX_FILE).unlink()  # as in a run of format 1
    user_files = [results.path / name for name in ("tables/final_results.tex", "comparison.txt")]
    for file in user_files:
        file.write_text("the user's")
    write_report({"run": results}, results.path, Console(quiet=True))
    assert [file.read_text() for file in user_files] == ["the user's"] * 2
    assert not list(results.path.rglob("*backup*"))


def test_a_user_file_with_a_report_file_name_is_backed_up(tmp_path):
    for text in ("first", "second"):
        (tmp_path / "results.csv").write_text(text)
        (directory := ReportDirectory(tmp_path)).write_files({"results.csv": "report"})
    files = {file.name: file.read_text() for file in tmp_path.glob("*.csv")}
    assert files == {"results.csv": "report", "results.backup-1.csv": "first", "results.backup-2.csv": "second"}
    assert "results.backup-2.csv" in directory.notes[0]


@pytest.mark.parametrize("name", ["../notes.txt", "figures/../../notes.txt", "run.json"])
def test_an_index_cannot_name_other_files(tmp_path, name):
    (tmp_path / "run/figures").mkdir(parents=True)
    (tmp_path / "run" / name).write_text("kept")
    (tmp_path / "run" / INDEX_FILE).write_text(json.dumps({"digests": {name: [hash_content(b"kept")]}}))
    ReportDirectory(tmp_path / "run").remove_stale_files()
    assert (tmp_path / "run" / name).read_text() == "kept"
