"""Run directories that commit 61d8c67 wrote. test_trial_export.py extends them."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from data.write_format1 import RUNS, get_overrides

import metacog
from metacog.cli import main
from metacog.storage.files import load_tensors
from metacog.storage.migration import DEFAULT_CASCADE, migrate_recipe, migrate_tensors

UNFINISHED = [name for name in RUNS if name.endswith("unfinished")]
FINISHED = [name for name in RUNS if name not in [*UNFINISHED, "grammar_null_cascade"]]
AGENTS = "sarl", "continual", "marl"


def load_unmigrated(run, pattern="*.pt"):
    return torch.load(max(run.glob(f"jobs/*/{pattern}")), weights_only=True)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_reports_every_stored_metric_and_loads(name, copy_format1_run):
    run = copy_format1_run(name)
    stored, manifest = pd.read_csv(run / "results.csv"), (run / "run.json").read_bytes()
    assert main(["report", str(run)]) == 0
    assert list(run.glob("figures/*.svg"))
    assert (run / "run.json").read_bytes() == manifest

    if name in AGENTS:
        stored = stored.replace("type2_auroc", "error_auroc")
    both = stored.merge(pd.read_csv(run / "results.csv"), on=list(stored.columns[:-1]))
    changed = both.metric[~np.isclose(both.value_x, both.value_y, equal_nan=True)]
    assert len(both) == len(stored)
    assert set(changed) == ({"type2_auroc"} if name == "grammar_sweep" else set())

    weights = metacog.load(run, cell={"model.setting": 4} if name == "grammar_sweep" else None).state_dict()
    for key, values in load_unmigrated(run)["weights"].items():
        assert not isinstance(values, torch.Tensor) or torch.equal(weights[key], values[0])


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_checkpoint_resumes_without_its_pickled_bytes(
    name, format1_root, copy_format1_run, skip_report_page, monkeypatch
):
    def run_in_process(pool, jobs, directory, report_progress):
        for job in jobs:
            job.run_first_rank(0, report_progress)
        return []

    if name == "blindsight_unfinished":  # 0.1.0 drew dropout masks for the blank patterns too
        monkeypatch.setattr("metacog.tasks.perception.network.Autoencoder.maps_zero_to_half", lambda _: False)
        monkeypatch.setattr("metacog.runner.pool.Pool.run_jobs", run_in_process)
    run = copy_format1_run(name)
    (path,) = run.glob("jobs/*/*.ckpt")
    (state,) = load_tensors(path)["live_states"]
    assert not {"world", "live"} & {*state, *state.get("actor", ())}

    checkpoint = load_unmigrated(run, "*.ckpt")
    curve, points = next(iter(checkpoint["live_states"][0]["curves"].items()))
    points[min(points)][0] = 123.0  # a job that started again would not have this value
    path.unlink()
    torch.save(checkpoint, path)
    recipe = run / "recipe.yaml" if name == "sarl_unfinished" else RUNS[name][0]  # the default learner has changed
    (cell,) = metacog.run(recipe, get_overrides(name), run, workers=1, quiet=True).cells
    assert cell.curves[curve][0, 0] == 123
    (uninterrupted,) = metacog.Results(format1_root / name.removesuffix("_unfinished")).cells
    assert cell.metrics.keys() >= uninterrupted.metrics.keys()
    assert np.array_equal(cell.curve_steps[curve], uninterrupted.curve_steps[curve])
    if name == "blindsight_unfinished":  # it has no environment to restart; other CPUs round differently
        assert cell.curves[curve][:, 1:] == pytest.approx(uninterrupted.curves[curve][:, 1:], rel=0.01)


def test_a_continual_run_without_the_returns_before_the_review_evaluates(format1_root, monkeypatch):
    monkeypatch.setattr("metacog.tasks.sarl.trials.STEP_COUNT", 20)
    (scores,) = metacog.load(format1_root / "continual").evaluate()
    assert "not recorded" in scores["retention_before_review"].reason


def test_a_diverged_grammar_seed_stays_undefined(format1_root):
    record = load_unmigrated(format1_root / "grammar_sweep")
    for name, values in record["metrics"].items():
        values[0], record["reasons"][name][0] = torch.nan, "training diverged"
    migrated = migrate_tensors(record)
    for name in ("type2_auroc", "meta_d", "m_ratio"):
        assert migrated["metrics"][name].isnan().tolist() == [True, False]
        assert migrated["reasons"][name] == ["training diverged", None]


@pytest.mark.parametrize(
    ("name", "metric"), [("grammar_sweep", "type2_auroc"), ("digits", "calibration_error"), ("sarl", "type2_auroc")]
)
def test_a_metric_that_a_subclass_defined_is_kept(format1_root, name, metric):
    record = load_unmigrated(format1_root / name)
    record["metrics"][metric].fill_(0.125)
    assert (migrate_tensors(record)["metrics"][metric] == 0.125).all()


def test_a_users_task_is_not_migrated():
    trials = {
        name: torch.ones(1, 2) for name in ("stimulus", "response", "correct", "log_odds", "certainty", "entropy")
    }
    record = {"trials": dict(trials), "metrics": {"type2_auroc": 0.125}, "reasons": {"type2_auroc": [None]}}
    migrated = migrate_tensors(record)
    assert (migrated["trials"], migrated["metrics"]) == (trials, {"type2_auroc": 0.125})


def test_a_classifiers_calibration_error_is_recomputed(format1_root):
    record = load_unmigrated(format1_root / "digits")
    record["trials"] |= {"softmax": torch.tensor([[0.9375, 1.0]]), "softmax_correct": torch.tensor([[True, False]])}
    record["metrics"]["softmax_calibration_error"].fill_((0.0625 + 1) / 2)
    assert migrate_tensors(record)["metrics"]["softmax_calibration_error"].item() == (1 - 0.0625) / 2


def test_blindsight_columns_are_renamed_and_censoring_is_unknown_at_the_last_tick(format1_root):
    old = load_unmigrated(format1_root / "blindsight")["trials"]
    trials = metacog.Results(format1_root / "blindsight").cells[0].trials
    for prefix in ("", "subthreshold/", "low_vision/"):
        assert not {prefix + name for name in ("stimulus", "response", "certainty")} & trials.keys()
        assert np.array_equal(trials[f"{prefix}strong"], old[f"{prefix}stimulus"])
        assert np.array_equal(trials[f"{prefix}detected"], old[f"{prefix}response"])
        expected = np.where(trials[f"{prefix}reaction_time"] < 5, 0, np.nan)
        assert np.array_equal(trials[f"{prefix}censored"], expected, equal_nan=True)


def test_a_null_wager_cascade_is_the_default_cascade_only_under_a_setting(format1_root):
    assert metacog.load(format1_root / "grammar_null_cascade").wager.cascade.ticks == 50
    assert metacog.load(format1_root / "nback").wager.cascade is None


@pytest.mark.parametrize(("name", "expected"), [("digits", DEFAULT_CASCADE), ("nback", None)])
def test_a_recipe_is_migrated_only_beside_a_format_1_manifest(copy_format1_run, name, expected):
    path = copy_format1_run(name) / "recipe.yaml"

    def read_wager_cascade():
        recipe = migrate_recipe(path, yaml.safe_load(path.read_text()))
        return recipe["model"]["init_args"]["wager"]["init_args"]["cascade"]

    assert read_wager_cascade() == expected
    path.with_name("run.json").write_text('{"format": 2}')
    assert read_wager_cascade() is None


def test_a_stored_recipe_extends_its_run(copy_format1_run, skip_report_page):
    run = copy_format1_run("grammar_null_cascade")
    metacog.run(run / "recipe.yaml", {"seeds": 2}, run, workers=1, quiet=True)
    assert metacog.load(run, seed=1).wager.cascade.ticks == 50
