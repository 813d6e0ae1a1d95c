"""The one launcher of workers, DDP ranks and simulators. Importing it does not import torch."""

from .child import ChildProcess
from .server import start_fork_server

__all__ = ["ChildProcess", "start_fork_server"]
