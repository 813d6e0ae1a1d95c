import subprocess
import sys
from collections.abc import Callable
from functools import partial

import pytest
from torch import nn

from metacog import RecipeError
from metacog.components import Cascade, SecondOrderWager
from metacog.config.imports import import_class, import_from_working_directory
from metacog.config.object_spec import resolve_arguments
from metacog.rl import Part

MARKS_EXECUTION = "open('executed', 'w').close()\nclass Mine(Cascade): pass\n"


class Queue(Part):
    def __init__(self, decay: float = 1.0, *, capacity: int):
        self.decay, self.capacity = decay, capacity


class PriorityQueue(Queue):
    def __init__(self, *, exponent: float = 0.5, **options):
        super().__init__(**options)
        self.exponent = exponent


class Doubled(Cascade):
    def __init__(self, gain=1):
        super().__init__()
        self.gain = 2 * gain


class Host:
    def __init__(
        self,
        queue: Callable[..., Queue] | None = None,
        reduce: Callable[..., float] = max,
        cascade: Cascade = Doubled(gain=3),
        body: nn.Module = nn.Sequential(nn.Tanh()),
        wager: Callable[[int], SecondOrderWager] = partial(SecondOrderWager, cascade=Doubled(gain=3)),
        **extras,
    ):
        self.queue, self.reduce, self.cascade, self.body, self.wager = queue, reduce, cascade, body, wager
        self.extras = extras


def build_host(**given):
    return resolve_arguments(Host, given, "model").build()


def test_a_part_takes_its_keyword_only_arguments_from_the_task_and_the_rest_from_the_recipe():
    queue = build_host(queue={"class_path": f"{__name__}.PriorityQueue", "decay": 0.9, "exponent": 1}).queue(capacity=7)
    assert (type(queue), queue.decay, queue.exponent, queue.capacity) == (PriorityQueue, 0.9, 1, 7)
    with pytest.raises(RecipeError, match=r"model\.queue\.capacity: is supplied by the task"):
        build_host(queue={"capacity": 3})


def test_a_default_whose_arguments_cannot_be_read_is_never_guessed():
    host = build_host()
    assert (host.reduce, host.cascade.gain, len(host.body), host.wager(4).cascade.gain) == (max, 6, 1, 6)
    with pytest.raises(RecipeError, match=r"model\.cascade\.class_path: is missing"):
        build_host(cascade={"ticks": 3})


def test_dict_kwargs_reach_the_constructors_kwargs():
    assert build_host(dict_kwargs={"colour": "red"}).extras == {"colour": "red"}


@pytest.mark.parametrize("quote", ["'", ""] if sys.version_info >= (3, 14) else ["'"])
def test_a_type_checking_annotation_leaves_the_other_arguments_checked(write_user_module, quote):
    module = write_user_module(f"""
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            import pandas
        class Mine(metacog.tasks.ArtificialGrammar):
            def __init__(self, table: {quote}pandas.DataFrame | None{quote} = None, gain: int = 1, **options):
                super().__init__(**options)
                self.save_hyperparameters()
    """)
    cls = import_class(f"{module}.Mine", nn.Module, "model")
    assert resolve_arguments(cls, {"gain": 2.0, "table": "any"}, "model").build().hparams.gain == 2
    with pytest.raises(RecipeError, match=r"model\.gain: 'high' is not valid"):
        resolve_arguments(cls, {"gain": "high"}, "model")


@pytest.mark.parametrize("library", ["colorsys", "minatar"])
@pytest.mark.parametrize("path_entries", [[], [""]])
def test_the_working_directory_shadows_no_library(
    working_directory, write_user_module, monkeypatch, library, path_entries
):
    monkeypatch.setattr(sys, "path", [*path_entries, *sys.path])
    monkeypatch.delitem(sys.modules, library, raising=False)
    write_user_module(MARKS_EXECUTION, name=library)
    with pytest.raises(RecipeError, match=rf"Your {library}\.py is not imported.*Rename"):
        import_class(f"{library}.Mine", Cascade, "model.cascade")
    assert not (working_directory / "executed").exists()


def test_python_dash_m_imports_no_library_from_the_working_directory(working_directory):
    (working_directory / "rich.py").write_text("raise SystemExit(9)")
    assert subprocess.run([sys.executable, "-m", "metacog", "--help"], capture_output=True).returncode == 0


def test_an_untrusted_directory_is_never_imported_from(working_directory, write_user_module):
    module = write_user_module(MARKS_EXECUTION)
    with pytest.raises(RecipeError, match="never imported"), import_from_working_directory([working_directory]):
        import_class(f"{module}.Mine", Cascade, "model.cascade")
    assert not (working_directory / "executed").exists()
    assert import_class(f"{module}.Mine", Cascade, "model.cascade").__name__ == "Mine"


def test_a_library_below_an_untrusted_directory_is_still_imported(working_directory, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with import_from_working_directory([working_directory.parents[-1]]):
        import colorsys
    assert colorsys.rgb_to_hsv(0, 0, 0) == (0, 0, 0)
