"""examples/ is installed as a project of its own, and used from a directory that has none of its source."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import metacog

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_module(*arguments):
    process = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.usefixtures("skip_report_page")
def test_the_downstream_project_installs_passes_its_contracts_and_runs(working_directory, monkeypatch):
    shutil.copytree(EXAMPLES, "project")
    run_module("uv", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", "./project")
    shutil.rmtree("project/dots_lab")
    monkeypatch.setenv("PYTHONPATH", str(working_directory / "site"))
    monkeypatch.syspath_prepend(working_directory / "site")
    run_module("pytest", "project")

    table = metacog.run("project/recipes/dots.yaml", {"seeds": 4, "cohort": 4}, quiet=True).table
    means = table.pivot_table("value", "model", "metric")
    assert set(means.index) == {"stock", "ours"}
    assert (means[["accuracy", "type2_auroc"]] > 0.7).all(axis=None)

    model = {"frames": 600, "warm_up": 200, "review": 8, "evaluation_frames": 100, "episodes": 2, "episode_cap": 50}
    results = metacog.run("project/recipes/remembering.yaml", {"seeds": 1, "model": model}, quiet=True)
    assert "retention" in set(results.table.metric)
