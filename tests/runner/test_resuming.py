import json
import os
import resource
import shlex
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import (
    SLOW_CALLBACK,
    format_options,
    has_exited,
    have_same_results,
    read_modification_times,
    run_command,
    run_quietly,
    wait_until,
)

import metacog
from metacog.processes import ChildProcess
from metacog.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")


def test_a_run_is_extended_by_seeds_and_sweep_values_and_nothing_is_redone(working_directory, tiny_overrides):
    run_quietly(tiny_overrides | {"seeds": 3})
    before, jobs = (
        read_modification_times(working_directory / "out"),
        read_modification_times(working_directory / "out", "jobs/*/*"),
    )
    run_quietly(tiny_overrides | {"seeds": 3})
    assert read_modification_times(working_directory / "out") == before
    larger = tiny_overrides | {"seeds": 5, "sweep": {"model.setting": [3, 6]}}
    run_quietly(larger)
    run_quietly(larger, "whole")
    assert jobs.items() <= read_modification_times(working_directory / "out", "jobs/*/*").items()
    assert have_same_results(working_directory)


def test_any_other_change_is_refused_and_changes_nothing(working_directory, tiny_overrides):
    run_quietly(tiny_overrides)
    before = read_modification_times(working_directory / "out")
    for change, cause in [
        ({"model.epochs": 4}, "model.epochs was 3 and is now 4"),
        ({"trainer.precision": "bf16-mixed"}, "trainer.precision was 32-true"),
        ({"trainer.max_epochs": 2}, "trainer.max_epochs was unset and is now 2"),
        ({"cohort": 4}, "cohort was 2"),
        ({"seeds": 2}, "it has seeds 0 to 3"),
        ({"sweep": {"model.setting": [1, 2]}}, "model.setting was 6"),
    ]:
        with pytest.raises(metacog.RecipeError, match=cause):
            run_quietly(tiny_overrides | change)
    assert read_modification_times(working_directory / "out") == before


@contextmanager
def edit_manifest():
    manifest = json.loads(Path("out/run.json").read_text())
    yield manifest
    Path("out/run.json").write_text(json.dumps(manifest))


def test_another_device_or_library_version_is_accepted_and_reported(tiny_overrides, capsys):
    run_quietly(tiny_overrides | {"seeds": 2})
    with edit_manifest() as manifest:
        manifest["invocations"][0]["device"] = "cuda"
        manifest["invocations"][0]["versions"]["torch"] = "1.0"
        del manifest["cells"][0]["settings"]["trainer"]["max_epochs"]
    results = run_quietly(tiny_overrides | {"trainer.accelerator": "cpu", "trainer.devices": 1})
    assert results.table.seed.nunique() == 4
    assert "device cuda, then cpu; torch 1.0, then 2." in capsys.readouterr().err


def test_seeds_of_another_algorithm_are_not_pooled(tiny_overrides):
    run_quietly(tiny_overrides | {"seeds": 2})
    with edit_manifest() as manifest:
        manifest["cells"][0]["algorithm"] = "other"
    with pytest.raises(metacog.RecipeError, match="another algorithm"):
        run_quietly(tiny_overrides)


@pytest.mark.parametrize("has_user_code", [False, True])
def test_format_1_is_extended_unless_it_has_user_code(write_user_module, tiny_overrides, has_user_code):
    if has_user_code:
        tiny_overrides["model.cascade"] = f"{write_user_module('class Own(Cascade): pass')}.Own"
    run_quietly(tiny_overrides | {"seeds": 2})
    with edit_manifest() as manifest:
        manifest["format"], manifest["cells"][0]["algorithm"] = 1, "hashed differently"
        del manifest["cells"][0]["code"], manifest["cells"][0]["seeds_without_source"]
    if has_user_code:
        with pytest.raises(metacog.RecipeError, match="format 1, whose hashes cannot show whether lab_"):
            run_quietly(tiny_overrides)
    else:
        assert run_quietly(tiny_overrides).table.seed.nunique() == 4


def test_results_without_jobs_and_foreign_manifests_are_left_untouched(working_directory, tiny_overrides):
    run_quietly(tiny_overrides | {"seeds": 2})
    shutil.rmtree("out/jobs")
    for cause in ("has results.csv but no jobs", "not written by metacog"):
        before = read_modification_times(working_directory / "out")
        with pytest.raises(metacog.RecipeError, match=cause):
            run_quietly(tiny_overrides | {"model.epochs": 1})
        assert read_modification_times(working_directory / "out") == before
        Path("out/run.json").write_text('{"state": "done"}')


