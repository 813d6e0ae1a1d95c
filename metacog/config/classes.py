"""Reading the constructors of the classes that a recipe names."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lightning import Callback
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import Dataset

from metacog.components.arguments import create_validator, get_signature, resolve_annotation

from .format1_defaults import get_format_1_defaults

EMPTY: Any = inspect.Parameter.empty
KINDS = (nn.Module, Dataset, Callback, Logger)


@dataclass(frozen=True)
class Slot:
    """An argument that takes a subclass of `kind`.

    Attributes:
        size_count: For a factory, how many positional arguments the task passes to it.
        is_part: Whether the task passes the keyword-only arguments of `kind` to the factory instead.
    """

    kind: type
    is_factory: bool = False
    size_count: int = 0
    is_part: bool = False
    is_optional: bool = False
    is_list: bool = False

    def get_supplied_names(self, cls: type) -> tuple[str, ...]:
        """The arguments of `cls` that the task supplies."""
        if self.is_part:
            return tuple(name for name, argument in get_arguments(self.kind).items() if argument.is_keyword_only)
        names = tuple(get_arguments(self.kind))[: self.size_count]
        is_renamed = not set(names) <= get_arguments(cls).keys()
        return tuple(get_arguments(cls))[: self.size_count] if is_renamed else names


def parse_slot(annotation: Any) -> Slot | None:
    """The slot for `Kind`, `list[Kind]`, `Callable[[int], Kind]` or `Callable[..., Part]`, or a union with one."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        slot = next(filter(None, map(parse_slot, inner)), None)
        return slot and replace(slot, is_optional=type(None) in inner)
    if origin is list and inner and (slot := parse_slot(inner[0])):
        return replace(slot, is_list=True)
    if origin is Callable and inner:
        if isinstance(inner[0], list) and (slot := parse_slot(inner[1])):
            return replace(slot, is_factory=True, size_count=len(inner[0]))
        part = getattr(sys.modules.get("metacog.rl"), "Part", ())  # already imported, if the annotation names a part
        if isinstance(inner[1], type) and issubclass(inner[1], part):
            return Slot(inner[1], is_factory=True, is_part=True)
    is_kind = origin is None and isinstance(annotation, type) and issubclass(annotation, KINDS)
    return Slot(annotation) if is_kind else None


@dataclass(frozen=True)
class Argument:
    """A constructor's parameter.

    Attributes:
        inherited: Whether it is reached through the `**kwargs` of a user's subclass, which may have its own default.
        format_1_default: The default under `defaults_of_format: 1`.
    """

    annotation: Any = Any
    default: Any = EMPTY
    inherited: bool = False
    is_keyword_only: bool = False
    format_1_default: Any = EMPTY

    @cached_property
    def slot(self) -> Slot | None:
        return parse_slot(self.annotation)

    @cached_property
    def validator(self) -> Callable[[str, object], Any]:
        return create_validator(self.annotation)


DEFAULTS_ARGUMENT = Argument(Literal[1])
"""`defaults_of_format`, which every task takes."""


@cache
def get_arguments(cls: type) -> dict[str, Argument]:
    """The arguments of the constructor of `cls`, with those of the parents to which it passes `**kwargs`.

    An argument without an annotation takes that of a parent's argument of the same name.
    """
    arguments: dict[str, Argument] = {}
    is_reachable, inherited = True, False
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        constructor = inspect.unwrap(vars(base)["__init__"])
        parameters = list(get_signature(constructor).parameters.values())[1:]
        for parameter in parameters:
            name, annotation = parameter.name, resolve_annotation(constructor, parameter)
            is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
            if name in arguments and arguments[name].annotation is Any:
                arguments[name] = replace(arguments[name], annotation=annotation)
            elif is_reachable and (is_keyword_only or parameter.kind is parameter.POSITIONAL_OR_KEYWORD):
                former = get_format_1_defaults(constructor).get(name, parameter.default)
                arguments.setdefault(name, Argument(annotation, parameter.default, inherited, is_keyword_only, former))
        is_reachable = is_reachable and any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        inherited = inherited or not getattr(constructor, "__module__", "").startswith("metacog.")
    return arguments
