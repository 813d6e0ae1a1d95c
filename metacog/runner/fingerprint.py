"""Hashing the user's code, so that results from before and after an edit are never pooled.

A module's hash covers the syntax trees of its statements, except definitions whose names no hashed code mentions.
`__main__` also holds the call of `metacog.run`, and has no file in a notebook, so its classes are hashed as objects:
the source of their functions, and the values that they refer to.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch

from metacog.config.imports import import_from_working_directory
from metacog.config.resolved import Cell
from metacog.processes.inheritance import LIBRARY_PACKAGES, is_user_module

from .syntax import Statement, dump_tree, find_source_file, parse_statements, remove_stale_bytecode

ENVIRONMENT_PREFIX = "the environment "
DYNAMIC_LOOKUPS = {"globals", "getattr", "__subclasses__"}
MAX_DEPTH = 12


@dataclass(frozen=True)
class Fingerprint:
    """The user's code that one cell depends on.

    Attributes:
        hashes: A hash for each module, each class of `__main__` and each Gymnasium environment, by name.
        files: The source file of each module.
        names: The identifiers that the hashed code mentions.
    """

    hashes: dict[str, str]
    files: dict[str, Path]
    names: frozenset[str]

    def find_edited_module(self, modules: Iterable[str]) -> str | None:
        """The first of `modules` whose file no longer has its hash."""
        edited = (name for name in modules if hash_module(self.files[name], self.names) != self.hashes[name])
        return next(edited, None)


def compute_hash(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).hexdigest()[:16]


def select_statements(file: Path, names: set[str] | frozenset[str]) -> list[Statement]:
    """The statements of `file` that have side effects or define one of `names`."""
    try:
        statements = parse_statements(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []
    is_dynamic = not DYNAMIC_LOOKUPS.isdisjoint(names)
    return [item for item in statements if is_dynamic or not item.defined_names or item.defined_names & names]


def hash_module(file: Path, names: frozenset[str]) -> str:
    return compute_hash([statement.dump for statement in select_statements(file, names)])


def iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)


def fingerprint_cell(cell: Cell) -> Fingerprint:
    """Hash the classes and environments that `cell` names, and the user's code that they use."""
    collector = CodeCollector()
    with import_from_working_directory():
        for text in sorted(set(iter_strings(cell.settings))):
            collector.add_reference(text)
        collector.follow_imports()
    names, files = frozenset(collector.names), collector.files
    hashes = collector.object_hashes | {module: hash_module(file, names) for module, file in files.items()}
    return Fingerprint(dict(sorted(hashes.items())), files, names)


