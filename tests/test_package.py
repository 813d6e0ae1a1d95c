import ast
import doctest
import graphlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def get_module_name(path):
    parts = ("metacog", *path.relative_to(ROOT).with_suffix("").parts)
    return ".".join(parts[parts[1] == "metacog" :]).removesuffix(".__init__")


# `rglob` does not follow the symlinks from metacog/ to the other directories.
SOURCES = {
    get_module_name(path): path
    for name in ("components", "recipes", "tasks", "metacog")
    for path in (ROOT / name).rglob("*.py")
}


def list_imports(module):
    """The modules that `module` imports anywhere, for type checking too."""
    package = module.split(".")[: None if SOURCES[module].stem == "__init__" else -1]
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ".".join(filter(None, [*package[: len(package) - node.level + 1] * bool(node.level), node.module]))
            yield from (name if (name := f"{base}.{alias.name}") in SOURCES else base for alias in node.names)


@pytest.mark.parametrize(
    ("importers", "forbidden"),
    [
        (r"metacog\.components", r"lightning|metacog(?!\.components)"),
        (r"metacog\.tasks", r"metacog\.runner"),
        (r"metacog\.(?!tasks)", r"metacog\.tasks"),
    ],
)
def test_imports_go_one_way(importers, forbidden):
    imports = [(module, name) for module in SOURCES if re.match(importers, module) for name in list_imports(module)]
    assert len(imports) > 20
    assert [pair for pair in imports if re.match(forbidden, pair[1])] == []


def test_there_is_no_import_cycle():
    graph = {module: set(list_imports(module)) & SOURCES.keys() for module in SOURCES}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("metacog.step") < order.index("metacog.task")


@pytest.mark.usefixtures("working_directory", "skip_report_page")
@pytest.mark.parametrize("module", [module for module, path in sorted(SOURCES.items()) if ">>>" in path.read_text()])
def test_docstring_examples_run(module):
    failure_count, example_count = doctest.testmod(importlib.import_module(module))
    assert (failure_count, example_count > 0) == (0, True)


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_import_no_torch(argument):
    command = [sys.executable, "-X", "importtime", "-m", "metacog", argument]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0
    assert ("agl_low" if argument == "list" else "report") in process.stdout
    assert "torch" not in process.stderr


def test_the_wheel_holds_everything_and_runs_quietly_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "--no-build-isolation", "--out-dir", tmp_path, checkout], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0].split("-")[0] for name in names} == {"metacog"}
    assert {
        f"metacog/{path.relative_to(ROOT).as_posix().removeprefix('metacog/')}" for path in SOURCES.values()
    } <= names

    site = tmp_path / "site"
    subprocess.run([*uv, "pip", "install", "--no-deps", "--target", site, wheel], check=True)
    (tmp_path / "tasks.py").write_text("raise SystemExit('a user has a tasks.py of their own')")
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{sysconfig.get_path('purelib')}"}
    # -S hides the editable installation.
    command = [sys.executable, "-S", site / "bin/lightning", "run", "recipes/agl_low.yaml", "--seeds=4", "--cohort=4"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert re.search(r"wager_accuracy +4 +0\.\d{3} .* 0\.82", process.stdout)
    assert [line[:8] for line in process.stderr.splitlines()] == ["Training", "━" * 8]
    (directory,) = (tmp_path / "runs").iterdir()
    assert {path.name for path in directory.iterdir()} >= {"recipe.yaml", "results.csv", "report.html", "run.json"}
