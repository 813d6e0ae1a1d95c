"""What is checked, and recorded in the manifest, before training."""

import shutil
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest
import torch
from helpers import have_same_results, read_modification_times, run_quietly

import metacog
from metacog.config.files import list_shipped_recipes
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.runner.manifest import get_library_version, plan_run
from metacog.runner.metric_names import find_unknown_names

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")


def plan_cells(overrides, recipe="agl_low"):
    return plan_run(Recipe(read_config(recipe, overrides)), None, is_local=True).cells


@pytest.mark.parametrize(
    ("recipe", "setting", "key", "algorithm_count"),
    [
        ("agl_low", 3, "model.cascade.ticks", 1),
        ("agl_low", 4, "model.cascade.ticks", 2),
        ("agl_low", 4, "model.wager.cascade.ticks", 1),
        ("agl_low", 5, "model.wager.cascade.ticks", 2),
        ("cartpole", 1, "model.wager.units", 1),
    ],
)
def test_cells_that_differ_in_an_inactive_part_are_one_algorithm(recipe, setting, key, algorithm_count):
    cells = plan_cells({"model.setting": setting, "sweep": {key: [1, 2]}}, recipe)
    assert len({cell["algorithm"] for cell in cells}) == algorithm_count


def test_a_users_component_must_be_active_in_some_cell(write_user_module):
    overrides = {"model.cascade": f"{write_user_module('class Own(Cascade): pass')}.Own"}
    assert len(plan_cells(overrides | {"sweep.model.setting": [3, 4]})) == 2
    with pytest.raises(metacog.RecipeError, match="Own would never run"):
        plan_cells(overrides | {"sweep.model.setting": [3, 5]})


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("cartpole", "--trainer.accumulate_grad_batches 2", "makes its own updates"),
        ("agl_low", "--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss", "--cohort 1"),
        ("agl_low", "--trainer.val_check_interval 1.5", "trainer.val_check_interval"),
        ("agl_low", "--model.init_from missing", "model.init_from: missing is not a run directory"),
    ],
)
def test_what_every_job_would_refuse_is_refused_before_training(run_invalid_recipe, recipe, options, message):
    assert message in run_invalid_recipe(recipe, options)


def test_a_task_with_a_store_trains_one_seed_in_each_job(tiny_overrides, capsys):
    overrides = tiny_overrides | {"seeds": 1, "model.store": "EpisodicStore", "sweep.model.setting": [3, 4]}
    assert metacog.run("agl_low", overrides, workers=1).cells[0].settings["cohort"] == 1
    assert capsys.readouterr().err.count("one seed in each job") == 1


TASKS = """
    class Misspelt(metacog.tasks.ArtificialGrammar):
        headline = ("acuracy",)

    class WithoutWager(metacog.tasks.NBack):
        headline = ("type2_auroc", "late_accuracy")

    class Computed(metacog.tasks.ArtificialGrammar):
        headline = ("mean_correct",)
        def score(self, trials):
            return {f"mean_{name}": column.mean() for name, column in trials.items()}

    class Rescored(Computed):
        def score(self, trials):
            return {"other": 1.0}

    class ScoredAfterTraining(Misspelt):
        headline = ("acuracy",)
        def score(self, trials):
            return {"accuracy": 1 / self.global_step}
"""


def test_a_misspelt_metric_is_refused_and_an_absent_one_is_not(write_user_module, tiny_overrides):
    module = write_user_module(TASKS)
    with pytest.raises(metacog.RecipeError, match=r"headline: there is no metric acuracy\. Did you mean accuracy"):
        run_quietly({"model.class_path": f"{module}.Misspelt"})
    with pytest.raises(metacog.RecipeError, match="published: there is no metric wager_acuracy"):
        run_quietly({"published": {"source": "a paper", "values": [{"wager_acuracy": 0.5}]}})
    assert not Path("out").exists()
    for name, recipe in [("WithoutWager", "nback"), ("Computed", "agl_low"), ("Rescored", "agl_low")]:
        assert plan_cells({"model.class_path": f"{module}.{name}"}, recipe)
    with pytest.raises(metacog.RecipeError, match=r"no metric acuracy.*The jobs are kept"):
        run_quietly(tiny_overrides | {"seeds": 2, "model.class_path": f"{module}.ScoredAfterTraining"})
    assert Path("out/jobs/cell-0/seeds-0-1.pt").exists()


def test_shipped_recipes_need_no_scoring_to_check_their_metrics():
    names = {
        key
        for recipe in list_shipped_recipes()
        for publication in read_config(recipe, {}).publications
        for row in publication.rows
        for key in row
        if not key.startswith("model")
    }
    assert names
    assert not find_unknown_names(metacog.Task, names)


def test_init_from_follows_its_source_seed_by_seed(working_directory, tiny_overrides):
    source = tiny_overrides | {"seeds": 1, "cohort": 1}
    transfer = tiny_overrides | {"seeds": 1, "model.init_from": "source", "model.distiller": "TeacherDistiller"}
    run_quietly(source, "source")
    with pytest.raises(metacog.RecipeError, match=r"model\.init_from: source has seeds 0 to 0, not 1"):
        run_quietly(transfer | {"seeds": 2})
    with pytest.raises(metacog.RecipeError, match=r"model\.init_from: .* has the shape"):
        run_quietly(transfer | {"model.hidden": 7})
    with pytest.raises(metacog.RecipeError, match="is the output directory"):
        run_quietly(transfer, "source")
    assert not Path("out").exists()

    run_quietly(transfer)  # seed 1 only pads the cohort, and the source lacks it
    run_quietly(source | {"seeds": 2}, "source")
    jobs = read_modification_times(working_directory / "out", "jobs/*/*")
    run_quietly(transfer)
    assert read_modification_times(working_directory / "out", "jobs/*/*") == jobs
    for output in ("out", "whole"):
        run_quietly(transfer | {"seeds": 2}, output)
    assert have_same_results(working_directory)

    shutil.rmtree("source")
    task = metacog.load("out", seed=1)
    assert task.hparams["pretrain_epochs"] == 4
    torch.testing.assert_close(task.first_order.state_dict(), metacog.load("whole", seed=1).first_order.state_dict())
    run_quietly(source | {"seeds": 2, "model.epochs": 1}, "source")
    with pytest.raises(metacog.RecipeError, match="weights that it reads, have changed"):
        run_quietly(transfer | {"seeds": 2})


def test_versions_are_readable_without_installed_metadata(monkeypatch):
    def raise_not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr("metacog.runner.manifest.version", raise_not_found)
    assert get_library_version("torch") == "unknown"
