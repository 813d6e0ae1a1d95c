import ast
import sys
import types
from importlib.util import spec_from_file_location
from pathlib import Path

import gymnasium
import pytest
from helpers import run_quietly

import metacog
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.runner.fingerprint import compute_hash, fingerprint_cell
from metacog.runner.syntax import dump_tree

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")

SOURCE = '''
import functools, gymnasium, torch
from gymnasium.envs.classic_control import CartPoleEnv
from metacog.components import Cascade
from shared_lab import scale
ACTIVATION = torch.tanh
OFFSETS = torch.tensor([0.125])
γ = functools.partial(torch.clamp, min=-7)
def blend(a, b, gain=0.5):
    """Interpolates."""
    return a + gain * (b - a)
class Own(Cascade):
    """A cascade."""
    power: int = 1
    def update(self, activation, drive):
        return γ(ACTIVATION(scale(blend(activation, drive)))) ** self.power + OFFSETS
class Pole(CartPoleEnv):
    def step(self, action):
        return super().step(action % 2)
gymnasium.register("Own-v0", Pole, max_episode_steps=5)
'''
HARMLESS_EDITS = [
    ("Interpolates.", "Blends."),
    ('    """A cascade."""\n', ""),
    ("(b - a)", "(\n        b - a  # a comment\n    )"),
    ("class Pole", "import os\nclass Unused(Cascade): pass\nclass Pole"),
]
EDITS = [
    ("torch.tanh", "torch.relu"),
    ("0.125", "0.25"),
    ("min=-7", "min=-8"),
    ("gain=0.5", "gain=0.6"),
    ("b - a", "b + a"),
    ("int = 1", "int = 3"),
    ("% 2", "% 1"),
    ("steps=5", "steps=6"),
]


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("module", ["own_lab", "__main__"])
def test_only_edits_that_can_change_results_change_the_hashes(working_directory, monkeypatch, module):
    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", gymnasium.spec("CartPole-v1"))
    monkeypatch.delitem(sys.modules, "shared_lab", raising=False)
    Path("shared_lab.py").write_text("def scale(x): return 2 * x")

    def hash_source(source):
        # Like a notebook's cells, each version of __main__ has its own name in linecache.
        path = working_directory / (f"cell_{compute_hash(source)}.py" if module == "__main__" else f"{module}.py")
        path.write_text(source)
        namespace = types.ModuleType(module)
        namespace.__spec__ = spec_from_file_location(module, path)
        monkeypatch.setitem(sys.modules, module, namespace)
        exec(compile(source, path, "exec"), vars(namespace))
        (cell,) = Recipe(read_config("cartpole", {"model.env": "Own-v0", "model.cascade": f"{module}.Own"})).cells
        hashes = fingerprint_cell(cell).hashes
        assert namespace.Own.__annotations__ == {"power": int}
        assert fingerprint_cell(cell).hashes == hashes
        return hashes

    original = hash_source(SOURCE)
    assert [edit for edit in HARMLESS_EDITS if hash_source(SOURCE.replace(*edit)) != original] == []
    assert [edit for edit in EDITS if hash_source(SOURCE.replace(*edit)) == original] == []
    Path("shared_lab.py").write_text("def scale(x): return 3 * x")
    assert hash_source(SOURCE) != original


def test_the_dump_has_no_field_that_depends_on_the_python_version():
    assert dump_tree(ast.parse("import a\ndef f():\n    'doc'\n    return 0").body) == (
        "Import(names=[alias(name=['a'])]),FunctionDef(args=[arguments()],body=[Return(value=[0])],name=['f'])"
    )


def test_a_run_gains_a_class_of_the_same_module_but_refuses_an_edit(write_user_module, tiny_overrides):
    source = "RATE = 0.5\nclass First(Cascade):\n    def update(self, old, new): return RATE * new\n"
    module, overrides = write_user_module(source), tiny_overrides | {"seeds": 2}
    run_quietly(overrides | {"model.cascade": f"{module}.First"})
    write_user_module(source := f"{source}class Second(Cascade): pass\n", module)
    overrides["sweep.model.cascade"] = [f"{module}.First", f"{module}.Second"]
    assert len(run_quietly(overrides).cells) == 2
    write_user_module(source.replace("0.5", "0.6"), module)
    with pytest.raises(metacog.RecipeError, match=f"the code of {module} has changed"):
        run_quietly(overrides)
