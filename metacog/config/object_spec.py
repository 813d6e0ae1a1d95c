"""Stage 3: checking a tree of settings against constructors, and building the objects that it describes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python
from torch import nn
from torch.utils.data import TensorDataset

from metacog.components import Cascade
from metacog.components.settings import Setting
from metacog.errors import RecipeError, suggest_choice

from .classes import DEFAULTS_ARGUMENT, EMPTY, KINDS, Argument, Slot, get_arguments
from .format1_defaults import DEFAULTS_KEY
from .imports import import_class
from .trees import MISSING, Tree, get_class_path, get_value, is_null, merge_trees, normalize_tree

COMPONENTS = ("cascade", "wager", "distiller", "store")


@dataclass(frozen=True)
class ObjectSpec:
    """A class and its checked arguments.

    Attributes:
        values: The arguments by name. Those of slots are `ObjectSpec`s, or lists of them.
        supplied_names: For a factory, the arguments that the task supplies. None for an instance.
    """

    cls: type
    values: dict[str, Any]
    supplied_names: tuple[str, ...] | None = None

    def build(self) -> Any:
        """A new instance or factory, whose arguments are new objects too."""
        values = {name: build_value(value) for name, value in self.values.items()}
        values |= values.pop("dict_kwargs", {})
        return self.cls(**values) if self.supplied_names is None else partial(self.call_constructor, **values)

    def call_constructor(self, /, *sizes: Any, **values: Any) -> Any:
        """Pass `sizes` by name, since a subclass may have reordered its parameters."""
        named_sizes = dict(zip(self.supplied_names or (), sizes, strict=False))
        return self.cls(*sizes[len(named_sizes) :], **named_sizes, **values)

    def serialize_values(self) -> Tree:
        """The arguments as plain data."""
        return {name: convert_to_json(value) for name, value in self.values.items()}

    def to_tree(self) -> Tree:
        return {"class_path": get_class_path(self.cls)} | self.serialize_values()

    def iter_classes(self) -> Iterator[type]:
        """This class, and those in its slots at any depth."""
        yield self.cls
        for value in self.values.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, ObjectSpec):
                    yield from item.iter_classes()


def build_value(value: Any) -> Any:
    if isinstance(value, list):
        return [build_value(item) for item in value]
    return value.build() if isinstance(value, ObjectSpec) else value


def convert_to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [convert_to_json(item) for item in value]
    return value.to_tree() if isinstance(value, ObjectSpec) else to_jsonable_python(value)


def is_plain(value: Any) -> bool:
    """Whether `value` is None, a bool, a finite number or a string, or a list or tuple of such values."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def resolve_slot(slot: Slot, given: Any, key: str) -> Any:
    """The `ObjectSpec` for a slot, a list of them, or None.

    Args:
        slot: What the argument takes.
        given: A class path, a tree with an optional `class_path`, a list of those, or None.
        key: The dotted key of the slot, for error messages.
    """
    if slot.is_list:
        items = [] if is_null(given) else given if isinstance(given, list) else [given]
        return [resolve_slot(replace(slot, is_list=False, is_optional=False), item, key) for item in items]
    if is_null(given) and slot.is_optional:
        return None
    if is_null(given):
        raise RecipeError(f"{key}: needs a {slot.kind.__name__}, as {{class_path: ..., init_args: ...}}.")
    if isinstance(given, slot.kind):
        raise RecipeError(f"{key}: give the class {type(given).__name__}, not an instance; each seed builds its own.")
    tree = dict(given) if isinstance(given, dict) else {"class_path": given}
    cls = import_class(tree.pop("class_path"), slot.kind, key) if "class_path" in tree else slot.kind
    return resolve_arguments(cls, tree, key, slot.get_supplied_names(cls) if slot.is_factory else None)


