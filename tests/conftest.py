import os
import signal
import subprocess
import sys
import textwrap
import uuid

import pytest
import torch
from lightning import Trainer

from metacog.cli import main
from metacog.processes import start_fork_server

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Starts the fork server before any test has patched a module."""
    start_fork_server()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, as a user would have."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def write_user_module(working_directory):
    """Writes a user's module into the working directory, and returns its name."""

    def write_module(source, name=None):
        name = name or f"lab_{uuid.uuid4().hex[:8]}"
        imports = "import os, signal, time, lightning, torch, metacog\nfrom metacog.components import *\n"
        (working_directory / f"{name}.py").write_text(imports + textwrap.dedent(source))
        sys.modules.pop(name, None)
        return name

    return write_module


@pytest.fixture
def tiny_overrides():
    """Overrides that make a grammar recipe take a fraction of a second."""
    return {"seeds": 4, "cohort": 2, "model.pretrain_epochs": 4, "model.cascade.ticks": 5}


@pytest.fixture
def skip_report_page(monkeypatch):
    """Figures take most of a tiny run's time, and have tests of their own."""
    monkeypatch.setattr("metacog.report.publish.write_page", lambda *_: None)


@pytest.fixture
def start_command():
    """Starts the command line in a process group of its own."""
    processes = []
    # A shell's background job inherits an ignored SIGINT, and would pass it on. A handler is reset by exec instead.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start_process(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "metacog", *map(str, arguments)]
        environment = os.environ | {"COLUMNS": "120"}
        processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **pipes, **options))
        return processes[-1]

    yield start_process
    signal.signal(signal.SIGINT, previous_handler)
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def run_invalid_recipe(working_directory, capsys):
    """Runs a recipe with invalid options, and returns the message, which must be short and leave no run directory."""

    def run_recipe(recipe, options):
        assert main(["run", recipe, *options.split()]) == 2
        error = capsys.readouterr().err
        assert len(error) < 300
        assert not (working_directory / "runs").exists()
        return error

    return run_recipe


@pytest.fixture
def make_trainer(tmp_path):
    """Builds a quiet CPU Trainer with the given options."""
    quiet = {"enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}
    defaults = quiet | {"accelerator": "cpu", "logger": False, "max_epochs": 1, "default_root_dir": tmp_path}
    return lambda **options: Trainer(**defaults | options)


@pytest.fixture
def make_sigterm_callback(write_user_module, working_directory):
    """Names a callback that sends SIGTERM when training reaches a step, the first time only."""

    def write_callback(step):
        name = write_user_module(f"""
            class SendSigterm(lightning.Callback):
                def on_train_batch_end(self, trainer, task, *_):
                    if trainer.is_global_zero and trainer.global_step >= {step} and not os.path.exists("stopped once"):
                        open("stopped once", "w").close()
                        os.kill(os.getpid(), signal.SIGTERM)
        """)
        return f"{name}.SendSigterm"

    return write_callback
