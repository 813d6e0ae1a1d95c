"""Ranges for constructor arguments. A signature states them once, for Python and for recipes alike."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from numbers import Number
from types import SimpleNamespace
from typing import Annotated, Any, cast, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from torch import nn

VALIDATION_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)

Count = Annotated[int, Field(ge=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=16_384)]


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """`inspect.signature`, which also accepts annotations with names that are imported only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def resolve_annotation(function: Callable[..., object], parameter: inspect.Parameter) -> Any:
    """The type of one of `function`'s parameters, or `Any` if it has no annotation or an unresolvable one."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(holder, namespace, include_extras=True)["value"]
    except (NameError, AttributeError):
        return Any


def create_validator(annotation: Any) -> Callable[[str, object], Any]:
    """A function of `(name, value)` that converts `value` to `annotation`, or raises a one-line `ValueError`."""
    # Wrapped in a list, since pydantic models and dataclasses reject an outer configuration.
    adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, list)[annotation], config=VALIDATION_CONFIG)

    def validate_value(name: str, value: object) -> Any:
        try:
            return adapter.validate_python([value])[0]
        except ValidationError as error:
            messages = [item["msg"].replace("a valid tuple", "a list") for item in error.errors()]
        is_literal = value is None or isinstance(value, Number | str | list | tuple | dict | type)
        shown = " ".join(f"{value!r:.60}".split()) if is_literal else f"a {type(value).__name__}"
        causes = list(dict.fromkeys(message.removeprefix("Input should ") for message in messages))
        prefix = "it should " if messages[0].startswith("Input should ") else ""
        raise ValueError(f"{name}: {shown} is not valid: {prefix}{', or '.join(causes[:3])}.")

    return validate_value


def checked[Function: Callable[..., object]](constructor: Function) -> Function:
    """Decorate a constructor so that it converts each argument to its annotation, or raises `ValueError`.

    An annotation that cannot be resolved, such as a name imported under `TYPE_CHECKING`, accepts any value.

    Args:
        constructor: A function or method whose parameters have annotations that pydantic can validate.

    Example:
        >>> class Gain:
        ...     @checked
        ...     def __init__(self, factor: Positive):
        ...         self.factor = factor
        >>> Gain(-1)
        Traceback (most recent call last):
        ValueError: factor: -1 is not valid: it should be greater than 0.
    """
    signature = get_signature(constructor)
    get_validator = cache(lambda name: create_validator(resolve_annotation(constructor, signature.parameters[name])))

    @wraps(constructor)
    def call_checked(*args: Any, **kwargs: Any) -> object:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"{constructor.__qualname__.removesuffix('.__init__')}: {error}.") from None
        for name, value in bound.arguments.items():
            validate_value = get_validator(name)
            match signature.parameters[name].kind:
                case inspect.Parameter.VAR_KEYWORD:
                    bound.arguments[name] = {key: validate_value(key, item) for key, item in value.items()}
                case inspect.Parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(validate_value(name, item) for item in value)
                case _:
                    bound.arguments[name] = validate_value(name, value)
        return constructor(*bound.args, **bound.kwargs)

    vars(call_checked)["__signature__"] = signature
    return cast(Function, call_checked)


def check_factory(name: str, value: object) -> None:
    """Refuse an instance as the argument `name`, for a component whose size the task supplies."""
    if isinstance(value, nn.Module):
        raise TypeError(f"{name}: the task supplies its size, so give the class or a functools.partial of it.")