def resolve_arguments(cls: type, given: Tree, key: str, supplied_names: tuple[str, ...] | None = None) -> ObjectSpec:
    """Check `given` against the constructor of `cls`, and fill in the defaults.

    Under `defaults_of_format: 1` the defaults are left to the constructors, so stored settings resolve to themselves.
    """
    arguments = {name: item for name, item in get_arguments(cls).items() if name not in (supplied_names or ())}
    prefix = f"{key}." if key else ""
    if is_format_1 := key == "model" and DEFAULTS_KEY in given:
        arguments[DEFAULTS_KEY] = DEFAULTS_ARGUMENT
    for name in given:
        if name in (supplied_names or ()):
            raise RecipeError(f"{prefix}{name}: is supplied by the task, and cannot be set.")
        if name not in arguments and name in COMPONENTS and key == "model":
            slots = ", ".join(other for other, argument in arguments.items() if argument.slot) or "none"
            raise RecipeError(f"{prefix}{name}: {cls.__name__} takes no {name}. Its components are: {slots}.")
        if name not in arguments and name != "dict_kwargs":
            hint = suggest_choice(name, arguments) if arguments else "It takes no arguments."
            raise RecipeError(f"{prefix}{name}: {cls.__name__} has no such argument. {hint}")
    values = {}
    for name, argument in arguments.items():
        if name not in given and (argument.inherited or (is_format_1 and argument.default is not EMPTY)):
            continue
        if name not in given and argument.default is EMPTY:
            raise RecipeError(f"{prefix}{name}: is missing, and {cls.__name__} needs it.")
        if argument.slot:
            default = argument.format_1_default if is_format_1 else argument.default
            tree = merge_default(default, given.get(name, MISSING), prefix + name)
            if tree is not MISSING:
                values[name] = resolve_slot(argument.slot, tree, prefix + name)
            is_null_default = is_format_1 and "setting" not in given  # with a `setting`, migration has replaced it
            if name == "wager" and lacks_second_cascade(cls, {} if is_null_default else tree, values.get(name)):
                values[name].values["cascade"] = resolve_arguments(Cascade, {}, f"{prefix}wager.cascade")
        elif name in given:
            values[name] = check_value(argument, given[name], prefix + name)
        elif is_plain(argument.default):
            values[name] = argument.default
    if "dict_kwargs" in given:
        extras = check_value(Argument(dict[str, Any]), given["dict_kwargs"], f"{prefix}dict_kwargs")
        if repeated := extras.keys() & {*values, *(supplied_names or ())}:
            raise RecipeError(f"{prefix}dict_kwargs: {min(repeated)} is an argument of {cls.__name__}, not an extra.")
        values = {"dict_kwargs": extras} | values
    return ObjectSpec(cls, values, supplied_names)


def lacks_second_cascade(cls: type, tree: Any, wager: Any) -> bool:
    """Whether `cls` takes a MAPS setting, and the cascade of its `wager` is None only because `tree` omits it.

    Such a wager gets a default cascade, as it does from Python. The settings must say so, since null means none.
    """
    is_omitted = (
        isinstance(wager, ObjectSpec)
        and wager.values.get("cascade", MISSING) is None
        and get_value(tree, "cascade") is MISSING
    )
    settings = (get_arguments(base).get("setting") for base in cls.__mro__)
    return is_omitted and any(argument and argument.annotation == Setting for argument in settings)


def check_value(argument: Argument, value: Any, key: str) -> Any:
    """`value`, converted to the annotated type of `argument`."""
    try:
        result = argument.validator(key, value)
        convert_to_json(result)
    except PydanticSerializationError:
        raise RecipeError(f"{key}: a {type(value).__name__} cannot be recorded in a recipe.") from None
    except ValueError as error:
        raise RecipeError(str(error)) from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise RecipeError(f"{key}: {value} is not valid: it should be a number.")
    return result


def merge_default(default: Any, given: Any, key: str) -> Any:
    """The tree for a slot: `given`, which may be MISSING, on top of the slot's `default`."""
    base = describe_default(default)
    if base is MISSING and default is not EMPTY and isinstance(given, dict) and "class_path" not in given:
        raise RecipeError(f"{key}.class_path: is missing, and the default's arguments cannot be read. Name the class.")
    return base if given is MISSING else merge_trees(base, given)


def describe_default(default: Any) -> Any:
    """A slot's default as a tree, or MISSING. An instance is read from the attributes named after its arguments."""
    if isinstance(default, partial) and isinstance(default.func, type) and not default.args:
        keywords = {name: describe_default(item) for name, item in default.keywords.items()}
        return MISSING if MISSING in keywords.values() else {"class_path": get_class_path(default.func)} | keywords
    if isinstance(default, type) or is_plain(default):
        return MISSING if default is EMPTY else normalize_tree(default)
    if not isinstance(default, KINDS) or type(default) in (nn.Sequential, TensorDataset):
        return MISSING
    cls: type = type(default)
    changed: Tree = {}
    for name, argument in get_arguments(cls).items():
        value = getattr(default, name, MISSING)
        if not is_plain(value) or argument.default is EMPTY:
            return MISSING
        if value != getattr(cls(**changed), name):
            changed[name] = value
            if value != getattr(cls(**changed), name):  # the attribute is not the argument itself
                return MISSING
    return {"class_path": get_class_path(cls)} | changed
