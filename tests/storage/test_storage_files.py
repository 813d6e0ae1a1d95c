import errno
import json
import pickle
from fractions import Fraction

import pytest
import torch

from metacog import RecipeError, Results
from metacog.storage.files import CorruptFileError, load_tensors, save_tensors, write_file
from metacog.storage.run_directory import FORMAT, RunDirectory

CONTENT = {"accuracy": torch.tensor([0.25, 0.75], dtype=torch.float64)}


def iter_bit_flips(path):
    """Flips one bit of each byte of `path` in turn."""
    original = path.read_bytes()
    for index in range(len(original)):
        path.write_bytes(original[:index] + bytes([original[index] ^ 1 << index % 8]) + original[index + 1 :])
        yield index


def test_a_flipped_bit_in_any_byte_is_reported(tmp_path):
    save_tensors(path := tmp_path / "job.pt", CONTENT)
    assert load_tensors(path)["accuracy"].tolist() == [0.25, 0.75]
    for _ in iter_bit_flips(path):
        with pytest.raises(CorruptFileError, match="damaged"):
            load_tensors(path)


def test_an_io_error_is_not_reported_as_damage(tmp_path, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    save_tensors(path := tmp_path / "job.pt", CONTENT)
    monkeypatch.setattr("numpy.memmap", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        load_tensors(path)


def test_curves_of_different_jobs_are_joined_by_step(write_run):
    def create_record(steps):
        return {"curves": {"loss": torch.tensor([steps] * 2) / 10}, "curve_steps": {"loss": torch.tensor(steps)}}

    curves = Results(write_run([create_record([10, 20, 30]), create_record([20, 40])])).curves.dropna()
    assert curves.step[curves.seed == 2].tolist() == [20, 40]
    assert (len(curves), curves.loss.tolist()) == (10, (curves.step / 10).tolist())


def test_a_flipped_bit_in_format_1_is_reported_unless_it_is_in_an_unused_field(tmp_path):
    torch.save(CONTENT, path := tmp_path / "job.pt")
    start, reported = path.read_bytes().index(CONTENT["accuracy"].numpy().tobytes()), set()
    for index in iter_bit_flips(path):
        try:
            loaded = load_tensors(path)
        except CorruptFileError:
            reported.add(index)
        else:
            assert (loaded.pop("accuracy").tolist(), loaded) == ([0.25, 0.75], {"format": FORMAT})
    assert reported >= set(range(start, start + 16))


@pytest.mark.parametrize("length", [0, 10, 500, -1, -8])
def test_a_truncated_file_is_reported(tmp_path, length):
    save_tensors(path := tmp_path / "job.pt", CONTENT)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CorruptFileError, match="truncated"):
        load_tensors(path)


def test_objects_are_neither_saved_as_plain_nor_loaded(tmp_path):
    with pytest.raises(TypeError, match="Fraction"):
        save_tensors(tmp_path / "job.pt", {"value": Fraction(1, 2)}, plain=True)
    save_tensors(tmp_path / "job.pt", {"value": Fraction(1, 2)})
    with pytest.raises(CorruptFileError, match="more than tensors") as error:
        load_tensors(tmp_path / "job.pt")
    assert isinstance(error.value.__cause__, pickle.UnpicklingError)


def test_a_write_does_not_follow_a_symbolic_link(tmp_path):
    (tmp_path / "other.txt").write_text("kept")
    (tmp_path / "results.csv.partial").symlink_to(tmp_path / "other.txt")
    write_file(tmp_path / "results.csv", "new")
    assert [(tmp_path / name).read_text() for name in ("other.txt", "results.csv")] == ["kept", "new"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2, "na', "truncated or damaged"),
        ("[" * 100_000, "truncated or damaged"),
        ('{"status": "done"}', "not written by metacog"),
        ("[1]", "not written by metacog"),
        ('{"format": "csv"}', "not written by metacog"),
        ('{"format": 1}', "'name': Field required"),
        ('{"format": 3}', "has format 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_or_foreign_manifest_is_refused_for_reading_and_writing(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    for function in (RunDirectory.read_manifest, RunDirectory.check_writable):
        with pytest.raises(RecipeError, match=cause):
            function(RunDirectory(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"id": 0', '"id": "../../elsewhere"', "cells.0.id"),
        ('"seeds": 2', '"seeds": 1000000000000', "at most 1,000,000"),
        ('"invocations": []', '"invocations": [{"versions": {}}]', "invocations.0.device"),
        ('"seed": 0', '"seed": -1', "'seed'"),
        ('"cohort": 2', '"cohort": 0', "settings.cohort"),
        ('"lab.Task"', '"../lab.py"', "class_path"),
        ('"labels": {}', '"labels": {"key": [1]}', "labels.key"),
        ('"published": {}', '"published": {"accuracy": "high"}', "published.accuracy"),
    ],
)
def test_an_invalid_value_in_a_manifest_is_refused_by_key(write_run, old, new, cause):
    manifest = write_run([{}]) / "run.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(RecipeError, match=cause):
        Results(manifest.parent)


def test_results_leave_out_a_file_that_is_not_a_job(write_run):
    results = Results(write_run([{}, {"metrics": None}, {"metrics": {"score": torch.ones(1)}}]))
    assert results.cells[0].seeds.tolist() == [0, 1]
    assert ["damaged" in problem for problem in results.problems] == [True, True, False]


def test_results_have_only_the_seeds_of_the_manifest(write_run):
    manifest = write_run([{}, {}, {}]) / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"seed": 1, "seeds": 2}))
    assert Results(manifest.parent).cells[0].seeds.tolist() == [1, 2]


def test_results_give_the_seeds_of_each_note_and_of_each_missing_metric(write_run):
    newer = {"metrics": {"score": torch.ones(2), "added": torch.ones(2)}, "notes": ["stopped early", "restarted"]}
    (cell,) = Results(write_run([{"notes": ["restarted"]}, newer])).cells
    assert cell.notes == {"restarted": [0, 1, 2, 3], "stopped early": [2, 3]}
    assert cell.undefined == {("added", "it was not computed when these seeds were trained"): [0, 1]}
