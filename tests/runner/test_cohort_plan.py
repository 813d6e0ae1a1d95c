import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.errors import RecipeError
from metacog.runner import memory
from metacog.runner.manifest import plan_run
from metacog.runner.pool import Pool
from metacog.storage.run_directory import list_cohorts

GIB = 2**30


@pytest.fixture
def plan_on_gpus(monkeypatch):
    """Plans a run for a machine with 16 cores and mock GPUs."""

    def plan(recipe, overrides, gpu_bytes=78 * GIB, gpu_count=1, host_bytes=120 * GIB, output=None, workers=None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(memory, "measure_free_gpu_bytes", lambda _: gpu_bytes)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host_bytes, available=host_bytes))
        monkeypatch.setattr("metacog.runner.pool.cpu_count", lambda: 16)
        return plan_run(Recipe(read_config(recipe, overrides)), output, True, workers)

    return plan


def get_size(plan):
    return plan.cells[0]["settings"]["cohort"]


def test_a_cohort_is_as_large_as_the_gpus_and_the_host_allow(plan_on_gpus):
    seeds = {"seeds": 450}
    assert get_size(plan_on_gpus("blindsight", seeds)) == 450
    assert get_size(plan_on_gpus("blindsight", seeds, gpu_count=3)) == 150
    assert get_size(plan_on_gpus("blindsight", seeds | {"cohort": 7})) == 7
    assert get_size(plan_on_gpus("blindsight", seeds, gpu_count=0)) == 25
    for limit in ({"gpu_bytes": 4 * GIB}, {"host_bytes": 3 * GIB // 2}, {"workers": 16}):
        assert 25 < get_size(plan_on_gpus("blindsight", seeds, **limit)) <= 225


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("nback", {}), ("blindsight", {"model.store": "EpisodicStore"}), ("digits", {"cohort": None})],
)
def test_a_task_that_does_not_declare_cohorts_gets_one_seed_and_one_worker(plan_on_gpus, recipe, overrides):
    plan = plan_on_gpus(recipe, overrides | {"seeds": 20})
    assert (get_size(plan), plan.memory_shares[0]) == (1, 1)


def test_a_cohort_that_cannot_fit_is_refused(plan_on_gpus):
    with pytest.raises(RecipeError, match=r"1000 seed\(s\) needs at least .* the GPU has 0.5 free"):
        plan_on_gpus("blindsight", {"cohort": 1000}, gpu_bytes=GIB // 2)


def test_a_stored_run_keeps_its_cohorts_on_another_machine(plan_on_gpus, tmp_path):
    manifest = plan_on_gpus("blindsight", {"seeds": 60}).build_manifest("run")
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    (tmp_path / "jobs/cell-0").mkdir(parents=True)
    Path(tmp_path, "jobs/cell-0/seeds-0-59.ckpt").touch()
    assert [get_size(plan_on_gpus("blindsight", {"seeds": 90}, gpu_count=n, output=tmp_path)) for n in (0, 2)] == [
        60,
        60,
    ]


@pytest.mark.parametrize(("gpu_bytes", "expected"), [(78 * GIB, range(6, 10)), (16 * GIB, range(1, 2))])
def test_workers_share_a_gpu_as_far_as_their_jobs_fit(plan_on_gpus, gpu_bytes, expected):
    plan = plan_on_gpus("table2", {}, gpu_bytes=gpu_bytes)
    jobs = [SimpleNamespace(cell=cell, memory_share=plan.memory_shares[i]) for i, cell in enumerate(plan.recipe.cells)]
    assert Pool(None).plan_workers(jobs)[1] in expected


@given(st.integers(0, 5000), st.integers(1, 2000), st.integers(1, 1500), st.integers(1, 8))
def test_cohorts_fit_and_train_little_padding(first_seed, seed_count, max_size, gpu_count):
    seeds = range(first_seed, first_seed + seed_count)
    size = memory.split_seeds(seeds, max_size, 1, gpu_count)
    assert size <= max_size
    assert size * len(list_cohorts(seeds, size)) <= 2 * seed_count + 25 * gpu_count
