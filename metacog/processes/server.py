"""The fork server: a single-threaded process that has imported the libraries, and forks every `ChildProcess`.

A request is one byte with the file descriptors of the child's status pipe, its message pipe, its stdout and stderr,
and the client socket, through which the child can start children of its own.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import psutil

from .inheritance import deserialize, prepare_process, unload_user_modules

PRELOADED_MODULES = ("metacog.runner.study", "metacog.tasks")
BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as server; server.run_server(int(sys.argv[1]))"
GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)  # sent to a whole process group; the server survives
DESCRIPTOR_COUNT = 5
EXIT_TIMEOUT_SECONDS = 1.0

_client: socket.socket | None = None
_lock = threading.RLock()


def start_fork_server() -> socket.socket:
    """Start the fork server unless it is running, and return its client socket. It lasts until this process exits.

    A single-threaded caller imports the libraries and forks the server, so that they are imported only once. Any other
    caller starts a new interpreter, which imports them concurrently. So call this before importing torch.
    """
    global _client
    with _lock:
        if _client is None or wait([_client], timeout=0):  # it is readable only at end of file
            _client, listener = socket.socketpair()
            with listener:
                pid = fork_server(listener) if preload_for_fork() else spawn_server(listener)
            atexit.register(stop_server, _client, pid, os.getpid())
        return _client


def preload_modules() -> None:
    for name in PRELOADED_MODULES:
        import_module(name)


def preload_for_fork() -> bool:
    """Import the libraries here if this process may be forked, and return whether it still may."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    if "torch" in sys.modules and sys.modules["torch"].cuda.device_count():
        return False  # the caller may have initialised CUDA, which a forked process cannot use
    preload_modules()
    # OpenBLAS joins its idle threads before a fork and exec; `group` rules out vfork. OpenMP's threads would remain.
    subprocess.run(":", shell=True, group=os.getegid())
    return psutil.Process().num_threads() == 1


def fork_server(listener: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {null, listener.fileno()}:
            os.dup2(null, descriptor)  # releases the caller's pipes and locks, whose objects may still close them
        atexit._clear()
        multiprocessing.current_process().daemon = False
        unload_user_modules()
        run_server(listener.detach())
    finally:
        os._exit(1)


def spawn_server(listener: socket.socket) -> int:
    package_root, working_directory = Path(__file__).parents[2], Path.cwd()
    entries = [Path(entry).absolute() for entry in sys.path]
    paths = [str(entry) for entry in entries if entry != working_directory or entry == package_root]
    listener.set_inheritable(True)
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-c", BOOTSTRAP, str(listener.fileno()), *paths],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in (0, 1)],
        setsigmask=GROUP_SIGNALS,
    )


def stop_server(client: socket.socket, pid: int, owner_pid: int) -> None:
    """Reap the server, so that the CPU time of its children counts as that of this process's children."""
    if os.getpid() == owner_pid:
        with suppress(OSError, psutil.NoSuchProcess):
            client.shutdown(socket.SHUT_RDWR)
            for server in psutil.wait_procs([psutil.Process(pid)], EXIT_TIMEOUT_SECONDS)[1]:
                server.kill()  # it is still importing


def run_server(listener_descriptor: int) -> NoReturn:
    """Fork a child for each request, until every client has exited."""
    for number in GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.chdir("/")
    preload_modules()
    gc.freeze()  # collections need not visit what was imported
    listener = socket.socket(fileno=listener_descriptor)
    children: dict[Connection, BaseProcess] = {}
    while True:
        # The timeout detects the exit of a child whose own forks keep its sentinel open.
        ready = wait([listener, *children, *(child.sentinel for child in children.values())], 0.5 if children else None)
        for status, child in list(children.items()):
            if status in ready or child.sentinel in ready or not child.is_alive():
                reap_child(children.pop(status), status, is_orphan=status in ready)
        if listener in ready:
            request, descriptors, *_ = socket.recv_fds(listener, 1, DESCRIPTOR_COUNT)
            if not request:
                break
            status = Connection(descriptors.pop(0))
            arguments = status, descriptors, [listener, *children]
            children[status] = multiprocessing.get_context("fork").Process(target=run_child, args=arguments)
            children[status].start()
            for descriptor in descriptors:
                os.close(descriptor)
    for status, child in children.items():
        reap_child(child, status, is_orphan=True)
    os._exit(0)


def reap_child(child: BaseProcess, status: Connection, is_orphan: bool) -> None:
    """Send the exit code of `child`. An orphan is killed first, with its process group if it leads one."""
    if is_orphan and child.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
    child.join()
    with status, suppress(OSError):
        status.send(child.exitcode)


def run_child(status: Connection, descriptors: list[int], server_handles: list[Connection]) -> None:
    """The entry point of a child. Its first two messages are the parent's state and the function to call."""
    global _client, _lock
    for handle in server_handles:
        handle.close()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    connection, _client, _lock = Connection(descriptors[0]), socket.socket(fileno=descriptors[3]), threading.RLock()
    for descriptor, standard_descriptor in zip(descriptors[1:3], (1, 2), strict=True):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with status:
        status.send(os.getpid())
    connection.recv().apply()
    prepare_process()
    target, arguments = deserialize(connection.recv_bytes())
    target(connection, *arguments)
