"""Importing the classes that recipes, run directories and checkpoints name."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from metacog.errors import RecipeError, suggest_choice

SHORT_NAME_MODULES = (
    "metacog.components",
    "metacog.tasks",
    "metacog.rl",
    "lightning.pytorch.loggers",
    "lightning.pytorch.callbacks",
)


class ImportBlocker:
    """An import hook that refuses the code inside `directories`, apart from metacog and installed libraries."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self.directories = [directory.resolve() for directory in directories]
        libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        self.libraries = [Path(library).resolve() for library in libraries]

    def is_blocked(self, path: str) -> bool:
        """Whether the nearest of the `directories` and libraries that contains `path` is one of the `directories`."""
        resolved = Path(path).resolve()
        roots = (root for root in (resolved, *resolved.parents) if root in self.directories or root in self.libraries)
        return next(roots, None) in self.directories

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        spec = None if name.startswith("metacog.") else PathFinder.find_spec(name, path)
        if spec and spec.has_location and self.is_blocked(str(spec.origin)):
            raise ImportError(
                f"code inside a run directory or beside a checkpoint is never imported. If you trust {spec.origin}, "
                f"import {name} first."
            )


@contextmanager
def import_from_working_directory(untrusted: Sequence[Path] = ()) -> Iterator[None]:
    """Search the working directory for modules, after every library. Import nothing from inside `untrusted`."""
    original_path, working_directory, blocker = sys.path[:], Path.cwd(), ImportBlocker(untrusted)
    others = [entry for entry in sys.path if Path(entry).resolve() != working_directory]
    sys.path[:] = [*sorted(others, key=blocker.is_blocked), str(working_directory)]
    if untrusted:
        sys.meta_path.insert(0, blocker)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = original_path
        if untrusted:
            sys.meta_path.remove(blocker)


def describe_collision(module_name: str) -> str:
    """If a library has the name of the user's module in the working directory, a sentence that says so."""
    package = module_name.partition(".")[0]
    origin = Path(getattr(sys.modules.get(package), "__file__", None) or "").resolve()
    for path in (Path(f"{package}.py"), Path(package, "__init__.py")):
        if package in sys.modules and path.is_file() and path.resolve() != origin:
            return f"Your {path} is not imported, since an installed module is also called {package}. Rename yours."
    return ""


def import_class(path: Any, kind: type, key: str) -> Any:
    """Import a subclass of `kind`.

    Args:
        path: A class path, or the short name of a class in `SHORT_NAME_MODULES`.
        kind: The required base class.
        key: The setting that error messages name.
    """
    if isinstance(path, str) and "." in path[:255] and Path(path[:255]).is_file():
        hint = " For an .npz file: {class_path: Arrays, init_args: {path: ...}}." * (kind.__name__ == "Dataset")
        raise RecipeError(f"{key}: {path} is a file, and this needs a class, like my_lab.My{kind.__name__}.{hint}")
    if not isinstance(path, str) or not all(part.isidentifier() for part in path.split(".")):
        raise RecipeError(f"{key}: {path!r:.80} is not a class path like my_lab.My{kind.__name__}.")
    module_name, _, class_name = path.rpartition(".")
    module_names = [module_name] if module_name else SHORT_NAME_MODULES
    try:
        if not all(name in sys.modules for name in module_names):
            with import_from_working_directory():
                list(map(importlib.import_module, module_names))
    except Exception as error:  # a user's module may raise anything
        cause = f"{type(error).__name__}: {error} {describe_collision(module_name)}"
        raise RecipeError(f"{key}: cannot import {module_name}: {cause}".strip()) from error
    modules = [sys.modules[name] for name in module_names]
    found = next((getattr(module, class_name) for module in modules if hasattr(module, class_name)), None)
    if isinstance(found, type) and issubclass(found, kind):
        return found
    candidates = [
        f"{module_name}.{name}".lstrip(".")
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, kind)
    ]
    cause = "does not exist" if found is None else f"is not a subclass of {kind.__name__}"
    hint = describe_collision(module_name) or (suggest_choice(path, candidates) if candidates else "")
    raise RecipeError(f"{key}: {path} {cause}. {hint}".strip())
