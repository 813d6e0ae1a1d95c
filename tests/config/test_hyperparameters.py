import enum
import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import TensorDataset

from metacog import RecipeError, Task
from metacog.components import BoundedContext, Cascade, SecondOrderWager
from metacog.config import files
from metacog.config.object_spec import resolve_arguments
from metacog.tasks import ArtificialGrammar, Classifier, Digits, NBack

pytestmark = pytest.mark.filterwarnings("ignore:Attribute .* is an instance of `nn.Module`")


class Mode(enum.Enum):
    FAST = "fast"


@dataclass
class Window:
    start: int


class Holder(ArtificialGrammar):
    def __init__(self, value=None, path: Path = Path(), mode: Mode | None = None, window: Window | None = None, **rest):
        super().__init__(**{name: rest.pop(name) for name in ("cascade", "wager") if name in rest})
        self.value, self.path, self.mode, self.window, self.extras = value, path, mode, window, rest


class Forwarding(NBack):
    def __init__(self, *args, gain=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = gain


class Inheriting(NBack):
    pass


class Saving(NBack):
    def __init__(self, gain=1, token=None, context=None, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters(ignore="token")


class Mixin(Task):
    pass


class Mixed(Mixin, NBack):
    pass


class HiddenGain(Cascade):
    def __init__(self, gain=1.0):
        super().__init__()
        self.scale = 2 * gain


class Perceptron(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Flatten(), nn.Linear(64, width), nn.Dropout(), nn.Linear(width, 10))
        self.width = width


def create_local_class():
    class Local(nn.Tanh):
        pass

    return Local


@pytest.fixture
def save_checkpoint(tmp_path, make_trainer):
    """Saves a task's checkpoint, lets `edit` change it, and returns its path."""

    def save(task, edit=lambda checkpoint: None, directory=tmp_path / "checkpoints"):
        trainer, path = make_trainer(), directory / "task.ckpt"
        trainer.strategy.connect(task)
        trainer.save_checkpoint(path)
        edit(checkpoint := torch.load(path, weights_only=True))
        torch.save(checkpoint, path)
        return path

    return save


def test_arguments_components_and_weights_round_trip(save_checkpoint):
    wager = partial(SecondOrderWager, hidden=5, cascade=Cascade(ticks=3))
    task = NBack(3, context=BoundedContext(radius=2), wager=wager, cascade=Cascade(4, start="rest"))
    loaded = NBack.load_from_checkpoint(save_checkpoint(task))
    assert (loaded.n, loaded.context.radius, loaded.wager.cascade.ticks) == (3, 2, 3)
    assert loaded.component_config.cascade.start == "rest"
    assert loaded.hparams == task.hparams
    assert all(map(torch.equal, loaded.parameters(), task.parameters()))
    assert NBack.load_from_checkpoint(io.BytesIO(save_checkpoint(loaded).read_bytes()), n=1).n == 1


@pytest.mark.parametrize(
    ("wager", "has_cascade"), [(SecondOrderWager, True), (partial(SecondOrderWager, cascade=None), False)]
)
def test_an_omitted_argument_and_none_stay_distinct(save_checkpoint, wager, has_cascade):
    loaded = ArtificialGrammar.load_from_checkpoint(save_checkpoint(ArtificialGrammar(wager=wager)))
    assert (loaded.wager.cascade is not None) == has_cascade


@pytest.mark.parametrize(
    "value",
    [(1, (2.5, "a")), [Path("a/b")], {"rate": float("inf"), 3: None}, np.float32(0.5), np.int64(3), nn.Tanh, "Cascade"],
    ids=repr,
)
def test_an_unannotated_value_round_trips(save_checkpoint, value):
    assert Holder.load_from_checkpoint(save_checkpoint(Holder(value))).value == value


def test_annotated_types_and_unannotated_modules_round_trip(save_checkpoint):
    task = Holder([nn.Linear(2, 3, bias=False), partial(nn.Dropout, p=0.3)], Path("data"), Mode.FAST, Window(4))
    loaded = Holder.load_from_checkpoint(save_checkpoint(task))
    assert (loaded.path, loaded.mode, loaded.window) == (Path("data"), Mode.FAST, Window(4))
    assert (repr(loaded.value[0]), loaded.value[1]().p) == (repr(task.value[0]), 0.3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("value", lambda x: x),
        ("value", nn.Sequential(nn.Tanh())),
        ("value", TensorDataset(torch.zeros(2))),
        ("value", create_local_class()),
        ("value", {"nested": [np.zeros(2)]}),
        ("value", partial(nn.Linear, 3)),
        ("cascade", HiddenGain(gain=3.0)),
        ("wager", lambda size: SecondOrderWager(size)),
        ("wager", partial(SecondOrderWager, cascade=HiddenGain(gain=3.0))),
    ],
)
def test_loading_asks_by_name_for_an_argument_that_cannot_be_described(save_checkpoint, name, value):
    path = save_checkpoint(Holder(**{name: value}, path=Path("kept")))
    with pytest.raises(ValueError, match=f"does not hold {name} "):
        Holder.load_from_checkpoint(path)
    assert Holder.load_from_checkpoint(path, **{name: value}).path == Path("kept")


@pytest.mark.parametrize("cls", [Forwarding, Inheriting, Mixed])
def test_a_subclass_round_trips_with_positional_and_keyword_arguments(save_checkpoint, cls):
    for task in (cls(3, 7), cls(n=3, updates=7)):
        loaded = cls.load_from_checkpoint(save_checkpoint(task))
        assert (type(loaded), loaded.n, loaded.steps) == (cls, 3, 7)


def test_a_subclass_may_call_save_hyperparameters(save_checkpoint):
    task = Saving(2, token="private", context=BoundedContext(), n=3)
    assert (task.hparams.gain, task.hparams.n, type(task.hparams.context)) == (2, 3, BoundedContext)
    task.hparams.gain = 5
    path = save_checkpoint(task)
    assert b"private" not in path.read_bytes()
    with pytest.raises(ValueError, match="does not hold token"):
        Saving.load_from_checkpoint(path)
    loaded = Saving.load_from_checkpoint(path, token="private")
    assert (loaded.hparams.gain, loaded.n, type(loaded.hparams.context)) == (5, 3, BoundedContext)


def test_a_checkpoint_without_hyperparameters_needs_explicit_arguments(save_checkpoint):
    path = save_checkpoint(NBack(n=3), lambda checkpoint: checkpoint.pop("hyper_parameters"))
    with pytest.raises(ValueError, match="has no hyperparameters"):
        NBack.load_from_checkpoint(path)
    assert NBack.load_from_checkpoint(path, n=3).n == 3


def test_a_classifier_round_trips_with_its_network_and_a_shipped_dataset(save_checkpoint):
    task = Classifier(Perceptron(width=5), Digits())
    loaded = Classifier.load_from_checkpoint(save_checkpoint(task))
    assert loaded.hparams.network == {"class_path": f"{__name__}.Perceptron", "width": 5}
    assert all(map(torch.equal, loaded.parameters(), task.parameters()))


def test_a_cohort_loads_as_a_cohort(save_checkpoint):
    cohort = ArtificialGrammar.stack([ArtificialGrammar(hidden=7) for _ in range(3)])
    loaded = ArtificialGrammar.load_from_checkpoint(save_checkpoint(cohort))
    assert loaded.seed_count == 3
    assert all(map(torch.equal, loaded.parameters(), cohort.parameters()))


def test_a_recipes_settings_round_trip_with_their_dict_kwargs(save_checkpoint):
    spec = resolve_arguments(Holder, {"path": "data", "dict_kwargs": {"colour": "red"}}, "model")
    task = spec.build()
    task.constructor_arguments = spec.serialize_values()
    loaded = Holder.load_from_checkpoint(save_checkpoint(task))
    assert (loaded.path, loaded.extras) == (Path("data"), {"colour": "red"})


def set_cascade(class_path):
    return lambda checkpoint: checkpoint["hyper_parameters"].update(cascade={"class_path": class_path})


@pytest.mark.parametrize("class_path", ["collections.Counter", "torch.nn.Tanh"])
def test_a_checkpoint_builds_only_the_slots_kind(save_checkpoint, class_path):
    with pytest.raises(RecipeError, match=f"cascade: {class_path} is not a subclass of Cascade"):
        NBack.load_from_checkpoint(save_checkpoint(NBack(), set_cascade(class_path)))


def test_no_module_is_imported_from_a_checkpoints_directory(save_checkpoint, working_directory, write_user_module):
    module = write_user_module("open('executed', 'w').close()\nclass Mine(Cascade): pass")
    edit = set_cascade(f"{module}.Mine")
    with pytest.raises(RecipeError, match="never imported"):
        Holder.load_from_checkpoint(save_checkpoint(Holder(), edit, working_directory))
    assert not (working_directory / "executed").exists()
    loaded = Holder.load_from_checkpoint(save_checkpoint(Holder(), edit))
    assert type(loaded.component_config.cascade).__name__ == "Mine"


def test_a_csv_logger_writes_the_values_as_plain_yaml(tmp_path, make_trainer):
    task = ArtificialGrammar(pretrain_epochs=0, epochs=1, hidden=np.int64(7), cascade=Cascade(ticks=2))
    trainer = make_trainer(logger=CSVLogger(tmp_path, name="", version=""))
    trainer.fit(task)
    logged = files.read_yaml(tmp_path / "hparams.yaml")
    assert (logged["hidden"], logged["cascade"]["ticks"], logged["setting"]) == (7, 2, 6)
    trainer.save_checkpoint(tmp_path / "task.ckpt")
    loaded = ArtificialGrammar.load_from_checkpoint(tmp_path / "task.ckpt", hparams_file=tmp_path / "hparams.yaml")
    assert loaded.hparams == task.hparams


def test_serializing_draws_no_random_numbers():
    task = Holder(nn.Linear(2, 2))
    state = torch.get_rng_state()
    assert task.hparams.value["in_features"] == 2
    assert torch.equal(torch.get_rng_state(), state)
