import sys

import pytest
import torch

import metacog
from metacog.components import Cascade
from metacog.meltingpot_setup import FIRST_UNSUPPORTED_PYTHON, describe_missing_simulator
from metacog.tasks import MultiAgent


@pytest.fixture
def small_arguments():
    sizes = {"frames": 160, "episode_length": 40, "rollout": 20, "sequence": 5, "hidden": 16}
    return sizes | {"env": "games.Recall", "epochs": 2, "minibatches": 3, "episodes": 3, "simulators": 1}


@pytest.fixture
def make_agent(small_arguments):
    def create_agent(**arguments):
        torch.manual_seed(0)
        return MultiAgent(**small_arguments | {"cascade": Cascade(ticks=3)} | arguments)

    return create_agent


@pytest.fixture
def run_recipe(small_arguments, working_directory, skip_report_page):
    def run_small_recipe(overrides=None, recipe="marl", **options):
        sizes = {"seeds": 1} | {f"model.{name}": value for name, value in small_arguments.items()}
        return metacog.run(recipe, sizes | (overrides or {}), quiet=True, **options)

    return run_small_recipe


@pytest.fixture
def require_meltingpot():
    """Skips only on a Python for which Melting Pot has no build. Elsewhere, its absence is a failure."""
    if sys.version_info >= FIRST_UNSUPPORTED_PYTHON and (reason := describe_missing_simulator()):
        pytest.skip(reason)
