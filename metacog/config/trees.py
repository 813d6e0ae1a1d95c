"""Settings as nested dictionaries, in which a class's arguments are siblings of its `class_path`."""

import sys
from collections.abc import Mapping
from functools import partial, reduce
from itertools import count
from typing import Any

from metacog.errors import RecipeError

Tree = dict[str, Any]

MISSING: Any = object()
MAX_VALUE_COUNT, MAX_DEPTH = 100_000, 30


def get_class_path(cls: type) -> str:
    """The shortest path by which `cls` can be imported."""
    if "." in cls.__qualname__:
        raise RecipeError(f"{cls.__qualname__} must be defined at the top level of a module, script or notebook.")
    parts = cls.__module__.split(".")
    modules = (".".join(parts[:end]) for end in range(1, len(parts)))
    exporting = (name for name in modules if getattr(sys.modules.get(name), cls.__name__, None) is cls)
    return f"{next(exporting, cls.__module__)}.{cls.__name__}"


def normalize_tree(tree: Any) -> Any:
    """Remove the `init_args` levels, and convert classes, partials and arrays to plain data."""
    visit_counter = count()

    def visit_value(value: Any, path: tuple[object, ...]) -> Any:
        if next(visit_counter) > MAX_VALUE_COUNT or len(path) > MAX_DEPTH:
            raise RecipeError(f"A recipe may hold {MAX_VALUE_COUNT:,} values, nested at most {MAX_DEPTH} deep.")
        if isinstance(value, type):
            return get_class_path(value)
        if isinstance(value, partial) and not value.args:
            value = {"class_path": value.func, **value.keywords}
        if isinstance(value, Mapping):
            subtree = {key: visit_value(item, (*path, key)) for key, item in value.items()}
            arguments, key = subtree.pop("init_args", None), ".".join(map(str, path))
            if not isinstance(arguments, dict | None):
                raise RecipeError(f"{key}.init_args: must be a mapping, not {arguments!r:.80}.")
            return merge_disjoint(subtree, arguments, key) if arguments else subtree
        if isinstance(value, list | tuple | range):
            return [visit_value(item, (*path, index)) for index, item in enumerate(value)]
        return value.tolist() if hasattr(value, "tolist") else value

    return visit_value(tree, ())


def restore_init_args(value: Any) -> Any:
    """The inverse of `normalize_tree`: each class's arguments go under `init_args`."""
    if isinstance(value, list):
        return [restore_init_args(item) for item in value]
    if not isinstance(value, dict):
        return value
    tree = {key: restore_init_args(item) for key, item in value.items()}
    if "class_path" not in tree:
        return tree
    return {"class_path": tree.pop("class_path")} | ({"init_args": tree} if tree else {})


def split_key(key: object) -> list[str]:
    """The parts of a dotted key, without `init_args`."""
    return [part for part in str(key).split(".") if part != "init_args"] or [str(key)]


def nest_value(key: object, value: Any) -> Tree:
    """The tree that has only `value`, at the dotted `key`."""
    return reduce(lambda inner, part: {part: inner}, reversed(split_key(key)), value)


def is_null(value: Any) -> bool:
    """Whether `value` empties a slot."""
    return value is None or value is False


def merge_trees(old: Any, new: Any, keeps_null: bool = False) -> Any:
    """`new` on top of `old`. A string that meets a dictionary is its `class_path`, so the arguments are kept.

    With `keeps_null`, a slot that is null in `old` stays null where `new` has arguments for it.
    """
    if isinstance(old, dict) and isinstance(new, str):
        return old | {"class_path": new}
    if isinstance(old, str) and isinstance(new, dict):
        return {"class_path": old} | new
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merge_trees(old.get(key, MISSING), value, keeps_null) for key, value in new.items()}
    return old if keeps_null and is_null(old) and isinstance(new, dict) else new


def merge_disjoint(first: Any, second: Any, key: str = "") -> Tree:
    """Merge two parts of one layer, at `key`. Neither has precedence, so a key that both set is refused."""
    if isinstance(first, str) != isinstance(second, str):
        first, second = ({"class_path": part} if isinstance(part, str) else part for part in (first, second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise RecipeError(f"{key}: is given twice, as {first!r:.60} and as {second!r:.60}.")
    return first | {
        name: merge_disjoint(first[name], value, f"{key}.{name}".lstrip(".")) if name in first else value
        for name, value in second.items()
    }


def get_value(tree: Any, key: str) -> Any:
    """The value at the dotted `key`, or MISSING."""
    for part in split_key(key):
        tree = tree.get(part, MISSING) if isinstance(tree, dict) else MISSING
    return tree


def replace_value(tree: Tree, key: str, value: Any) -> Tree:
    """A copy of `tree` with `value` at the dotted `key`, or without that key if `value` is MISSING."""
    first, _, rest = key.partition(".")
    if rest:
        subtree = tree.get(first, MISSING)
        value = replace_value(subtree, rest, value) if isinstance(subtree, dict) else subtree
    return {name: item for name, item in (tree | {first: value}).items() if item is not MISSING}


def flatten_tree(tree: Tree, prefix: str = "") -> Tree:
    """Every leaf of `tree` by its dotted key."""
    leaves: Tree = {}
    for key, value in tree.items():
        leaves |= flatten_tree(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return leaves
