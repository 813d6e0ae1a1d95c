"""Which of a cell's settings take effect, so that cells which train the same algorithm can be recognised."""

import json
from typing import Any

from metacog.components import Cascade, SecondOrderWager
from metacog.components.settings import SETTINGS
from metacog.config import trees
from metacog.config.classes import get_arguments
from metacog.config.object_spec import ObjectSpec
from metacog.config.resolved import Cell
from metacog.task import Task

from .fingerprint import compute_hash

SWITCHED_CLASSES = (Cascade, SecondOrderWager)  # by a task's `setting`


def find_inactive_keys(cell: Cell, task: Task) -> list[str]:
    """The keys of the components that `task` lacks because of its `setting`, or that are equivalent to none."""
    if "setting" not in get_arguments(cell.model.cls):
        return []
    switches = SETTINGS.get(task.get_equivalent_settings().get("setting", 6), SETTINGS[6])
    wagers = [module for module in task.modules() if isinstance(module, SecondOrderWager)]
    cascades = {module for module in task.modules() if isinstance(module, Cascade)}
    wager_cascades = cascades.intersection(module for wager in wagers for module in wager.modules())
    is_active = {
        "model.cascade": cascades - wager_cascades and switches.first_cascade,
        "model.wager.cascade": wager_cascades and switches.second_cascade,
        "model.wager": wagers,
    }
    return [key for key in is_active if not is_active[key]]


def find_unused_classes(cell: Cell, task: Task) -> set[type]:
    """The user's cascades and wagers that `cell` names and its `setting` disables."""
    if "setting" not in get_arguments(cell.model.cls):
        return set()
    subclasses = {cls for cls in cell.model.iter_classes() if issubclass(cls, SWITCHED_CLASSES)}
    return subclasses.difference(SWITCHED_CLASSES, map(type, task.modules()))


def describe_arguments(value: Any) -> Any:
    """`value` as plain data, without the arguments that are None by default and left so."""
    if isinstance(value, list):
        return list(map(describe_arguments, value))
    if not isinstance(value, ObjectSpec):
        return value
    arguments, tree = get_arguments(value.cls), value.to_tree()
    return {
        name: describe_arguments(item) if isinstance(item := value.values.get(name), ObjectSpec | list) else tree[name]
        for name in tree
        if tree[name] is not None or arguments[name].default is not None
    }


def hash_algorithm(cell: Cell, task: Task) -> str:
    """Equal for cells whose settings differ only in ways that have no effect on training."""
    model = trees.merge_trees(describe_arguments(cell.model), task.get_equivalent_settings())
    settings = {"model": model, "trainer": describe_arguments(cell.trainer) | {"class_path": None}}
    for key in [*(inactive_keys := find_inactive_keys(cell, task)), "trainer.accelerator", "trainer.devices"]:
        settings = trees.replace_value(settings, key, trees.MISSING)
    return compute_hash(json.dumps([settings, inactive_keys, cell.rank_count], sort_keys=True, default=str))
