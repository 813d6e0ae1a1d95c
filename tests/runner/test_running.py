import pandas as pd
import pytest
import torch
from helpers import run_quietly

import metacog
from metacog.tasks import ArtificialGrammar

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")


def run_new(overrides, workers=1):
    return run_quietly(overrides, None, workers)


def select_rows(results, seed):
    return results.table.query(f"seed == {seed}").reset_index(drop=True)


def test_a_seed_is_the_same_whatever_the_other_seeds_workers_and_devices():
    short = {"model.pretrain_epochs": 3}
    many = run_new(short | {"seeds": 100}, workers=2)
    torch.manual_seed(99)
    for overrides, workers in [
        ({"seed": 57, "seeds": 1}, None),
        ({"seeds": 100}, 1),
        ({"seeds": 100, "trainer.accelerator": "cpu", "trainer.devices": 2}, None),
    ]:
        other = run_new(short | overrides, workers=workers)
        pd.testing.assert_frame_equal(select_rows(other, 57), select_rows(many, 57), check_exact=True)
        weights = (metacog.load(results.path, 57).state_dict() for results in (other, many))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert many.table.query("metric == 'accuracy'").value.nunique() > 90


def test_the_table_is_results_csv(tiny_overrides):
    results = run_new(tiny_overrides | {"sweep": {"model.setting": [1, 6]}})
    stored = pd.read_csv(results.path / "results.csv")
    assert list(stored) == ["model.setting", "seed", "metric", "value"]
    assert len(stored) == 2 * 4 * len(results.cells[0].metrics)
    pd.testing.assert_frame_equal(stored, results.table, check_exact=True)
    assert list(pd.read_csv(results.path / "curves.csv")) == [
        "model.setting",
        "seed",
        "step",
        "task_loss",
        "wager_loss",
    ]


@pytest.mark.parametrize("cohort", [1, 2])
def test_load_gives_one_ordinary_trained_network(cohort):
    results = run_new({"seeds": 2, "cohort": cohort, "model.pretrain_epochs": 1, "sweep.model.epochs": [1, 12]})
    early, late = (metacog.load(results.path, seed=1, cell={"model.epochs": epochs}) for epochs in (1, 12))
    assert isinstance(late, ArtificialGrammar)
    assert not late.training
    assert [tuple(output.shape) for output in late(torch.zeros(5, 48))] == [(5, 48), (5,)]
    assert late.evaluate()[0]["accuracy"] > early.evaluate()[0]["accuracy"] + 0.1
    with pytest.raises(metacog.RecipeError, match="matches 2 cells"):
        metacog.load(results.path, seed=1)
    with pytest.raises(metacog.RecipeError, match="has seeds 0 to 1"):
        metacog.load(results.path, seed=2)


SUBCLASSES = """
    class Blind(SecondOrderWager):
        def compare(self, inputs, outputs):
            return 0 * (inputs - outputs)

    class Flat(Cascade):
        def update(self, activation, drive):
            return 0 * drive

    class Branching(Cascade):
        def update(self, activation, drive):
            return drive if drive.sum() > 0 else activation
"""


def test_a_users_subclasses_take_effect_in_workers(write_user_module, tiny_overrides):
    module = write_user_module(SUBCLASSES)
    variants = {"blind": {"wager": f"{module}.Blind"}, "flat": {"cascade": f"{module}.Flat"}}
    results = run_new(tiny_overrides | {"sweep.model": variants}, workers=2)
    blind, flat = results.cells
    assert (blind.trials["log_odds"].std(1) < 1e-6).all()
    assert ("accuracy", "no slot was answered") in flat.undefined
    assert metacog.load(results.path, cell={"model": "flat"}).first_order.cascade.ticks == 5


def test_what_vmap_cannot_take_runs_in_cohorts_of_one(write_user_module, tiny_overrides):
    overrides = tiny_overrides | {"model.cascade": f"{write_user_module(SUBCLASSES)}.Branching"}
    with pytest.raises(metacog.RunError, match="--cohort 1"):
        run_quietly(overrides, "out")
    assert run_quietly(overrides | {"cohort": 1}, "out").table.seed.nunique() == 4


def test_bf16_changes_the_products_and_not_the_outcome():
    results = run_new({"seeds": 16, "cohort": 16, "sweep": {"trainer.precision": ["32-true", "bf16-mixed"]}})
    exact, half = (pd.DataFrame(cell.metrics).mean() for cell in results.cells)
    assert not exact.equals(half)
    assert half["accuracy"] == pytest.approx(exact["accuracy"], abs=0.02)
    assert half["high_wager_rate"] > 0.1


def test_loggers_and_callbacks(working_directory, write_user_module, tiny_overrides):
    module = write_user_module("""
        class WriteStep(lightning.Callback):
            def __init__(self, file: str):
                self.file = file

            def on_test_end(self, trainer, task):
                with open(self.file, "a") as file:
                    print(task.global_step, "accuracy" in trainer.callback_metrics, file=file)
    """)
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "logs"}}
    callbacks = [{"class_path": f"{module}.WriteStep", "init_args": {"file": "notes"}}, "ModelCheckpoint"]
    tiny_overrides["sweep"] = {"trainer.precision": ["32-true"]}
    logged_run = run_new(tiny_overrides | {"trainer.logger": logger, "trainer.callbacks": callbacks})
    assert (working_directory / "notes").read_text() == "7 True\n" * 2
    log_directory = working_directory / f"logs/lightning_logs/{logged_run.path.name}-cell-0-seeds-2-3"
    hparams = (log_directory / "hparams.yaml").read_text()
    assert "trainer.precision: 32-true" in hparams
    assert "pretrain_epochs: 4" in hparams
    logged = pd.read_csv(log_directory / "metrics.csv")
    assert logged.task_loss.dropna().to_numpy() == pytest.approx(logged_run.cells[0].curves["task_loss"][2:].mean(0))
    pd.testing.assert_frame_equal(logged_run.table, run_new(tiny_overrides).table)


