"""`defaults_of_format: 1`. format1_defaults.json has each task's settings under commit 61d8c67, with none given."""

import json
from pathlib import Path

import pytest
import torch
from data.write_format1 import AGENT, RUNS
from lightning import Trainer
from task_subclasses import FixedAgent, ForwardingClassifier

import metacog
from metacog.cli import main
from metacog.config.classes import Slot, get_arguments
from metacog.config.format1_defaults import FORMAT_1_DEFAULTS
from metacog.config.object_spec import convert_to_json, describe_default, is_plain, resolve_slot
from metacog.config.serialization import are_equivalent
from metacog.config.trees import flatten_tree, get_class_path
from metacog.storage.migration import UNCHANGED_TASKS
from metacog.task import Task
from metacog.tasks import MultiAgent, SingleAgent

RELEASED_DEFAULTS = json.loads((Path(__file__).parents[1] / "data/format1_defaults.json").read_text())


@pytest.fixture
def copy_subclass_run(copy_format1_run):
    """Copies a run, with the settings that format 1 stored for the subclass `class_name` and the arguments `names`."""

    def copy_run(name, class_name, names):
        path = copy_format1_run(name) / "run.json"
        settings = (manifest := json.loads(path.read_text()))["cells"][0]["settings"]
        arguments = {key: value for key, value in settings["model"].items() if names is None or key in names}
        settings["model"] = arguments | {"class_path": f"task_subclasses.{class_name}"}
        path.write_text(json.dumps(manifest))
        return path.parent

    return copy_run


def list_given_names(name):
    return [key.partition(".")[0] for key in RUNS[name][2]]


def get_plain_attributes(task):
    return {name: value for name, value in vars(task).items() if is_plain(value)}


@pytest.mark.parametrize("released", RELEASED_DEFAULTS, ids=lambda tree: tree["class_path"])
def test_every_released_default_is_kept_or_in_the_table(released):
    cls = resolve_slot(Slot(Task), released["class_path"], "model").cls
    current = {"class_path": get_class_path(cls)}
    for name, argument in get_arguments(cls).items():
        if name in released:
            value = argument.format_1_default
            value = resolve_slot(argument.slot, describe_default(value), name) if argument.slot else value
            current[name] = convert_to_json(value)
    expected = {key: value for key, value in flatten_tree(released).items() if key != "wager.cascade" or value}
    assert {key: flatten_tree(current).get(key) for key in expected} == expected
    has_entry = any(base.__name__ in FORMAT_1_DEFAULTS for base in cls.__mro__)
    assert has_entry != (released["class_path"] in UNCHANGED_TASKS)


@pytest.mark.parametrize(
    ("name", "class_name", "names"),
    [
        ("sarl", "ForwardingAgent", list_given_names("sarl")),
        ("sarl", "FixedAgent", []),
        ("continual", "PositionalContinual", list_given_names("continual")),
        ("continual", "InheritingContinual", None),
        ("marl", "ForwardingTeam", list_given_names("marl")),
        ("digits", "ForwardingClassifier", ["noise", *list_given_names("digits")]),
    ],
)
def test_a_subclass_loads_as_its_base_class_does(name, class_name, names, copy_subclass_run, format1_root):
    task, expected = metacog.load(copy_subclass_run(name, class_name, names)), metacog.load(format1_root / name)
    assert type(task).__name__ == class_name
    assert get_plain_attributes(task) == get_plain_attributes(expected)
    assert str(task).partition("(")[2] == str(expected).partition("(")[2]
    assert are_equivalent(task.target, expected.target)


def test_a_test_and_a_checkpoint_of_a_subclass_keep_the_defaults(copy_subclass_run, skip_report_page, monkeypatch):
    monkeypatch.setattr("metacog.tasks.sarl.trials.STEP_COUNT", 20)
    run = copy_subclass_run("sarl", "FixedAgent", [])
    assert main(["play", str(run), "--frames", "2"]) == 0
    task = metacog.load(metacog.evaluate_run(run, workers=1, quiet=True).path)
    (trainer := Trainer(logger=False, accelerator="cpu")).strategy.connect(task)
    trainer.save_checkpoint("task.ckpt", weights_only=True)
    restored = FixedAgent.load_from_checkpoint("task.ckpt")
    assert restored.design == metacog.load(run).design != FixedAgent().design
    torch.testing.assert_close(restored.state_dict(), metacog.load(run).state_dict())


def test_the_defaults_reach_a_task_inside_another_and_end_with_the_constructor():
    class Host(Task):
        def __init__(self, **arguments):
            super().__init__()
            self.agent = SingleAgent(**arguments)

    assert Host(defaults_of_format=1).agent.batch_size == 64
    with pytest.raises(ValueError, match="frames"):
        Host(defaults_of_format=1, **AGENT | {"frames": 1})
    assert Host().agent.batch_size == 128
    with pytest.raises(ValueError, match="defaults_of_format: 2 is not valid"):
        Host(defaults_of_format=2)


def test_a_slot_is_completed_as_in_format_1():
    def resolve_model(cls, **arguments):
        return resolve_slot(
            Slot(Task), {"class_path": get_class_path(cls), "defaults_of_format": 1} | arguments, "model"
        )

    assert resolve_model(ForwardingClassifier, wager={"cascade": None}).to_tree()["wager"]["cascade"]["ticks"] == 50
    target = resolve_model(MultiAgent, target={"rate": 0.5}).to_tree()["target"]
    assert target == {"class_path": "metacog.components.RewardAboveAverage", "rate": 0.5}
