import os
import resource
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from textwrap import dedent

import gymnasium
import pettingzoo
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import has_exited, wait_until

from metacog.processes import ChildProcess

pytestmark = pytest.mark.usefixtures("working_directory")


def call_in_child(function):
    return (child := ChildProcess(lambda connection: connection.send(function()))).connection.recv(), child


def test_a_child_gets_the_current_state_of_its_parent(working_directory, monkeypatch):
    monkeypatch.setenv("METACOG_TEST", "set after the server started")
    monkeypatch.syspath_prepend("/no/such/directory")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, limits[1]))
    try:
        state, _ = call_in_child(
            lambda: (os.environ["METACOG_TEST"], Path.cwd(), sys.path, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert state == ("set after the server started", working_directory, [*sys.path, str(working_directory)], 777)


def test_a_child_can_make_the_environments_that_its_parent_registered(monkeypatch):
    class Weightless(CartPoleEnv):
        def __init__(self):
            super().__init__()
            self.gravity = 0

    spec = gymnasium.envs.registration.EnvSpec("Weightless-v0", Weightless)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert call_in_child(lambda: gymnasium.make("Weightless-v0").unwrapped.gravity)[0] == 0


def test_a_child_can_make_the_games_that_its_parent_registered(monkeypatch):
    monkeypatch.setitem(pettingzoo.parallel_registry, "lab/game-v0", None)
    with pytest.warns(UserWarning, match="Overriding"):
        pettingzoo.register("parallel", "lab/game-v0", entry_point=lambda size: 2 * size, kwargs={"size": 3})
    assert call_in_child(lambda: pettingzoo.spec("parallel", "lab/game-v0").make())[0] == 6


def test_a_child_imports_the_current_user_module_and_no_shadow_of_a_library(write_user_module):
    Path("statistics.py").write_text("raise SystemExit")
    for value in (1, 22):
        write_user_module(f"import statistics\nVALUE = {value}", "edited_lab")
        assert call_in_child(lambda: import_module("edited_lab").VALUE)[0] == value


def test_a_grandchild_comes_from_the_same_server_and_exits_with_its_parent():
    def start_grandchild(connection):
        grandchild = ChildProcess(lambda _: time.sleep(3600))
        connection.send(grandchild.pid)
        connection.recv()

    child = ChildProcess(start_grandchild)
    pid = child.connection.recv()
    assert psutil.Process(pid).ppid() == psutil.Process(child.pid).ppid()
    child.kill()
    assert child.describe_exit_status().startswith("was killed by SIGKILL")
    wait_until(lambda: has_exited(pid))


def test_the_exit_status_is_reported():
    assert ChildProcess(lambda _: sys.exit(3)).describe_exit_status() == "exited with status 3"


def run_script(source):
    """Runs `source` from a working directory that would shadow Lightning, and returns its stdout and stderr."""
    Path("scripts").mkdir()
    Path("scripts/study.py").write_text(
        "import psutil, threading, warnings, metacog\n"
        f"warnings.filterwarnings('error', message='.*fork')\n{dedent(source)}\n"
        "(server,) = psutil.Process().children()\n"
        "print('forked' if server.cmdline() == psutil.Process().cmdline() else 'spawned')"
    )
    Path("lightning.py").write_text("raise SystemExit('shadowed')")
    result = subprocess.run([sys.executable, "scripts/study.py"], capture_output=True, text=True)
    return result.stdout, result.stderr


def test_a_script_without_a_main_guard_runs_its_own_classes_and_imports_torch_once():
    assert run_script("""
        import metacog.report.publish
        metacog.report.publish.write_page = lambda *_: None
        class Sure(metacog.components.SecondOrderWager):
            def forward(self, inputs, outputs):
                return 1 + 0 * super().forward(inputs, outputs)
        overrides = {"seeds": 2, "cohort": 2, "model.pretrain_epochs": 2, "model.wager": Sure}
        print(metacog.run("agl_low", overrides, quiet=True).cells[0].metrics["high_wager_rate"].tolist())
    """) == ("[1.0, 1.0]\nforked\n", "")


def test_a_caller_with_threads_is_not_forked():
    assert run_script("""
        from metacog.processes import ChildProcess
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        def get_value():
            return 7
        def call_by_name(connection, path):
            connection.send(__import__("pkgutil").resolve_name(path)())
        child = ChildProcess(call_by_name, "__main__:get_value")
        print(child.connection.recv())
    """) == ("7\nspawned\n", "")
