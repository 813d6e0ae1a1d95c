"""Which differences from the settings of training are test conditions."""

from collections.abc import Iterator
from typing import Any

from metacog.config.object_spec import ObjectSpec, convert_to_json
from metacog.config.trainer import TrainerOptions

EXECUTION_KEYS = ("trainer.accelerator", "trainer.devices", "trainer.logger", "trainer.callbacks")
"""These may change, and need not affect the results."""


def get_test_conditions(cls: type) -> list[str]:
    """The `test_conditions` of `cls` and of its base classes.

    Example:
        >>> from metacog.components import BoundedContext
        >>> get_test_conditions(BoundedContext)
        ['slowest', 'radius', 'noise', 'step', 'start']
    """
    if cls is TrainerOptions:
        return ["precision"]
    declared = (vars(base).get("test_conditions", ()) for base in cls.__mro__)
    return list(dict.fromkeys(name for names in declared for name in ([names] if isinstance(names, str) else names)))


def iter_condition_keys(spec: Any, key: str) -> Iterator[str]:
    """The dotted key of each test condition of `spec`, which is at `key`, and of its components."""
    if isinstance(spec, ObjectSpec):
        yield from (f"{key}.{name}" for name in get_test_conditions(spec.cls))
        for name, value in spec.values.items():
            yield from iter_condition_keys(value, f"{key}.{name}")


def iter_changes(old: Any, new: Any, key: str, is_condition: bool = False) -> Iterator[tuple[str, bool]]:
    """Each dotted key at which `new` differs from `old`, and whether it is a test condition.

    Emptying a slot never is: without its `test_data`, a task would be tested on examples that it was trained on.
    """
    if isinstance(old, ObjectSpec) and isinstance(new, ObjectSpec) and old.cls is new.cls:
        conditions = get_test_conditions(old.cls)
        for name in old.values | new.values:
            values = old.values.get(name), new.values.get(name)
            yield from iter_changes(*values, f"{key}.{name}", is_condition or name in conditions)
    elif convert_to_json(old) != convert_to_json(new) and key not in EXECUTION_KEYS:
        yield key, is_condition and not (isinstance(old, ObjectSpec) and new is None)