def test_a_directory_that_is_in_use_or_holds_other_files_is_refused(working_directory, tiny_overrides):
    with RunDirectory("out").acquire_lock(), pytest.raises(metacog.RecipeError, match="another run"):
        run_quietly(tiny_overrides)
    (working_directory / "out/results.csv").write_text("mine")
    with pytest.raises(metacog.RecipeError, match="holds other files"):
        run_quietly(tiny_overrides)
    assert (working_directory / "out/results.csv").read_text() == "mine"


def test_a_truncated_file_costs_only_its_own_job(working_directory, tiny_overrides, capsys):
    run_quietly(tiny_overrides | {"seeds": 6}, "whole")
    run_quietly(tiny_overrides)
    job, kept = (
        working_directory / "out/jobs/cell-0/seeds-0-1.pt",
        read_modification_times(working_directory / "out", "jobs/*/seeds-2-3.pt"),
    )
    for path in (job.with_name("seeds-4-5.ckpt"), job):
        path.write_bytes(job.read_bytes()[:9000])
    metacog.run("agl_low", tiny_overrides | {"seeds": 6}, "out")
    assert capsys.readouterr().err.count("is truncated or damaged") == 2
    assert kept.items() <= read_modification_times(working_directory / "out").items()
    assert have_same_results(working_directory)


def test_a_write_that_does_not_fit_is_explained_and_costs_no_finished_job(working_directory, tiny_overrides):
    run_quietly(tiny_overrides | {"seeds": 2})
    kept, limits = (
        read_modification_times(working_directory / "out", "jobs/*/*"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(metacog.RunError, match=r"File too large.*seeds-2-3\.pt"):
            run_quietly(tiny_overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_modification_times(working_directory / "out", "jobs/*/*") == kept
    run_quietly(tiny_overrides)
    run_quietly(tiny_overrides, "whole")
    assert have_same_results(working_directory)


def test_epochs_and_gradient_accumulation_resume_exactly(working_directory, tiny_overrides, make_sigterm_callback):
    trainer = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 5}
    overrides = tiny_overrides | {"seeds": 2, "model.pretrain_epochs": 9, "trainer": trainer}
    overrides["trainer.callbacks"] = make_sigterm_callback(5)
    with pytest.raises(metacog.RunError):
        run_quietly(overrides)
    assert Path("out/jobs/cell-0/seeds-0-1.ckpt").exists()
    assert not run_quietly(overrides).cells[0].notes
    run_quietly(overrides, "whole")
    assert have_same_results(working_directory)


@pytest.fixture
def slow_overrides(working_directory, write_user_module, tiny_overrides):
    """Overrides whose job, once it has created the file `started`, is slow for as long as the file `slow` exists."""
    (working_directory / "slow").touch()
    callback = f"{write_user_module(SLOW_CALLBACK)}.SlowSteps"
    return tiny_overrides | {"seeds": 2, "model.pretrain_epochs": 60, "trainer.callbacks": callback}


def count_starts_after_resuming(overrides, directory):
    """How often the resumed run started from step 0. Its results must be those of an uninterrupted run."""
    Path("slow").unlink()
    Path("steps").unlink()
    run_quietly(overrides, directory / "out")
    start_count = Path("steps").read_text().split().count("0")
    run_quietly(overrides, directory / "whole")
    assert have_same_results(directory)
    return start_count


def test_ctrl_c_leaves_no_process_and_prints_an_option_that_resumes(slow_overrides, start_command):
    process = start_command("run", "agl_low", "--output", "it's $HOME/out", *format_options(slow_overrides))
    wait_until(lambda: Path("started").exists() or process.poll() is not None)
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert shlex.split(stderr.partition("repeat the command with")[2]) == ["--output", "it's $HOME/out"]
    wait_until(lambda: all(has_exited(child.pid) for child in descendants))
    assert count_starts_after_resuming(slow_overrides, Path("it's $HOME")) == 0


@pytest.mark.parametrize(
    ("number", "signals_workers", "status"),
    [(signal.SIGTERM, False, 143), (signal.SIGTERM, True, 143), (signal.SIGKILL, False, -9)],
)
def test_a_stopped_run_leaves_no_worker_and_resumes_exactly(slow_overrides, number, signals_workers, status):
    command = ChildProcess(run_command, ["run", "agl_low", "--output", "out", *format_options(slow_overrides)], {})
    wait_until(lambda: Path("started").exists() or not command.is_alive())
    server = psutil.Process(command.pid).parent()
    workers = [child for child in server.children() if child.pid != command.pid and child.cwd() == str(Path.cwd())]
    command.send_signal(number)
    for process in [server, *workers] * signals_workers:
        process.send_signal(number)
    assert command.wait_for_exit(timeout=300) == status
    assert len(workers) == 1
    wait_until(lambda: has_exited(workers[0].pid))
    assert count_starts_after_resuming(slow_overrides, Path()) == (number == signal.SIGKILL)
