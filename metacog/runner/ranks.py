"""One learner on several devices. The job's worker is rank 0, and starts the other ranks.

Lightning's own launcher would run the user's script again, which a notebook does not have.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import distributed

from metacog.processes import ChildProcess


@dataclass
class Rank(LightningEnvironment):
    """A process's position under DDP: `index` among `count` ranks, of which `local_count` are on each node."""

    index: int = 0
    count: int = 1
    local_count: int = 1

    def __post_init__(self) -> None:
        super().__init__()

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.index % self.local_count

    def node_rank(self) -> int:
        return self.index // self.local_count


@contextmanager
def join_process_group(rank: Rank, rendezvous_uri: str, backend: str) -> Iterator[Rank]:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are local, so listen only on loopback
    distributed.init_process_group(backend, init_method=rendezvous_uri, rank=rank.index, world_size=rank.count)
    try:
        yield rank
    finally:
        distributed.destroy_process_group()


def run_rank(_: Connection, target: Callable[[Rank], object], rank: Rank, rendezvous_uri: str, backend: str) -> None:
    with join_process_group(rank, rendezvous_uri, backend):
        target(rank)


@contextmanager
def spawn_ranks(count: int, accelerator: str, target: Callable[[Rank], object]) -> Iterator[Rank]:
    """Make this process rank 0 of `count`, while child processes run `target` as the other ranks."""
    if count == 1:
        yield Rank()
        return
    backend = "nccl" if accelerator == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as directory:
        uri = Path(directory, "rendezvous").as_uri()
        children = [
            ChildProcess(run_rank, target, Rank(index, count, count), uri, backend) for index in range(1, count)
        ]
        with join_process_group(Rank(0, count, count), uri, backend) as rank:
            try:
                yield rank
            finally:
                for child in children:
                    child.kill()
