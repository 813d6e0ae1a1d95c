import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from metacog.storage.files import save_tensors
from metacog.storage.run_directory import FORMAT, RunDirectory


@pytest.fixture(scope="session")
def format1_root(tmp_path_factory):
    """The run directories that commit 61d8c67 wrote. Tests only read these."""
    root = tmp_path_factory.mktemp("format1")
    for path in (Path(__file__).parents[1] / "data").glob("format1*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(root, filter="data")
    return root


@pytest.fixture
def copy_format1_run(format1_root, working_directory):
    return lambda name: shutil.copytree(format1_root / name, working_directory / name)


@pytest.fixture
def write_run(tmp_path):
    """Writes a run of the current format without training: `records` are each cell's jobs, of two seeds each."""

    def write(records, models=({},)):
        directory, cells = RunDirectory(tmp_path / "run"), []
        for index, model in enumerate(models):
            cell = {"id": index, "labels": {f"model.{key}": value for key, value in model.items()}, "published": {}}
            cell |= {"settings": {"model": {"class_path": "lab.Task"} | model, "cohort": 2}}
            cells.append(cell | {"algorithm": str(index), "step_unit": "update", "headline": []})
            for job, parts in enumerate(records):
                record = {"metrics": {"score": torch.ones(2)}, "reasons": {}, "trials": {}, "curves": {}}
                weights = {"weight": 100 * index + 2 * job + torch.arange(2)}
                path = directory.get_job_path(cell, range(2 * job, 2 * job + 2))
                save_tensors(path, record | {"curve_steps": {}, "notes": [], "weights": weights} | parts)
        header = {"format": FORMAT, "name": "run", "description": "", "source": None, "code": {}, "invocations": []}
        directory.write_manifest(header | {"seed": 0, "seeds": 2 * len(records), "cells": cells})
        return directory.path

    return write
