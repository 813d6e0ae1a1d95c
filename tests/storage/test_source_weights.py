from unittest.mock import Mock

import pytest

from metacog import RecipeError
from metacog.storage import weights
from metacog.storage.weights import read_source_weights

SWEEP = [{"n": n, "setting": setting} for n in (1, 2) for setting in (1, 6)]


def read_values(run, arguments, seeds=(0,)):
    return [int(state["weight"]) for state in read_source_weights(run, seeds, len(seeds), arguments)]


def test_each_job_file_is_read_once(write_run, monkeypatch):
    monkeypatch.setattr(weights, "load_tensors", load_tensors := Mock(wraps=weights.load_tensors))
    assert read_values(write_run([{}, {}]), {}, range(4)) == [0, 1, 2, 3]
    assert load_tensors.call_count == 2


def test_the_cell_is_the_one_with_the_models_values_or_the_one_named(write_run):
    run = write_run([{}], SWEEP)
    assert read_values(run, {"n": 2, "setting": 6, "epochs": 5}) == [300]
    assert read_values(run / "jobs" / "cell-1", {"n": 2, "setting": 6}) == [100]


def test_a_single_cell_is_used_whatever_its_values(write_run):
    assert read_values(write_run([{}], [{"n": 1}]), {"n": 2}) == [0]


@pytest.mark.parametrize(
    ("suffix", "arguments", "message"),
    [
        ("", {"n": 2}, r"2 cells .* \S+cell-2 \(model.n=2, model.setting=1\), \S+cell-3 \(.*\)\.$"),
        ("", {"n": 3, "setting": 1}, "0 cells .*cell-0"),
        ("jobs/cell-9", {}, "no cell-9"),
    ],
)
def test_an_ambiguous_cell_is_refused_with_the_choices(write_run, suffix, arguments, message):
    with pytest.raises(RecipeError, match=f"model.init_from: .*{message}"):
        read_values(write_run([{}], SWEEP) / suffix, arguments)


def test_missing_and_damaged_jobs_are_refused(write_run):
    run = write_run([{}, {}])
    with pytest.raises(RecipeError, match="has seeds 0 to 3, not 4"):
        read_values(run, {}, range(5))
    (job := run / "jobs" / "cell-0" / "seeds-0-1.pt").write_bytes(b"")
    with pytest.raises(RecipeError, match=r"model\.init_from: .*damaged"):
        read_values(run, {})
    job.unlink()
    with pytest.raises(RecipeError, match="0 has not finished"):
        read_values(run, {})
