"""Constructor arguments as plain data that loads with `weights_only=True`, and back.

An object in a slot becomes a tree with a `class_path`, as in a recipe. A value that cannot be rebuilt exactly becomes
a marker that names its type.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from metacog import randomness

from .classes import Argument, Slot, get_arguments
from .imports import import_class
from .object_spec import ObjectSpec, check_value, convert_to_json
from .trees import Tree, get_class_path

SCALAR_TYPES = (NoneType, bool, int, float, str)
UNSAVED_KEY = "unsaved_object"
FORM_KEY = "saved_as"
"""Holds "path", "factory" or "instance", where the argument's annotation does not tell."""

UNANNOTATED = Argument()


def serialize_arguments(cls: type, values: Mapping[str, Any]) -> Tree:
    """The `values` of the arguments of `cls` as plain data. Values that are already serialized are unchanged.

    Example:
        >>> from metacog.components import Cascade, SecondOrderWager
        >>> serialize_arguments(SecondOrderWager, {"cascade": Cascade(ticks=4)})["cascade"]
        {'class_path': 'metacog.components.Cascade', 'ticks': 4, 'rate': 0.25, 'start': 'first'}
        >>> serialize_arguments(SecondOrderWager, {"cascade": lambda module, x: x})
        {'cascade': {'unsaved_object': 'function'}}
    """
    return {name: serialize_value(value, get_arguments(cls).get(name, UNANNOTATED)) for name, value in values.items()}


def deserialize_arguments(cls: type, tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The inverse of `serialize_arguments`, for a `tree` without markers. Error messages start with `prefix`."""
    values = {name: value for name, value in tree.items() if name != "dict_kwargs"}
    return tree.get("dict_kwargs", {}) | {
        name: deserialize_value(value, get_arguments(cls).get(name, UNANNOTATED), prefix + name)
        for name, value in values.items()
    }


def mark_unsaved(value: Any) -> Tree:
    return {UNSAVED_KEY: value.__qualname__ if isinstance(value, type) else type(value).__name__}


def find_unsaved(data: Any) -> str | None:
    """The type named by the first marker in serialized `data`, if there is one."""
    if isinstance(data, dict):
        return data.get(UNSAVED_KEY) or find_unsaved(list(data.values()))
    return next(filter(None, map(find_unsaved, data)), None) if isinstance(data, list | tuple) else None


def serialize_value(value: Any, argument: Argument) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    item_argument = argument if argument.slot else UNANNOTATED
    if type(value) in SCALAR_TYPES:
        return value
    if type(value) in (list, tuple):
        return type(value)(serialize_value(item, item_argument) for item in value)
    if type(value) is dict and all(type(key) in SCALAR_TYPES for key in value):
        return {key: serialize_value(item, UNANNOTATED) for key, item in value.items()}
    with suppress(Exception):  # a user's constructor may raise anything when it is given its own attributes
        if isinstance(value, type | partial | nn.Module | Dataset):
            return serialize_object(value, argument)
        if argument.annotation is not Any and are_equivalent(restore_type(convert_to_json(value), argument), value):
            return convert_to_json(value)
    return {FORM_KEY: "path", "path": str(value)} if isinstance(value, Path) else mark_unsaved(value)


def serialize_object(value: Any, argument: Argument) -> Tree:
    """A class, a partial or an instance as a tree. An instance is rebuilt from the tree, and compared with it."""
    cls: Any
    slot, is_factory = argument.slot, isinstance(value, type | partial)
    if isinstance(value, partial):
        spec = getattr(value.func, "__self__", None)
        cls, values = spec.cls if isinstance(spec, ObjectSpec) else value.func, value.keywords
    elif is_factory:
        cls, values = value, {}
    else:
        cls = type(value)
        values = {name: getattr(value, name) for name in get_arguments(cls) if hasattr(value, name)}
    path, tree = get_class_path(cls), serialize_arguments(cls, values)
    has_positional_arguments = isinstance(value, partial) and value.args
    is_user_dataset = isinstance(value, Dataset) and not path.startswith("metacog.")  # too costly to construct again
    if (
        has_positional_arguments
        or is_user_dataset
        or import_class(path, slot.kind if slot else nn.Module, "") is not cls
    ):
        return mark_unsaved(value)
    tree = {"class_path": path} | {name: item for name, item in tree.items() if is_factory or not find_unsaved(item)}
    if not slot or slot.is_factory != is_factory:
        tree[FORM_KEY] = "factory" if is_factory else "instance"
    if is_factory:
        return tree
    with randomness.use_seed(0):
        return tree if are_equivalent(deserialize_value(tree, argument, ""), value) else mark_unsaved(value)


def deserialize_value(data: Any, argument: Argument, key: str) -> Any:
    item_argument = argument if argument.slot else UNANNOTATED
    if isinstance(data, list | tuple):
        data = type(data)(deserialize_value(item, item_argument, key) for item in data)
    elif isinstance(data, dict) and data.get(FORM_KEY) == "path":
        return Path(data["path"])
    elif isinstance(data, dict) and "class_path" in data and (argument.slot or FORM_KEY in data):
        return deserialize_object(dict(data), argument.slot or Slot(nn.Module), key)
    elif isinstance(data, dict):
        data = {name: deserialize_value(item, UNANNOTATED, key) for name, item in data.items()}
    return restore_type(data, argument)


def deserialize_object(tree: Tree, slot: Slot, key: str) -> Any:
    """Only the saved arguments are passed, since a task may treat an omitted argument differently from None."""
    cls, form = import_class(tree.pop("class_path"), slot.kind, key), tree.pop(FORM_KEY, None)
    values = deserialize_arguments(cls, tree, f"{key}.")
    if form == "factory":
        return partial(cls, **values) if values else cls
    return ObjectSpec(cls, values, slot.get_supplied_names(cls) if slot.is_factory and not form else None).build()


def restore_type(data: Any, argument: Argument) -> Any:
    """The tuple, path, enum or dataclass of the annotation, if `data` is its JSON form. Otherwise `data` itself."""
    if argument.annotation is not Any and not argument.slot:
        with suppress(Exception):  # a constructor need not keep to its annotations
            value = check_value(argument, data, "")
            if type(value) not in SCALAR_TYPES and convert_to_json(value) == data:
                return value
    return data


def get_module_state(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module`, without its mode and the values of the buffers that a checkpoint restores."""
    buffers = module._buffers.items()
    unsaved = {name: value if name in module._non_persistent_buffers_set else value is None for name, value in buffers}
    return vars(module) | {"training": None, "_buffers": unsaved}


def are_equivalent(first: Any, second: Any) -> bool:
    """Whether two objects have the same type and state, apart from the weights that a checkpoint restores."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, nn.Parameter):
        return first.requires_grad == second.requires_grad
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, nn.Module):
        return are_equivalent(get_module_state(first), get_module_state(second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equivalent(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equivalent, first, second))
    if isinstance(first, (*SCALAR_TYPES, bytes, set, frozenset, type)):
        return bool(first == second)
    for name in getattr(second, "__dict__", ()):
        getattr(first, name, None)  # evaluates the cached properties that `second` has evaluated
    return are_equivalent(first.__reduce_ex__(4), second.__reduce_ex__(4))
