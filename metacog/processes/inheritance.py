"""What a child process takes over from its parent, and what it resets."""

import logging
import os
import pickle
import re
import resource
import signal
import sys
import sysconfig
import warnings
from contextlib import suppress
from copy import copy
from functools import cached_property
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from metacog.allocator import keep_freed_memory

LIBRARY_PACKAGES = frozenset(
    {"metacog", "torch", "lightning", "torchmetrics", "numpy", "sklearn", "gymnasium", "minatar", "pettingzoo"}
)
"""Libraries even if they are imported from a source tree."""

REGISTRY_ATTRIBUTES = {"gymnasium": "registry", "pettingzoo": "parallel_registry"}
STANDARD_LIBRARY = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
RESOURCE_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]


def is_user_module(name: str, file: str | None) -> bool:
    """Whether the module `name` is Python source outside the standard library and the installed packages."""
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(STANDARD_LIBRARY)
        and not re.search(r"/(site|dist)-packages/", file)
        and name.partition(".")[0] not in LIBRARY_PACKAGES
    )


def unload_user_modules() -> None:
    """Undo a forked process's imports of user code, so that its children import the current files."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and is_user_module(name, vars(module).get("__file__")):
            del sys.modules[name]
    sys.modules["__main__"] = ModuleType("__main__")


def serialize(value: object) -> bytes:
    """Pickle `value`, with the classes and functions that its strings name as `__main__.name` or `__main__:name`."""
    content, namespace = cloudpickle.dumps(value), vars(sys.modules["__main__"])
    names = {name.decode() for name in re.findall(rb"__main__[.:](\w+)", content)}
    return cloudpickle.dumps((content, {name: namespace[name] for name in names if callable(namespace.get(name))}))


def deserialize(message: bytes) -> Any:
    """The inverse of `serialize`. Only for messages from this command's own processes."""
    content, definitions = pickle.loads(message)
    vars(sys.modules["__main__"]).update(definitions)
    return pickle.loads(content)


class LazyEntryPoint:
    """An environment's entry point, whose module is imported only if the environment is used."""

    def __init__(self, entry_point: Any) -> None:
        self.message = serialize(entry_point)

    @cached_property
    def creator(self) -> Any:
        from gymnasium.envs.registration import load_env_creator

        entry_point = deserialize(self.message)
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    @property
    def metadata(self) -> Any:
        return self.creator.metadata

    def __call__(self, **arguments: Any) -> Any:
        return self.creator(**arguments)

    def __getstate__(self) -> dict[str, bytes]:
        return {"message": self.message}


def export_environments() -> list[bytes]:
    """The registries of Gymnasium and PettingZoo, if they are imported, for `register_environments`."""
    messages = []
    for package, attribute in REGISTRY_ATTRIBUTES.items():
        for spec in map(copy, getattr(sys.modules.get(package), attribute, {}).values()):
            with suppress(Exception):  # an environment that cannot be sent must not affect the others
                for name in ("entry_point", "vector_entry_point"):
                    if callable(entry_point := getattr(spec, name, None)) or str(entry_point).startswith("__main__:"):
                        object.__setattr__(spec, name, LazyEntryPoint(entry_point))  # PettingZoo's spec is frozen
                messages.append(cloudpickle.dumps((package, spec)))
    return messages


def register_environments(messages: list[bytes]) -> None:
    """Register the environments that `export_environments` returned in another process."""
    warnings.filterwarnings("ignore", message=".*Overriding environment")  # their modules may register them again
    for message in messages:
        with suppress(Exception):
            package, spec = pickle.loads(message)
            getattr(import_module(package), REGISTRY_ATTRIBUTES[package])[spec.id] = spec


def is_own_import_hook(finder: object) -> bool:
    return type(finder).__module__.startswith("metacog.")


def get_import_path() -> list[str]:
    """`sys.path` with the working directory last, where it cannot shadow a library."""
    working_directory = Path.cwd()
    return [*(entry for entry in sys.path if Path(entry).resolve() != working_directory), str(working_directory)]


class ParentState:
    """The working directory, import path, environment variables, limits and environment registries of this process."""

    def __init__(self) -> None:
        self.working_directory, self.variables = Path.cwd(), dict(os.environ)
        self.import_path = get_import_path()
        self.import_hooks = list(filter(is_own_import_hook, sys.meta_path))  # they keep run directories' code out
        self.limits = {number: resource.getrlimit(number) for number in RESOURCE_LIMITS}
        self.cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        self.environments = export_environments()

    def apply(self) -> None:
        """Give the calling process this state."""
        os.chdir(self.working_directory)
        os.environ.clear()
        os.environ.update(self.variables)
        sys.path[:] = self.import_path
        sys.meta_path[:] = [*self.import_hooks, *(item for item in sys.meta_path if not is_own_import_hook(item))]
        invalidate_caches()
        for number, limits in self.limits.items():
            with suppress(ValueError, OSError):
                resource.setrlimit(number, limits)
        if self.cores:
            os.sched_setaffinity(0, self.cores)
        register_environments(self.environments)


def prepare_process() -> None:
    """Set up a process that trains: one compute thread, torch's defaults, and no handler for the parent's signals."""
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent forwards Ctrl-C as SIGTERM
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # and likewise SLURM's warning of a time limit
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would divide all the cores among DDP's ranks
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    os.environ.pop("PL_GLOBAL_SEED", None)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    keep_freed_memory()
