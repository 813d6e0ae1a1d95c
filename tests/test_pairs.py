"""Every task with every component: a subclass's override changes the task's result."""

from functools import cache

import pytest
import torch

import metacog
from metacog.components import Cascade, EpisodicStore, SecondOrderWager, TeacherDistiller
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe

AGENT = {"frames": 400, "warm_up": 200, "episodes": 2, "episode_cap": 10, "setting": 4, "hidden": 16}
PPO = {"frames": 40, "rollout": 20, "episode_length": 20, "sequence": 5, "minibatches": 2, "episodes": 1}
CONTINUAL = {"envs": ["breakout", "asterix"], "review": 8, "evaluation_frames": 1, "evaluations": 1, "keep": "novel"}
WAGER_AND_CASCADE = {"wager": "SecondOrderWager", "cascade": {"ticks": 3}}
TASKS = {
    "agl_low": {"pretrain_epochs": 3},
    "blindsight": {"epochs": 3, "patterns": 10},
    "digits": {"updates": 3, "wager_updates": 3, "hidden": 16},
    "sarl": AGENT,
    "continual": AGENT | CONTINUAL | {"store": {"capacity": 40}},
    "marl": PPO | {"env": "games.Recall", "setting": 4, "hidden": 16, "simulators": 1, "cascade": {"ticks": 3}},
    "nback": WAGER_AND_CASCADE | {"n": 2, "updates": 3, "test_episodes": 5},
    "discrimination": {"updates": 3, "test_trial_count": 50, "cascade": {"ticks": 3}},
    "self_model": WAGER_AND_CASCADE | {"updates": 3, "events": 2, "agents": 2, "plans": 16},
    "user": WAGER_AND_CASCADE,
}
USER_RECIPE = "model: {class_path: test_task.Copy, init_args: {steps: 3}}"


class HalvedCascade(Cascade):
    def update(self, activation, drive):
        return super().update(activation, drive) / 2


class SquaredWager(SecondOrderWager):
    def compare(self, inputs, outputs):
        return (inputs - outputs).square()


class AbsoluteDistiller(TeacherDistiller):
    def feature_distance(self, student_features, teacher_features):
        return 100 * (student_features - teacher_features).abs().mean()


class HalfKeyStore(EpisodicStore):
    def score(self, queries, keys):
        return super().score(queries[:, 1::2], keys[:, 1::2])


SUBCLASSES = {"cascade": HalvedCascade, "wager": SquaredWager, "distiller": AbsoluteDistiller, "store": HalfKeyStore}


@pytest.fixture(scope="module")
def read_recipe(tmp_path_factory):
    """Returns a function that gives a task's recipe and overrides, with a teacher's run if there is a distiller."""
    directory = tmp_path_factory.mktemp("pairs")
    (directory / "user.yaml").write_text(USER_RECIPE)

    @cache
    def train_teacher(name):
        recipe, overrides = create_recipe(name, {})
        return str(metacog.run(recipe, overrides | {"seeds": 1, "cohort": 1}, directory / name, quiet=True).path)

    def create_recipe(name, components):
        overrides = {"model": TASKS[name]} | {f"model.{key}.class_path": cls for key, cls in components.items()}
        overrides["model"] = {
            key: value for key, value in TASKS[name].items() if key not in components or type(value) is dict
        }
        if "distiller" in components and name != "continual":
            overrides["model.init_from"] = train_teacher(name)
        return directory / "user.yaml" if name == "user" else name, overrides

    return create_recipe


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize("key", SUBCLASSES)
@pytest.mark.parametrize("name", TASKS)
def test_an_override_changes_the_result(name, key, read_recipe, make_trainer, monkeypatch):
    monkeypatch.setattr("metacog.tasks.self_model.protocol.REVERSAL_EVENTS", 1)

    def compute_wagers(cls):
        (cell,) = Recipe(read_config(*read_recipe(name, {key: cls}))).cells
        metacog.randomness.seed_all(0)
        make_trainer().fit(task := cell.model.build())
        task.evaluate()
        slow_weights = task.policy_network.parameters() if (name, key) == ("continual", "store") else []
        return torch.cat([value.detach().flatten() for value in (task.trials["log_odds"], *slow_weights)])

    stock, overridden = map(compute_wagers, (SUBCLASSES[key].__base__, SUBCLASSES[key]))
    assert stock.isfinite().all()
    assert not torch.equal(stock, overridden)


@pytest.mark.parametrize(("key", "setting"), [("cascade", 3), ("wager.cascade", 4), ("wager", 2)])
def test_a_class_that_every_cell_switches_off_is_refused(key, setting, run_invalid_recipe):
    cls = SUBCLASSES[key.split(".")[-1]]
    options = f"--model.{key} {__name__}.{cls.__name__} --model.setting {setting}"
    assert "would never run" in run_invalid_recipe("digits", options)
