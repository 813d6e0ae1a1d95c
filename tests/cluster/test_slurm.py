import os
import pickle
import signal
import subprocess

import pytest
from helpers import SLOW_CALLBACK, format_options, have_same_results, wait_until

import metacog

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("slurm", "working_directory", "skip_report_page")]


def list_queued_jobs():
    return subprocess.check_output(["squeue", "--noheader", "--array", "--format=%i"], text=True).split()


@pytest.fixture
def running_array(working_directory, write_user_module, tiny_overrides, start_command):
    """Starts an array of one job, and waits until it is training. Returns the command and a final check."""
    overrides = tiny_overrides | {
        "seeds": 2,
        "model.pretrain_epochs": 600,
        "trainer.callbacks": f"{write_user_module(SLOW_CALLBACK)}.SlowSteps",
    }
    (working_directory / "slow").touch()
    process = start_command("run", "agl_low", *format_options(overrides), "--output", "out", "--slurm", "usual")
    wait_until((working_directory / "started").exists)

    def finish_and_compare():
        (working_directory / "slow").unlink()
        if process.poll() is None:
            assert process.wait() == 0, process.stderr.read()
        metacog.run("agl_low", overrides, "out", quiet=True, slurm="usual")
        assert (working_directory / "steps").read_text().split() == [
            str(step) for step in range(603)
        ]  # none was lost or redone
        metacog.run("agl_low", overrides, "whole", quiet=True)
        assert have_same_results(working_directory)

    return process, finish_and_compare


def test_an_array_gives_the_local_runs_results(working_directory, write_user_module, tiny_overrides, monkeypatch):
    module = write_user_module("""
        class Squared(SecondOrderWager):
            def compare(self, inputs, outputs):
                return (inputs - outputs) ** 2
    """)
    overrides = tiny_overrides | {"sweep.model.wager": ["SecondOrderWager", f"{module}.Squared"]}
    results = metacog.run(
        "agl_low", overrides, "my runs/out", workers=3, quiet=True, slurm={"mem": 1, "time": "0:30:00"}
    )
    metacog.run("agl_low", overrides, "my runs/whole", quiet=True)
    assert have_same_results(working_directory / "my runs")
    assert len(list(results.path.glob("slurm/*/*_log.out"))) == 3


class CreatesFile:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_pickles_left_in_the_run_directory_are_never_read(working_directory, tiny_overrides):
    metacog.run("agl_low", tiny_overrides | {"seeds": 2}, "out", quiet=True)
    (working_directory / "out/slurm").mkdir()
    for job_id in range(100):
        for name in (f"{job_id}_submitted.pkl", f"{job_id}_0_result.pkl"):
            (working_directory / "out/slurm" / name).write_bytes(pickle.dumps(CreatesFile()))
    (working_directory / "submitit.py").write_text("open('imported', 'w')")
    assert metacog.run("agl_low", tiny_overrides, "out", quiet=True, slurm={}).table.seed.nunique() == 4
    assert not {"unpickled", "imported"} & {path.name for path in working_directory.iterdir()}


def test_a_preempted_job_resumes(working_directory, running_array):
    _, finish_and_compare = running_array
    subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=2", "true"], check=True)
    assert list(working_directory.glob("out/jobs/*/*.ckpt"))
    finish_and_compare()


def test_a_job_that_is_warned_of_its_time_limit_resumes(working_directory, running_array):
    _, finish_and_compare = running_array
    subprocess.run(["scancel", "--signal=USR2", *list_queued_jobs()], check=True)
    wait_until(lambda: list(working_directory.glob("out/jobs/*/*.ckpt")))
    finish_and_compare()


def test_ctrl_c_cancels_the_array_and_the_run_resumes_later(running_array):
    process, finish_and_compare = running_array
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    wait_until(lambda: not list_queued_jobs())
    finish_and_compare()


def test_an_array_that_outlives_its_command_is_waited_for_and_not_submitted_again(running_array):
    process, finish_and_compare = running_array
    process.kill()
    process.wait()
    assert list_queued_jobs()
    finish_and_compare()


def test_a_cancelled_array_is_reported(running_array):
    process, finish_and_compare = running_array
    subprocess.run(["scancel", *list_queued_jobs()], check=True)
    assert process.wait() == 1
    assert "SLURM ended it early" in process.stderr.read()
    finish_and_compare()


def test_code_that_is_edited_in_the_queue_is_not_mixed_in(working_directory, running_array):
    process, _ = running_array
    (module,) = working_directory.glob("lab_*.py")
    module.write_text(module.read_text().replace("0.2", "0.25"))
    subprocess.run(["scontrol", "requeue", *list_queued_jobs()], check=True)
    assert process.wait() == 1
    assert "has changed since it was queued" in process.stderr.read()


def test_a_failed_job_is_reported_while_the_others_finish(working_directory, write_user_module, tiny_overrides):
    module = write_user_module("""
        class Raises(Cascade):
            def update(self, activation, drive):
                raise ZeroDivisionError("on purpose")
    """)
    with pytest.raises(metacog.RunError, match="ZeroDivisionError: on purpose"):
        metacog.run(
            "agl_low", tiny_overrides | {"sweep.model.cascade": [f"{module}.Raises", "Cascade"]}, "out", 1, True, {}
        )
    assert metacog.Results("out").table.seed.nunique() == 4


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("nowhere", "invalid partition"),
        ("{memry:4G,}", "memry:4G needs a word"),
        ('{"memry":"4G"}', "unrecognized option '--memry"),
        ('{"cpus_per_task":99}', "configuration is not available"),
        ('{"array":"1-3"}', "set by metacog"),
    ],
)
def test_what_the_cluster_would_refuse_is_refused_at_once(option, message, run_invalid_recipe):
    assert message in run_invalid_recipe("agl_low", f"--slurm {option}")
