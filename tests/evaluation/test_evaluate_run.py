import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from data.write_format1 import get_overrides
from helpers import read_modification_times, run_quietly

import metacog
from metacog.cli import main
from metacog.evaluation.job import MISMATCH_NOTE, UNRECORDED_STATE_NOTE

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")

BLINDSIGHT = {"model.epochs": 15, "model.units": 20, "model.hidden": 8, "model.cascade.ticks": 3}
USER_TASK = """
    class Sign(metacog.Task):
        test_conditions = ("noise", "unused", "size")

        def __init__(self, noise: float = 0.1, unused: int = 0, size: int = 4, leaks: bool = False, **components):
            super().__init__(**components)
            self.steps, self.noise, self.size, self.leaks, self.offset = 3, noise, size, leaks, 0
            self.network = torch.nn.Linear(size, size)

        def sample_batch(self):
            self.offset += self.leaks
            return torch.randn(200, self.size) + self.offset + self.global_step / 10

        def compute_first_order(self, network, x):
            y = network(x + self.noise * torch.randn_like(x))
            signals = {"correct": (y > 0)[:, 0] == (x > 0)[:, 0], "output": y[:, 0]}
            return metacog.FirstOrderOutput(y, x, y, {"task_loss": (y - x).square().mean()}, signals)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)
"""


def evaluate_quietly(run, overrides=None, output="tested", workers=1, **options):
    return metacog.evaluate_run(run, overrides, output, workers, quiet=True, **options)


