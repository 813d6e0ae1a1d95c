"""Lightning's `hparams` and `load_from_checkpoint` for tasks, without pickled objects."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any, Self, cast

import torch
from lightning import LightningModule
from lightning.fabric.utilities.cloud_io import _load as load_checkpoint
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml

from metacog.components.arguments import get_signature

from .classes import DEFAULTS_ARGUMENT, get_arguments
from .format1_defaults import DEFAULTS_KEY, get_format_1_defaults
from .imports import import_from_working_directory
from .object_spec import convert_to_json, is_plain
from .serialization import deserialize_arguments, find_unsaved, mark_unsaved, serialize_arguments
from .trees import Tree

POSITIONAL_KEY = "*args"
"""Holds all the positional arguments, if some of them cannot be passed by name."""

DEFAULTS_FORMAT: ContextVar[int | None] = ContextVar(DEFAULTS_KEY, default=None)
"""The `defaults_of_format` of the task under construction, which applies to the tasks inside it too."""


@cache
def get_positional_names(cls: Any) -> tuple[str, ...]:
    """The names by which the positional arguments of `cls` can be passed."""
    parameters = list(get_signature(cls.__init__).parameters.values())[1:]
    if parameters and parameters[0].kind is inspect.Parameter.POSITIONAL_ONLY:
        return ()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def list_untrusted_directories(checkpoint: Any) -> list[Path]:
    """The directory of the path or file `checkpoint`, and any run directory that contains it."""
    name = checkpoint if isinstance(checkpoint, Path) else getattr(checkpoint, "name", checkpoint)
    parents = Path(name).absolute().parents if isinstance(name, str | Path) else ()
    return [parent for index, parent in enumerate(parents) if index == 0 or (parent / "run.json").is_file()]


def call_constructor(cls: type, constructor: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Call `constructor`, that of `cls`, under `defaults_of_format`."""
    version = DEFAULTS_FORMAT.get()
    if DEFAULTS_KEY in kwargs:
        version = DEFAULTS_ARGUMENT.validator(DEFAULTS_KEY, kwargs.pop(DEFAULTS_KEY))
    if version == 1 and (defaults := get_format_1_defaults(constructor)):
        signature = get_signature(constructor)
        omitted = signature.parameters.keys() - signature.bind_partial(*args, **kwargs).arguments
        kwargs |= deserialize_arguments(cls, {name: defaults[name] for name in omitted & defaults.keys()})
    token = DEFAULTS_FORMAT.set(version)
    try:
        constructor(*args, **kwargs)
    finally:
        DEFAULTS_FORMAT.reset(token)


