import os
import socket
import sys
import time

import psutil

import metacog.report.publish
from metacog.cli import main

SLOW_CALLBACK = """
    class SlowSteps(lightning.Callback):
        def on_train_batch_start(self, trainer, task, *_):
            with open("steps", "a") as file:
                print(task.global_step, file=file)
            if task.global_step >= 2 and os.path.exists("slow"):
                open("started", "w")
                time.sleep(0.2)
"""


def have_same_results(working_directory):
    """Whether the runs `out` and `whole` have identical results and curves."""
    return all(
        (working_directory / "out" / name).read_bytes() == (working_directory / "whole" / name).read_bytes()
        for name in ("results.csv", "curves.csv")
    )


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_modification_times(directory, pattern="**/*"):
    paths = [path for path in directory.glob(pattern) if path.is_file() and path.name != ".lock"]
    return {path: path.stat().st_mtime_ns for path in paths}


def run_quietly(overrides, output="out", workers=1, recipe="agl_low"):
    return metacog.run(recipe, overrides, output, workers, quiet=True)


def run_command(connection, arguments, variables):
    """A `ChildProcess` target that runs the command line without importing torch again, and exits with its status."""
    os.environ.update(variables)
    metacog.report.publish.write_page = lambda *_: None
    sys.exit(main(list(map(str, arguments))))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def format_options(overrides):
    return [word for key, value in overrides.items() for word in (f"--{key}", str(value))]
