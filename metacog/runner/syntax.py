"""Reading Python source without importing it, in a form that is independent of layout and of the Python version."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple


class Statement(NamedTuple):
    """A top-level statement of a module.

    Attributes:
        dump: Its syntax tree as text, without docstrings.
        defined_names: The names that it binds, if that is its only effect; otherwise empty.
        used_names: Every identifier in it, including those in strings.
        imported_modules: The modules that it may import. A relative name starts with a dot.
    """

    dump: str
    defined_names: frozenset[str]
    used_names: frozenset[str]
    imported_modules: frozenset[str]


def find_source_file(module: str) -> Path | None:
    """The source file of `module`. Neither it nor its packages are imported."""
    package, *parts = module.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    stems = [Path(location, *parts) for location in spec.submodule_search_locations or ()]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    candidates = files if parts else [Path(spec.origin or "")]
    return next((file for file in candidates if file.suffix == ".py" and file.is_file()), None)


def remove_stale_bytecode(file: Path) -> None:
    """Python's own check misses an edit that keeps the file's size and the second of its modification time."""
    with suppress(OSError):
        if (bytecode := Path(importlib.util.cache_from_source(str(file)))).stat().st_mtime <= file.stat().st_mtime:
            bytecode.unlink()


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def dump_tree(node: Any) -> str:
    """Like `ast.dump`, without docstrings, `pass`, or the empty fields that newer Python versions add."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, list):
        return ",".join(dump_tree(item) for item in node if not (is_docstring(item) or isinstance(item, ast.Pass)))
    if isinstance(node, ast.AST):
        fields = [f"{name}=[{text}]" for name, value in ast.iter_fields(node) if value and (text := dump_tree(value))]
        return f"{type(node).__name__}({','.join(sorted(fields))})"
    return repr(node)


def get_defined_names(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(decorator_list=[]) | ast.ClassDef(decorator_list=[]):
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in node.names if alias.name != "*"]
        case ast.Assign(targets=[ast.Name(id=name)]) if not any(isinstance(item, ast.Call) for item in ast.walk(node)):
            return [name]
    return []


def iter_imported_modules(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                prefix = "." * node.level + (f"{node.module}." if node.module else "")
                yield from (prefix + alias.name for alias in node.names)
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "import" in ast.unparse(node.func):
                yield name


@lru_cache(maxsize=1024)
def parse_statements(source: bytes) -> list[Statement]:
    """The statements that importing a module with this `source` runs."""
    statements = []
    for node in ast.parse(source).body:
        is_main_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if dump := dump_tree(node.orelse if isinstance(node, ast.If) and is_main_guard else [node]):
            parts = get_defined_names(node), re.findall(r"\w+", dump), iter_imported_modules(node)
            statements.append(Statement(dump, *map(frozenset, parts)))
    return statements
