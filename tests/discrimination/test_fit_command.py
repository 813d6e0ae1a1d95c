import shutil

import numpy as np
import pandas as pd
import pytest

import metacog
from metacog.cli import main
from metacog.components import Cascade
from metacog.people import read_imported_trials
from metacog.tasks import ArtificialGrammar, Discrimination

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(autouse=True)
def shorten_fits(monkeypatch):
    monkeypatch.setattr("metacog.fitting.likelihood.STEP_COUNT", 30)
    monkeypatch.setattr("metacog.fitting.readout.SAMPLES_PER_CELL", 16)


@pytest.fixture
def import_table(monkeypatch):
    def import_without_page(table, output="people", **options):
        table.to_csv("lab.csv", index=False)
        with monkeypatch.context() as patch:
            patch.setattr("metacog.report.publish.write_page", lambda *_: None)
            return metacog.import_trials("lab.csv", output, quiet=True, **options)

    return import_without_page


def simulate_table(gains, trial_count=600):
    """Bayesian subjects who know the strength, so that their confidence rises with it on errors too."""
    generator, subject = np.random.default_rng(0), np.repeat(list(gains), trial_count)
    stimulus, strength = generator.integers(2, size=len(subject)), generator.choice([0.3, 1, 2], len(subject))
    d_prime = strength * np.repeat(list(gains.values()), trial_count)
    log_odds = d_prime * generator.normal(d_prime * (stimulus - 0.5))
    columns = {"Subj_idx": subject, "Stimulus": stimulus, "Response": (log_odds > 0).astype(int), "Strength": strength}
    times = generator.lognormal(-0.5 - 0.1 * abs(log_odds), 0.3)
    return pd.DataFrame(columns | {"Confidence": 1 + np.digitize(abs(log_odds), [0.3, 1]), "RT_dec": times})


def test_a_fit_is_a_run_directory_that_compares_models_and_signatures(trained_run, import_table, tmp_path, capsys):
    imported = import_table(simulate_table({"zoe": 1.5, "ann": 0.6}))
    assert main(["fit", str(trained_run.path), "--to", "people", "--output", "fit"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert (
        "(12 parameters) predicts held-out choices and ratings better than signal detection theory (8) for 2" in output
    )
    people, network = metacog.Results("fit").cells
    assert people.metrics["meta_d"].tolist() == imported.cells[0].metrics["meta_d"].tolist()
    noise = dict(zip(network.subjects, network.metrics["fitted/sensory_noise"], strict=True))
    assert noise["ann"] > 1.5 * noise["zoe"]
    assert network.metrics["accuracy"] == pytest.approx(people.metrics["accuracy"], abs=0.07)
    assert set(pd.read_csv("fit/signatures.csv")["signature"]) >= {"confidence_by_strength", "chronometric"}
    assert (tmp_path / "fit/figures/psychometric.svg").exists()
    with pytest.raises(metacog.RecipeError, match="as a fit's output does"):
        metacog.fit_run(trained_run.path, "fit")


@pytest.mark.usefixtures("skip_report_page")
def test_a_slider_is_fitted_in_each_condition_without_strengths_or_times(trained_run, import_table):
    table = simulate_table({"a": 2, "b": 0.5, "c": 0.5, "d": 2, "few": 1}, 400)[:-395]
    table["Block"] = table["Subj_idx"].map({"a": "x", "b": "x", "c": "y", "d": "y", "few": "y"})
    table["Subj_idx"] = table["Subj_idx"].replace({"c": "a", "d": "b"})
    table["Confidence"] = (table["Confidence"] - np.random.default_rng(0).random(len(table))) / 3
    import_table(table.drop(columns=["Strength", "RT_dec"]), conditions=["Block"])
    results = metacog.fit_run(trained_run.path, "people", quiet=True)
    noise = results.table.query("metric == 'fitted/sensory_noise'").set_index(["Block", "subject"])["value"]
    assert max(noise["x", "a"], noise["y", "b"]) < min(noise["x", "b"], noise["y", "a"])
    assert "fitted/threshold" not in set(results.table["metric"])
    assert any("5 trial(s) of 1 subject(s) are left out" in note for note in results.problems)
    assert read_imported_trials(results.path)["confidence"].between(0, 1).all()


@pytest.mark.usefixtures("skip_report_page")
def test_held_out_trials_change_no_fit_of_the_comparison(trained_run, import_table):
    """The mean score is linear in the held-out counts only if the parameters do not depend on them."""
    table = simulate_table({"a": 1}, 200).assign(Strength=1, Stimulus=np.arange(200) // 100)
    is_held_out, is_changed = table.index % 2 == 1, table.index % 100 < 50
    variants = {"none": False, "first": is_changed, "second": ~is_changed, "both": True}
    import_table(
        pd.concat(
            table.assign(Subj_idx=name, Response=table["Response"] ^ (is_held_out & rows))
            for name, rows in variants.items()
        )
    )
    scores = metacog.fit_run(trained_run.path, "people", quiet=True).table.query("metric.str.startswith('held_out')")
    scores = scores.pivot(index="metric", columns="subject", values="value")
    assert (scores["both"] < scores["none"]).all()
    assert np.allclose(scores["none"] + scores["both"], scores["first"] + scores["second"], atol=1e-4)


@pytest.mark.parametrize(
    ("change_table", "message"),
    [
        (lambda table: table[:19], "has the 20 trials and both stimuli"),
        (lambda table: table.assign(Confidence=2), "has the same confidence"),
        (lambda table: table.assign(Subj_idx=table.index % 3), "3 subjects × conditions; a fit allows at most 2"),
    ],
)
def test_unusable_trials_are_refused(change_table, message, trained_run, import_table, monkeypatch, tmp_path):
    monkeypatch.setattr("metacog.fitting.run.MAX_ROW_COUNT", 2)
    import_table(change_table(simulate_table({"a": 1}, 90)))
    with pytest.raises(metacog.RecipeError, match=message):
        metacog.fit_run(trained_run.path, "people", "fit")
    assert not (tmp_path / "fit").exists()


@pytest.mark.parametrize(
    ("create_task", "message"),
    [
        (ArtificialGrammar, "is a run of ArtificialGrammar"),
        (lambda: Discrimination(wager=None), "model.wager=null"),
        (lambda: Discrimination(cascade=Cascade(501)), "ticks=501"),
        (lambda: Discrimination()._apply(lambda weight: weight * np.nan), "diverged"),
    ],
)
def test_unusable_networks_are_refused(create_task, message, monkeypatch):
    monkeypatch.setattr("metacog.fitting.run.load", lambda *_: create_task())
    with pytest.raises(metacog.RecipeError, match=message):
        metacog.fit_run("network", "people")


def test_unusable_directories_are_refused(trained_run, import_table, capsys):
    import_table(simulate_table({"a": 1}, 90))
    shutil.copytree(trained_run.path, "network")
    for arguments, message in {
        "people --to network": "no trained network",
        "network --to network": "not subjects' trials",
        "network --to people --seed 5": "not 5",
        "network --to people --output people": "holds other files",
    }.items():
        assert main(["fit", *arguments.split()]) == 2
        assert message in capsys.readouterr().err