class HyperparametersModule(LightningModule):
    """Records the constructor arguments of every subclass, for loggers and checkpoints.

    A subclass need not call `save_hyperparameters`. If it does, `hparams` holds the live values, as in Lightning.

    Attributes:
        constructor_arguments: The given arguments by name. `serialize_arguments` replaces them with plain data.

    Example:
        >>> from metacog.tasks import NBack
        >>> NBack(n=3).hparams.n
        3
    """

    constructor_arguments: dict[str, Any]
    _ignored_arguments: Sequence[str] = ()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        module, names = super().__new__(cls), get_positional_names(cast(type, cls))
        positional = dict(zip(names, args, strict=False)) if len(args) <= len(names) else {POSITIONAL_KEY: args}
        vars(module).update(constructor_arguments=positional | kwargs, _awaits_constructor=True)
        return module

    def __init__(self) -> None:
        super().__init__()
        self._log_hyperparams = True

    def __init_subclass__(cls, **options: Any) -> None:
        """Wrap the constructor for `defaults_of_format`, and so that the outermost one calls `finish_construction`."""
        super().__init_subclass__(**options)
        constructor = cls.__init__
        if "__init__" not in vars(cls) and hasattr(constructor, "finishes_construction"):
            return

        @wraps(constructor)
        def construct_module(self: "HyperparametersModule", /, *args: Any, **kwargs: Any) -> None:
            is_outermost = vars(self).pop("_awaits_constructor", False)
            call_constructor(cls, constructor, self, *args, **kwargs)
            if is_outermost:
                self.finish_construction()

        # Lightning reads the signature, which would otherwise evaluate annotations that only type checkers can.
        vars(construct_module).update(finishes_construction=True, __signature__=get_signature(constructor))
        cls.__init__ = construct_module  # type: ignore[assignment, method-assign]

    def finish_construction(self) -> None:
        """Called once the outermost constructor has returned."""

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """As in Lightning. `load_from_checkpoint` asks for the arguments in `ignore`, if they were given."""
        self._ignored_arguments = [*self._ignored_arguments, *([ignore] if isinstance(ignore, str) else ignore or ())]
        vars(self).setdefault("_hparams", AttributeDict({} if args else self.constructor_arguments))
        frame = frame or cast(FrameType, inspect.currentframe()).f_back
        super().save_hyperparameters(*args, ignore=ignore, frame=frame, logger=logger)

    def serialize_arguments(self) -> Tree:
        """The plain defaults, the given arguments and later assignments to `hparams`, as plain data."""
        arguments, initial = get_arguments(cast(type, type(self))), vars(self).get("_hparams_initial", {})
        given = {
            name: mark_unsaved(value) if name in self._ignored_arguments and not find_unsaved(value) else value
            for name, value in self.constructor_arguments.items()
        }
        self.constructor_arguments = serialize_arguments(type(self), given)
        defaults = {
            name: argument.default
            for name, argument in arguments.items()
            if is_plain(argument.default) and not (argument.inherited or given.keys() & {POSITIONAL_KEY, DEFAULTS_KEY})
        }
        assigned = {
            name: value
            for name, value in vars(self).get("_hparams", {}).items()
            if name in arguments and is_plain([value, initial.get(name, value)]) and value != initial.get(name, value)
        }
        return defaults | self.constructor_arguments | assigned

    @property
    def hparams(self) -> Any:
        """Computed on first use, since a study constructs thousands of tasks and logs few of them."""
        if "_hparams" not in vars(self):
            self._hparams = AttributeDict(self.serialize_arguments())
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: JSON data, which any YAML parser reads."""
        saved = {name: value for name, value in vars(self).get("_hparams_initial", {}).items() if is_plain(value)}
        return AttributeDict(convert_to_json(saved | self.serialize_arguments()))

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Construct the task with the arguments in a checkpoint, and load its weights.

        Args:
            checkpoint_path: A path, URL or open file. No module is imported from the checkpoint's directory.
            map_location: As for `torch.load`. By default the saved device, or the CPU if there is no GPU.
            hparams_file: A YAML or CSV file whose arguments replace those in the checkpoint.
            strict: Whether the keys of the `state_dict` must match. By default `strict_loading`.
            weights_only: Unless it is False, nothing in the checkpoint is unpickled but tensors and plain data.
            **kwargs: Constructor arguments, which replace the saved ones.

        Raises:
            ValueError: If `kwargs` lacks an argument that the checkpoint does not hold.
        """
        map_location = map_location or (None if torch.cuda.is_available() else "cpu")
        checkpoint = load_checkpoint(checkpoint_path, map_location, weights_only is not False)
        saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY)
        if hparams_file is not None:
            is_csv = Path(hparams_file).suffix.lower() == ".csv"
            saved = load_hparams_from_tags_csv(hparams_file) if is_csv else load_hparams_from_yaml(hparams_file, False)
        if saved is None and not kwargs and get_arguments(cast(type, cls)):
            raise ValueError(
                f"{checkpoint_path} has no hyperparameters. Pass the arguments with which {cls.__name__} was "
                "constructed to load_from_checkpoint, as keywords. If all were defaults, pass any one of them."
            )
        saved = {name: value for name, value in (saved or {}).items() if name not in kwargs}
        if unsaved := [f"{name} ({kind})" for name, value in saved.items() if (kind := find_unsaved(value))]:
            raise ValueError(
                f"{checkpoint_path} does not hold {', '.join(unsaved)}. Pass each to load_from_checkpoint, by name."
            )
        with import_from_working_directory(list_untrusted_directories(checkpoint_path)):
            arguments = deserialize_arguments(cls, saved) | kwargs
            task = cls(*arguments.pop(POSITIONAL_KEY, ()), **arguments)
            task.configure_model()
            task.on_load_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        task.load_state_dict(state, strict=task.strict_loading if strict is None else strict)
        return task.to(next((value.device for value in state.values() if torch.is_tensor(value)), "cpu"))