class CodeCollector:
    """Finds the user's modules, and the names used in them, that are reachable from a recipe's strings."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        self.names = {"__getattr__", "__all__"}
        self.object_hashes: dict[str, str] = {}
        self.named_packages: set[str] = set()
        self.searched_modules: set[str] = {"__main__"}

    def add_reference(self, text: str) -> None:
        """Add what `text` names, if it is a dotted path, `module:name` or the id of a registered environment."""
        name = text.rpartition(":")[2]
        for spec in list(gymnasium.registry.values()):
            if name in (spec.id, spec.id.removesuffix(f"-v{spec.version}")):
                parts = spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers
                self.add_object(ENVIRONMENT_PREFIX + spec.id, parts)
                if isinstance(spec.entry_point, str):
                    self.add_path(spec.entry_point)
        if game := getattr(sys.modules.get("pettingzoo"), "parallel_registry", {}).get(text):
            self.add_object(ENVIRONMENT_PREFIX + text, (game.entry_point, game.kwargs))
            self.add_path(str(game.entry_point))
        self.add_path(text)

    def add_path(self, text: str) -> None:
        if not re.fullmatch(r"[^\W\d]\w*[.:][\w.:/-]{1,200}", text) or Path(text).exists():
            return
        package, name, *_ = words = [*re.findall(r"\w+", text), ""]
        if package == "__main__" and name in vars(sys.modules[package]):
            self.add_object(f"{package}.{name}", vars(sys.modules[package])[name])
        elif package not in LIBRARY_PACKAGES | sys.stdlib_module_names:
            self.named_packages.add(package)  # the user's own, even if it is installed
            self.add_module(text.partition(":")[0], words)

    def add_object(self, name: str, value: object) -> None:
        self.object_hashes[name] = compute_hash(self.describe_value(value, set(), 0))

    def add_module(self, module: str, names: Iterable[str]) -> None:
        """Add `module` and its packages, as far as they are the user's."""
        self.names.update(names)
        parts = module.split(".")
        for name in {".".join(parts[: end + 1]) for end in range(len(parts))} - self.searched_modules:
            self.searched_modules.add(name)
            file = find_source_file(name)
            if file and (parts[0] in self.named_packages or is_user_module(name, str(file))):
                remove_stale_bytecode(file)
                self.files[name] = file

    def follow_imports(self) -> None:
        """Extend `files` and `names` to a fixed point."""
        sizes = None
        while sizes != (sizes := (len(self.files), len(self.names))):
            for module, file in list(self.files.items()):
                package = module if file.stem == "__init__" else module.rpartition(".")[0]
                for statement in select_statements(file, self.names):
                    self.names |= statement.used_names
                    self.add_imports(statement, package)
                for statement in select_statements(file, DYNAMIC_LOOKUPS):
                    if statement.dump.startswith("Import"):  # an unused import still runs the module
                        self.add_imports(statement, package)

    def add_imports(self, statement: Statement, package: str) -> None:
        for name in statement.imported_modules:
            with suppress(ImportError):
                self.add_module(resolve_name(name, package), ())

    def describe_value(self, value: Any, visited: set[int], depth: int) -> Any:
        """Plain data that depends on `value` and on what it refers to, but on no memory address."""
        describe = partial(self.describe_value, visited=visited, depth=depth + 1)
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if isinstance(value, ModuleType):
            self.add_module(value.__name__, ())
            return value.__name__
        if isinstance(value, staticmethod | classmethod) or (callable(value) and "__wrapped__" in dir(value)):
            return describe(value.__wrapped__)
        if isinstance(value, type) or (inspect.isroutine(value) and hasattr(value, "__name__")):
            return self.describe_definition(value, visited)
        if depth > MAX_DEPTH:
            return None
        if isinstance(value, Mapping):
            return [(describe(key), describe(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | set | frozenset):
            items = [ascii(describe(item)) for item in value]
            return items if isinstance(value, list | tuple) else sorted(items)
        if isinstance(value, property | cached_property):
            return describe(value.fget if isinstance(value, property) else value.func)
        with suppress(Exception):  # an object that cannot be pickled is known only by its type
            if isinstance(value, torch.Tensor):
                value = value.detach().cpu().double().numpy()
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                return value.shape, compute_hash(value.tobytes())
            return describe([list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(2)[1:]])
        return type(value).__name__

    def describe_definition(self, value: Any, visited: set[int]) -> Any:
        """A class or function: by content if it is defined in `__main__` or in a function, and otherwise by name."""
        module, qualified_name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
        if module != "__main__":
            self.add_module(module, qualified_name.split("."))
        is_anonymous = "<" in qualified_name and module in self.files
        if id(value) in visited or not (module == "__main__" or is_anonymous):
            return module.partition(".")[0], value.__name__
        visited.add(id(value))
        if isinstance(value, type):
            members = {name: item for name, item in vars(value).items() if is_behaviour(name, item)}
            return self.describe_value([value.__bases__, sorted(members.items())], visited, 0)
        if inspect.ismethod(value):
            return self.describe_value([value.__func__, value.__self__], visited, 0)
        codes = list(iter_code_objects(value.__code__))
        self.names.update(names := sorted({name for code in codes for name in code.co_names}))
        for instruction in (item for code in codes for item in dis.get_instructions(code)):
            if instruction.opname == "IMPORT_NAME":
                self.add_module(instruction.argval, ())
        references = {name: value.__globals__[name] for name in names if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                references[name] = cell.cell_contents
        parts = [references, value.__defaults__, value.__kwdefaults__]
        return read_function_source(value) or describe_bytecode(codes), self.describe_value(parts, visited, 0)


def is_behaviour(name: str, member: Any) -> bool:
    """Whether a class's attribute is the user's own, and not metadata or a method that a library has generated."""
    if not name.startswith("__"):
        return name != "_abc_impl"
    if name.startswith("__annotate") or not isinstance(function := inspect.unwrap(member), FunctionType):
        return False
    return function.__module__ == "__main__" and "__create_fn__" not in function.__code__.co_qualname


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def read_function_source(function: FunctionType) -> str | None:
    try:
        source = inspect.getsource(function.__code__)
        return dump_tree(ast.parse(f"if True:\n{source}" if source[0].isspace() else source))
    except (OSError, SyntaxError, IndexError):
        return None


def describe_bytecode(codes: list[CodeType]) -> Any:
    """For a function without source, such as one read from stdin. It depends on the Python version."""
    constants = [[item for item in code.co_consts if not isinstance(item, CodeType | frozenset)] for code in codes]
    return [(code.co_code, code.co_names) for code in codes], constants
