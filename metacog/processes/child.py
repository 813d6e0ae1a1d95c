"""The parent's handle on a process that the fork server has started."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe

from metacog.errors import RunError

from .inheritance import ParentState, serialize
from .server import start_fork_server


class ChildProcess:
    """A process that runs `target(connection, *arguments)`. It is killed when its parent exits or drops this object.

    The child gets the parent's `ParentState`, and imports user modules afresh. Classes and functions of `__main__`
    are sent by value, so the parent may be a notebook or a script without a `__main__` guard.

    Args:
        target: The function that the child runs. Its first argument is the child's end of the pipe.
        arguments: Its other arguments, which cloudpickle must be able to serialise.

    Attributes:
        connection: The parent's end of the pipe to `target`.
        pid: The child's process id.

    Example:
        >>> child = ChildProcess(lambda connection, x: connection.send(2 * x), 21)
        >>> child.connection.recv(), child.describe_exit_status()
        (42, 'exited with status 0')
    """

    def __init__(self, target: Callable[..., object], *arguments: object) -> None:
        client, payload = start_fork_server(), serialize((target, arguments))
        (self.connection, child_connection), (self._status, server_status) = Pipe(), Pipe()
        self._exit_code: int | None = None
        with child_connection, server_status:
            socket.send_fds(client, [b"\0"], [server_status.fileno(), child_connection.fileno(), 1, 2, client.fileno()])
        try:
            self.pid: int = self._status.recv()
        except EOFError:
            raise RunError("The fork server exited before it could start a process.") from None
        with suppress(OSError):  # a dead child is detected when `connection` is read
            self.connection.send(ParentState())
            self.connection.send_bytes(payload)

    def wait_for_exit(self, timeout: float | None = None) -> int | None:
        """The exit code, which is negative for a signal; None if the process is still running after `timeout`."""
        if self._exit_code is None and self._status.poll(timeout):
            try:
                self._exit_code = self._status.recv()
            except (EOFError, OSError):  # the server was killed, so nothing else would end its child
                self._exit_code = -signal.SIGKILL
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
        return self._exit_code

    def is_alive(self) -> bool:
        """Whether the process has not yet exited."""
        return self.wait_for_exit(timeout=0) is None

    def send_signal(self, number: int) -> None:
        """Send the signal `number`, unless the process has exited."""
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to exit."""
        self.send_signal(signal.SIGKILL)
        self.wait_for_exit()

    def describe_exit_status(self) -> str:
        """Wait for the process to exit, and return a phrase such as "was killed by SIGKILL"."""
        code = self.wait_for_exit() or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return cause + ", perhaps for lack of memory" * (code == -signal.SIGKILL)