def test_a_repeated_job_keeps_the_earlier_csv_log(tiny_overrides, working_directory):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    for output in ("first/run", "second/run"):
        metacog.run("agl_low", tiny_overrides | {"trainer.logger": logger}, output=output, quiet=True)
    files = working_directory.glob("logs/lightning_logs/run-cell-0-seeds-2-3/metrics*.csv")
    assert ["task_loss" in pd.read_csv(file) for file in files] == [True, True]


def test_a_failed_job_is_reported_while_the_others_finish(working_directory, write_user_module, tiny_overrides):
    module = write_user_module("""
        class Raises(Cascade):
            def update(self, activation, drive):
                raise ZeroDivisionError("on purpose")

        class Dies(Cascade):
            def update(self, activation, drive):
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    with pytest.raises(metacog.RunError) as caught:
        run_quietly(tiny_overrides | {"sweep.model.cascade": [f"{module}.Raises", f"{module}.Dies", "Cascade"]}, "out")
    assert "ZeroDivisionError: on purpose" in str(caught.value)
    assert "killed by SIGKILL" in str(caught.value)
    assert "in update" in (working_directory / "out/jobs/cell-0/seeds-0-1.error.txt").read_text()
    assert pd.read_csv(working_directory / "out/results.csv").groupby("model.cascade").seed.nunique().to_dict() == {
        "Cascade": 4
    }


@pytest.mark.parametrize("module", ["planted", "out.planted"])
def test_load_imports_nothing_from_a_run_directory(working_directory, tiny_overrides, monkeypatch, module):
    manifest = run_quietly(tiny_overrides, "out").path.resolve() / "run.json"
    (working_directory / "out/planted.py").write_text(f"open({str(working_directory / 'imported')!r}, 'w')")
    manifest.write_text(manifest.read_text().replace("metacog.components.Cascade", f"{module}.Cascade"))
    monkeypatch.chdir(working_directory / "out" if module == "planted" else working_directory)
    with pytest.raises(metacog.RecipeError, match="cannot import"):
        metacog.load(manifest.parent)
    assert not (working_directory / "imported").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def losses(self): return {'loss': self.wager.bet.bias.sum() * __import__('numpy').random.rand()}", "NumPy"),
        ("def __init__(self, **task): super().__init__(**task); self.template = torch.rand(3)", "template differs"),
        ("def losses(self): return self.wager.bet.bias.sum()", "`losses` must return a dictionary"),
        ("def losses(self): return {'loss': self.wager.bet.weight[0]}", "loss must be one number"),
    ],
)
def test_a_task_that_would_couple_its_seeds_or_return_invalid_losses_fails(
    write_user_module, tiny_overrides, body, message
):
    module = write_user_module(f"class Own(metacog.tasks.ArtificialGrammar):\n    {body}")
    with pytest.raises(metacog.RunError, match=message):
        run_new(tiny_overrides | {"model.class_path": f"{module}.Own"})


def test_state_that_could_not_be_read_back_fails_its_job(write_user_module, tiny_overrides):
    module = write_user_module("""
        class WithArrayState(Cascade):
            def get_extra_state(self):
                return __import__("numpy").zeros(2)
    """)
    with pytest.raises(metacog.RunError, match="only tensors and plain values"):
        run_new(tiny_overrides | {"model.cascade": f"{module}.WithArrayState"})


def test_seeds_may_differ_in_their_metrics_and_in_how_many_trials_they_have(write_user_module, tiny_overrides):
    module = write_user_module("""
        class Uneven(metacog.tasks.ArtificialGrammar):
            def test_trials(self):
                return {name: column[torch.initial_seed() :] for name, column in super().test_trials().items()}

            def score(self, trials):
                return {f"only_with_{len(trials['correct'])}": 1.0}
    """)
    results = run_new(tiny_overrides | {"seeds": 2, "cohort": 1, "model.class_path": f"{module}.Uneven"})
    assert results.table.dropna()[["seed", "metric"]].to_numpy().tolist() == [[0, "only_with_60"], [1, "only_with_59"]]
    assert results.trials().groupby("Subject").size().tolist() == [60, 59]


def test_callbacks_leave_training_complete_or_the_job_says_so():
    callbacks = {
        "averaging": {"class_path": "StochasticWeightAveraging", "swa_lrs": 0.01},
        "accumulation": {"class_path": "GradientAccumulationScheduler", "scheduling": {0: 2}},
        "timer": {"class_path": "Timer", "duration": "00:00:00:00"},
    }
    overrides = {"seeds": 1, "cohort": 1, "model.updates": 100, "model.wager_updates": 20}
    *complete, stopped = (
        run_quietly(overrides | {"trainer.callbacks": callback}, name, recipe="digits").cells[0]
        for name, callback in callbacks.items()
    )
    for cell in complete:
        assert cell.metrics["accuracy"] > 0.5
        assert "wager_loss" in cell.curves
        assert not cell.notes
    assert any("Training is incomplete" in note for note in stopped.notes)
