"""Refusing a misspelt name in `headline` or `published`.

A task's metrics are known only once it has been scored, and some exist only under some settings. So a name is accepted
without scoring if the source of the task, of `metacog.metrics` or of a shipped recipe produces it.
"""

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from metacog import metrics, randomness
from metacog.config.files import list_shipped_recipes
from metacog.config.imports import import_from_working_directory
from metacog.errors import RecipeError, suggest_choice
from metacog.task import Task


def get_declared_headline(cls: type[Task]) -> tuple[str, ...]:
    """The `headline` of `cls`, if the user wrote it for the `score` that `cls` has."""
    owner = next(base for base in cls.__mro__ if {"headline", "score"} & vars(base).keys())
    return () if owner.__module__.startswith("metacog.") else tuple(vars(owner).get("headline", ()))


def iter_literals(node: ast.AST) -> Iterator[str]:
    """The strings and keyword names under `node`, except those that define `headline`."""
    match node:
        case ast.Assign(targets=[ast.Name(id="headline")]) | ast.AnnAssign(target=ast.Name(id="headline")):
            return
        case ast.Constant(value=str(text)) | ast.keyword(arg=str(text)):
            yield from text.split("/")
    for child in ast.iter_child_nodes(node):
        yield from iter_literals(child)


@lru_cache(maxsize=256)
def parse_literals(source: bytes) -> frozenset[str]:
    return frozenset(iter_literals(ast.parse(source)))


def collect_known_words(cls: type[Task]) -> set[str]:
    files = set(Path(metrics.__file__).parent.glob("*.py"))
    words = {word for path in list_shipped_recipes().values() for word in re.findall(r"(\w+)[:/]", path.read_text())}
    for base in cls.__mro__[: cls.__mro__.index(Task)]:
        is_shipped = base.__module__.startswith("metacog.")
        words.update(part for name in base.__dict__.get("headline", ()) * is_shipped for part in name.split("/"))
        with suppress(TypeError, OSError, SyntaxError):
            if is_shipped:
                files.update(Path(inspect.getfile(base)).parent.glob("*.py"))
            else:
                words |= parse_literals(inspect.getsource(base).encode())
    return words.union(*(parse_literals(file.read_bytes()) for file in files))


def find_unknown_names(cls: type[Task], published: Iterable[str]) -> dict[str, str]:
    """The names that no source accounts for, each with the key that declares it: "headline" or "published"."""
    declared = dict.fromkeys(published, "published") | dict.fromkeys(get_declared_headline(cls), "headline")
    words = collect_known_words(cls) if declared else set()
    return {name: key for name, key in declared.items() if not words.issuperset(name.split("/"))}


def list_untrained_metrics(task: Task) -> set[str] | None:
    """The metrics of `task` before training, or None if it cannot be scored yet."""
    with suppress(Exception), randomness.use_seed(0), import_from_working_directory():
        return set(task.evaluate()[0])
    return None


def check_metric_names(unknown_names: dict[str, str], metric_names: Collection[str], advice: str = "") -> None:
    """Raise RecipeError for the first of `unknown_names` that is not in `metric_names`."""
    for name, key in unknown_names.items():
        if name not in metric_names:
            raise RecipeError(f"{key}: there is no metric {name}. {suggest_choice(name, sorted(metric_names))}{advice}")
