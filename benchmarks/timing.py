import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

import metacog


class Cost(NamedTuple):
    cpu: float
    """Seconds of the whole call, report included, over this process and its workers."""
    megabytes: float
    """The largest resident size of any worker."""


def get_total_cpu_seconds() -> float:
    """Of this process and its descendants. The fork server is still running, and has reaped the workers."""
    return sum(sum(process.cpu_times()[:4]) for process in [psutil.Process(), *psutil.Process().children(True)])


def measure_run(recipe: str, overrides: dict[str, Any], workers: int | None = None, watch_memory: bool = False) -> Cost:
    sizes, done = [0], threading.Event()

    def sample_memory() -> None:
        while watch_memory and not done.wait(0.05):
            with suppress(psutil.Error):
                sizes.extend(child.memory_info().rss for child in psutil.Process().children(recursive=True))

    threading.Thread(target=sample_memory, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        start = get_total_cpu_seconds()
        metacog.run(recipe, overrides, directory, workers, quiet=True)
        cpu = get_total_cpu_seconds() - start
    done.set()
    return Cost(cpu, max(sizes) / 2**20)


def measure_medians(measures: dict[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """The measurements alternate, so that a change in the machine's load falls on them all."""
    rows = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return dict(zip(measures, map(statistics.median, zip(*rows, strict=True)), strict=True))


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
