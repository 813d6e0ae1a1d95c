import html
from pathlib import Path

import pandas as pd
import pytest
from people_helpers import simulate_trials, write_trials
from sklearn.metrics import roc_auc_score

import metacog
from metacog import metrics
from metacog.cli import main
from metacog.people import import_trials, read_imported_trials, read_trials

pytestmark = pytest.mark.usefixtures("working_directory")

TABLE = simulate_trials()
NAMES = ["007", "7", "1e3", "NA", "=1+1", "<b>Zoë</b>", "a,b"]


def import_table(table, output, **options):
    return import_trials(write_trials(table, f"{output}.csv"), output, quiet=True, **options)


def read_contrast_tests(directory):
    rows = Path(directory, "tables/contrasts.md").read_text().splitlines()[4:]
    return {tuple(field.strip() for field in row.split("|")[4:6]) for row in rows}


@pytest.mark.usefixtures("skip_report_page")
def test_each_subject_is_scored_in_each_condition():
    table = TABLE[(TABLE.Subj_idx != "2") | (TABLE.Task == "A")]
    scores = import_table(table, "people", conditions="Task").table.set_index(["Task", "subject", "metric"])["value"]
    assert len(scores) == 5 * 6
    for (task, subject), trials in table.groupby(["Task", "Subj_idx"]):
        stimulus, response = trials.Stimulus - 1, trials.Response - 1
        fit = metrics.meta_d(*metrics.rating_counts(stimulus, response, trials.Confidence))
        expected = {
            "accuracy": (stimulus == response).mean(),
            "d_prime": metrics.d_prime(stimulus, response),
            "type2_auroc": roc_auc_score(stimulus == response, trials.Confidence),
            "meta_d": fit.meta_d,
            "m_ratio": fit.m_ratio,
        }
        assert {name: scores[task, subject, name] for name in expected} == pytest.approx(expected)
    assert read_contrast_tests("people") == {("paired", "2")}
    pd.testing.assert_frame_equal(read_imported_trials("people"), read_trials("people.csv", conditions="Task"))


@pytest.mark.usefixtures("skip_report_page")
def test_a_between_subject_condition_is_not_paired():
    table = simulate_trials(list("012345"), 100)
    import_table(table.assign(Group=table.Subj_idx.astype(int) % 2), "people", conditions=["Task", "Group"])
    assert read_contrast_tests("people") == {("Welch", "3 + 3")}
    assert not Path("people/tables/effects.md").exists()


def test_names_stay_text_and_the_export_imports_again(capsys):
    table = simulate_trials(NAMES, 60).drop(columns=["RT_dec", "Difficulty"])
    table.loc[table.Subj_idx == NAMES[5], "Confidence"] = 2
    table.loc[0, "Response"] = -10
    assert main(["import", write_trials(table), "--output", "people"]) == 0
    assert "Read 419 trials and excluded 1" in capsys.readouterr().out
    page = Path("people/report.html").read_text()
    assert f"For subject(s) {html.escape(NAMES[5])}, there is no meta_d or m_ratio" in page
    assert all(f"<td>{html.escape(name)}</td>" in page for name in NAMES)
    assert "<b>" not in page
    assert "seed" not in page.split("base64")[0]
    written = pd.read_csv("people/results.csv", dtype=str, keep_default_na=False)
    assert set(written.subject) == set(NAMES) - {"=1+1"} | {"'=1+1"}

    assert main(["report", "people", "--trials"]) == 0
    exported = import_trials("people/trials.csv", "exported", quiet=True)
    pd.testing.assert_frame_equal(exported.table, metacog.Results("people").table)


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize(
    ("subjects", "populations", "expected"),
    [
        ("4321", (None, None), ("paired", "4")),
        ("234", (None, None), ("paired", "3")),
        ("12345678", (None, None), ("Welch-Hsu", "8 + 4")),
        ("12345678", ("lab", "lab"), ("paired", "4")),
        ("1234", ("lab", "online"), ("Welch", "4 + 4")),
    ],
)
def test_imports_of_the_same_subjects_are_paired(subjects, populations, expected):
    first = import_table(simulate_trials(list("1234"), 100), "first", population=populations[0])
    second = import_table(simulate_trials(list(subjects), 100, seed=1), "second", population=populations[1])
    assert main(["report", "first", "second", "--output", "both"]) == 0
    assert read_contrast_tests("both") == {expected}
    before, after = (run.table.query("metric == 'accuracy'").set_index("subject").value for run in (first, second))
    difference = (after - before).mean() if expected[0] == "paired" else after.mean() - before.mean()
    row = Path("both/tables/contrasts.md").read_text().splitlines()[4]
    assert float(row.split("|")[6]) == pytest.approx(difference, abs=1e-3)


def test_people_and_networks_stand_side_by_side_unpaired():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("metacog.report.publish.write_page", lambda *_: None)
        overrides = {"seeds": 3, "cohort": 3, "model.pretrain_epochs": 4, "model.cascade.ticks": 5}
        model = metacog.run("agl_high", overrides, "model", workers=1, quiet=True)
        import_table(simulate_trials(list("012")).drop(columns=["RT_dec", "Difficulty"]), "people")
        assert main(["report", "model", "--trials"]) == 0
        exported = import_trials("model/trials.csv", "exported", quiet=True)
    assert exported.cells[0].metrics["type2_auroc"] == pytest.approx(model.cells[0].metrics["type2_auroc"])

    assert main(["report", "people", "model", "--output", "both"]) == 0
    assert "| accuracy | Welch | 3 + 3 |" in Path("both/tables/contrasts.md").read_text()
    assert set(pd.read_csv("both/signatures.csv").cell) == {"people", "model"}
    assert Path("both/results.csv").read_text().startswith("run,subject,seed,metric,value\npeople,0,,accuracy,")
    page = Path("both/report.html").read_text()
    assert "Accuracy against confidence" in page
    assert "failed" not in page
    with pytest.raises(metacog.RecipeError, match="model holds trained networks"):
        read_imported_trials("model")


@pytest.mark.usefixtures("skip_report_page")
def test_other_commands_refuse_an_import_and_nothing_is_overwritten(capsys):
    import_table(TABLE, "people")
    contents = {path: path.read_bytes() for path in Path("people").rglob("*.*")}
    for command, message in [
        ("run agl_low --output people", "holds subjects' trials"),
        ("run agl_low --model.init_from people", "holds subjects' trials"),
        ("test people", "holds subjects' trials"),
        ("play people", "holds subjects' trials"),
        ("import people.csv --output people", "holds other files"),
        ("import people.csv --output other --where Task", "COLUMN=VALUE"),
        ("import people.csv --output other --responses 1=3 2=4", "is not a stimulus class"),
        ("import absent.csv --output other", "absent.csv: There is no such file"),
    ]:
        assert main(command.split()) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(metacog.RecipeError, match="holds subjects' trials"):
        metacog.load("people")
    assert {path: path.read_bytes() for path in Path("people").rglob("*.*")} == contents
    assert not Path("other").exists()

    Path("people/subjects.pt").write_bytes(contents[Path("people/subjects.pt")][:-99])
    assert main(["report", "people"]) == 2
    assert "subjects.pt is missing or damaged" in capsys.readouterr().err