def assert_same_results(actual, expected):
    for part in ("metrics", "trials", "curves"):
        np.testing.assert_equal(getattr(actual, part), getattr(expected, part))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Seeds 1 and 2 of a sweep, in padded cohorts. No test may change it."""
    overrides = BLINDSIGHT | {"seed": 1, "seeds": 2, "cohort": 2, "sweep": {"model.setting": [3, 4]}}
    with patch("metacog.report.publish.write_page"):
        results = run_quietly(overrides, tmp_path_factory.mktemp("source") / "trained", recipe="blindsight")
    times = read_modification_times(results.path)
    yield results
    assert read_modification_times(results.path) == times


@pytest.fixture
def train_user_task(write_user_module, working_directory):
    (working_directory / "sign.yaml").write_text(f"model: {write_user_module(USER_TASK)}.Sign")
    return lambda overrides: run_quietly(overrides, recipe="sign.yaml")


def test_without_overrides_the_result_is_the_training_runs_own(source):
    tested = evaluate_quietly(source.path, workers=2)
    for name in ("results.csv", "curves.csv"):
        assert (tested.path / name).read_bytes() == (source.path / name).read_bytes()
    pd.testing.assert_frame_equal(tested.trials(), source.trials())


@pytest.mark.parametrize("name", ["digits", "nback", "continual", "marl", "self_model"])
def test_other_tasks_repeat_their_own_results(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "storage")
    trained = run_quietly(get_overrides(name), recipe=name)
    assert_same_results(evaluate_quietly(trained.path).cells[0], trained.cells[0])


def test_a_cohort_of_agents_is_lesioned_and_refuses_other_observations():
    trained = run_quietly(get_overrides("sarl") | {"seeds": 2, "cohort": 2, "model.setting": 1}, recipe="sarl")
    intact, lesioned = evaluate_quietly("out", {"lesion": "q.readout", "sweep": {"lesion.noise": [0, 100]}}).cells
    assert_same_results(intact, trained.cells[0])
    assert (lesioned.trials["episodes/greedy_return"] != intact.trials["episodes/greedy_return"]).any()
    np.testing.assert_equal(lesioned.metrics["random_return"], intact.metrics["random_return"])
    with pytest.raises(metacog.RecipeError, match=r"model\.env: the stored weights do not fit"):
        evaluate_quietly("out", {"model.env": "freeway"}, output="other")


def test_a_lesion_sweep_is_a_run_like_any_other(source, capsys):
    options = ["--cell", "{model.setting: 4}", "--seeds", "1", "--output", "tested", "--workers", "1"]
    lesion = ["--lesion", "wager.comparator", "--sweep", "{lesion.silence: [0, 0.5]}"]
    assert main(["test", str(source.path), *options, *lesion]) == 0
    times = read_modification_times(Path("tested"), "jobs/*/*")
    intact, lesioned = evaluate_quietly("tested/recipe.yaml", {"seeds": 2}).cells
    assert times.items() < read_modification_times(Path("tested"), "jobs/*/*").items()
    assert lesioned.labels == {"model.setting": 4, "lesion.silence": 0.5}
    assert_same_results(intact, source.cells[1])
    np.testing.assert_equal(lesioned.trials["response"], intact.trials["response"])
    assert (lesioned.trials["log_odds"] != intact.trials["log_odds"]).any(1).all()
    comparator = metacog.load("tested", cell={"lesion.silence": 0.5}).wager.comparator
    assert (comparator(torch.randn(200, 20)) == 0).all(0).sum() == 10

    assert main(["report", str(source.path), "tested", "--output", "compared", "--trials"]) == 0
    assert set(pd.read_csv("compared/trials.csv")["run"]) == {"trained", "tested"}
    assert main(["run", "tested/recipe.yaml"]) == 2
    assert "Use `lightning test`" in capsys.readouterr().err
    with pytest.raises(metacog.RecipeError, match=r"cannot be extended: lesion\.noise was 0.*\n.*`lightning test"):
        evaluate_quietly("tested/recipe.yaml", {"lesion.noise": 1})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--model.hidden 9", "model.hidden: this change would need Blindsight to be retrained. Its test conditions"),
        ("--model.wager.dropout 0", "model.wager.dropout: this change would need"),
        ("--sweep.model.epochs [15,30]", "model.epochs: this change would need"),
        ("--trainer.gradient_clip_val 1", "trainer.gradient_clip_val: this change would need"),
        ("--model.setting 4", "use --cell"),
        ("--model.nois 1", "Did you mean noise?"),
        ("--cohort 1", "cohort: unknown key"),
        ("--seed 2 --seeds 2", "has seeds 1 to 2, not 2 to 3"),
        ("--cell {model.setting:6}", "matches no cell"),
        ("--cell 4", "--cell: must map"),
        ("--lesion wager.comparater --lesion.noise 1", "Did you mean wager.comparator?"),
        ("--lesion wager.bet", "lesion.silence or lesion.noise"),
        ("--lesion.noise 1", "lesion.layer: is missing"),
        ("--lesion wager.bet --lesion.silence 2", "lesion.silence: 2 is not valid"),
        ("--lesion first_order --lesion.noise 1", "never calls first_order"),
        ("--output SOURCE/tested", "is in the source run"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, expected, source, capsys):
    assert main(["test", str(source.path), *options.replace("SOURCE", str(source.path)).split()]) == 2
    assert expected in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_a_users_task_is_tested_on_a_key_that_its_training_swept(train_user_task):
    trained = train_user_task({"sweep": {"model.noise": [0.1, 2]}})
    cells = evaluate_quietly("out", {"sweep": {"model.noise": [0.1, 2]}}).cells
    assert [cell.labels["model.noise_at_test"] for cell in cells] == [0.1, 2, 0.1, 2]
    assert_same_results(cells[0], trained.cells[0])
    assert_same_results(cells[3], trained.cells[1])
    assert len({cell.trials["output"].tobytes() for cell in cells}) == 4


def test_an_override_without_effect_is_refused_beside_one_with_an_effect(train_user_task):
    train_user_task({})
    with pytest.raises(metacog.RecipeError, match=r"model\.unused: has no effect on the test"):
        evaluate_quietly("out", {"model.noise": 1, "model.unused": 1})
    with pytest.raises(metacog.RecipeError, match=r"model\.size: the stored weights do not fit"):
        evaluate_quietly("out", {"model.size": 5})
    assert not Path("tested").exists()


def test_state_outside_the_weights_is_reported(train_user_task):
    train_user_task({"model.leaks": True})
    assert list(evaluate_quietly("out").cells[0].notes) == [MISMATCH_NOTE]


def test_an_unfinished_source_is_refused(source):
    shutil.copytree(source.path, "copy")
    Path("copy/jobs/cell-1/seeds-2-3.pt").unlink()
    with pytest.raises(metacog.RecipeError, match=r"seeds-2-3\.pt has not finished training"):
        evaluate_quietly("copy")


def test_code_in_the_source_directory_is_not_imported(source, monkeypatch):
    monkeypatch.chdir(shutil.copytree(source.path, "copy"))
    Path("stored_module.py").write_text("open('imported', 'w')")
    manifest = json.loads(Path("run.json").read_text())
    manifest["cells"][0]["settings"]["model"]["class_path"] = "stored_module.Task"
    Path("run.json").write_text(json.dumps(manifest))
    with pytest.raises(metacog.RecipeError, match="never imported"):
        evaluate_quietly(".", output="../tested")
    assert not Path("imported").exists()


def test_a_run_of_format_1_gives_the_same_result_twice():
    with tarfile.open(Path(__file__).parents[1] / "data/format1.tar.xz") as archive:
        archive.extractall(filter="data")
    first, second = (evaluate_quietly("blindsight", output=output).cells[0] for output in ("first", "second"))
    assert_same_results(first, second)
    assert list(first.notes) == [UNRECORDED_STATE_NOTE]
    stored = metacog.Results("blindsight").cells[0].metrics["accuracy"]
    assert first.metrics["accuracy"].mean() == pytest.approx(stored.mean(), abs=0.15)
    noisy = evaluate_quietly("blindsight", {"model.noise": 1}).cells[0]
    assert (noisy.metrics["accuracy"] < first.metrics["accuracy"]).all()
