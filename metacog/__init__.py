"""Metacognition and memory in neural networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import RecipeError, RunError

if TYPE_CHECKING:
    from .evaluation import evaluate_run
    from .fitting import fit_run
    from .people import import_trials, read_trials
    from .runner.loading import load
    from .runner.run import run
    from .step import FirstOrderOutput
    from .storage.results import Results
    from .task import Task

__all__ = [
    "FirstOrderOutput",
    "RecipeError",
    "Results",
    "RunError",
    "Task",
    "evaluate_run",
    "fit_run",
    "import_trials",
    "load",
    "read_trials",
    "run",
]

# Imported on first use, so that `--help` and `list` do not wait for torch.
_MODULES_BY_NAME = {
    "Results": ".storage.results",
    "Task": ".task",
    "FirstOrderOutput": ".step",
    "evaluate_run": ".evaluation",
    "fit_run": ".fitting",
    "import_trials": ".people",
    "read_trials": ".people",
    "load": ".runner.loading",
    "run": ".runner.run",
}
_SUBPACKAGES = ("components", "metrics", "people", "tasks", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name in _MODULES_BY_NAME:
        return getattr(import_module(_MODULES_BY_NAME[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
