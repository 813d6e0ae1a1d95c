"""Proves that a cascade's `update` is `decay * activation + rate * drive`, so that the fast paths give its result.

The proof has two parts. The method's bytecode must read only plain values and write nothing but local variables. It is
then run on symbols that support only linear arithmetic. Whatever fails either part is left to the literal loop.
"""

from __future__ import annotations

import dis
import inspect
import math
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

PLAIN_TYPES = bool, int, float, str
PURE_GLOBALS = math, torch, super
PURE_ATTRIBUTES = {"lerp", "update", *(name for name in vars(math) if not name.startswith("_"))}


class LinearForm:
    """The symbol `decay * activation + rate * drive`. Any operation that is not linear raises an exception."""

    __bool__ = __eq__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = None  # type: ignore[assignment]

    def __init__(self, decay: float, rate: float) -> None:
        self.coefficients = decay, rate

    def __add__(self, other: LinearForm) -> LinearForm:
        return LinearForm(*map(sum, zip(self.coefficients, other.coefficients, strict=True)))

    def __mul__(self, factor: float) -> LinearForm:
        if type(factor) not in (int, float):
            raise TypeError(f"factor must be a Python number, got {type(factor).__name__}.")
        return LinearForm(*(factor * coefficient for coefficient in self.coefficients))

    __rmul__ = __mul__

    def __neg__(self) -> LinearForm:
        return self * -1

    def __sub__(self, other: LinearForm) -> LinearForm:
        return self + -other

    def __truediv__(self, divisor: float) -> LinearForm:
        return self * (1 / divisor)

    def lerp(self, end: LinearForm, weight: float) -> LinearForm:
        return self + (end - self) * weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.lerp(*args, **kwargs or {}) if function is torch.lerp else NotImplemented


@lru_cache(64)
def list_loaded_names(code: CodeType) -> tuple[set[str], set[str]] | None:
    """The globals and the attributes that `code` reads, or None if it writes, imports, catches or has a closure."""
    instructions = [item for item in dis.get_instructions(code) if "_FAST" not in item.opname]
    has_effects = any(item.opname.startswith(("STORE_", "DELETE_", "IMPORT_", "MAKE_")) for item in instructions)
    if has_effects or code.co_exceptiontable or set(code.co_freevars) - {"__class__"}:
        return None
    names = [item for item in instructions if item.opcode in dis.hasname]
    return (
        {item.argval for item in names if item.opname == "LOAD_GLOBAL"},
        {item.argval for item in names if item.opname != "LOAD_GLOBAL"},
    )


def is_pure(method: Any, cascade: torch.nn.Module) -> bool:
    """Whether the result of `method` depends only on its arguments and on plain values, and it changes nothing."""

    def is_pure_global(name: str) -> bool:
        value = method.__globals__.get(name, method.__builtins__.get(name))
        return type(value) in PLAIN_TYPES or any(value is pure for pure in PURE_GLOBALS)

    def is_pure_attribute(name: str) -> bool:
        value = inspect.getattr_static(cascade, name, None)  # without running a property
        is_foreign = name in PURE_ATTRIBUTES and value is None and not hasattr(cascade, name)
        return type(value) in PLAIN_TYPES or is_foreign or name == "update"

    if not isinstance(method, FunctionType) or method.__defaults__ or method.__kwdefaults__:
        return False
    names = list_loaded_names(method.__code__)
    return names is not None and all(map(is_pure_global, names[0])) and all(map(is_pure_attribute, names[1]))


def find_coefficients(cascade: Any) -> tuple[float, float] | None:
    """The `decay` and `rate` of `cascade.update`, if it is proved linear with 0 ≤ decay ≤ 1 and rate > 0."""
    methods = [vars(cls)["update"] for cls in type(cascade).__mro__ if "update" in vars(cls)]
    if "update" in vars(cascade) or not all(is_pure(method, cascade) for method in methods):
        return None
    try:
        decay, rate = cascade.update(LinearForm(1, 0), LinearForm(0, 1)).coefficients
    except Exception:  # the literal loop raises any error that tensors would cause too
        return None
    return (decay, rate) if 0 <= decay <= 1 and 0 < rate < math.inf else None
