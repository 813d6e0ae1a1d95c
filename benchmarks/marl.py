"""Joint steps a second of `marl_cooperative` on Harvest beside the bare simulator, and the memory of all its processes.

python benchmarks/marl.py        # needs two idle cores
python benchmarks/marl.py paper  # the cost of `marl_paper` on each substrate of `table4`
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from lightning import Callback
from timing import measure_run

from metacog.config import files
from metacog.tasks.marl.substrate import Substrate

ENV = "commons_harvest__closed"


class BatchMonitor(Callback):
    def __init__(self, file: str, command_pid: int) -> None:
        self.file, self.command_pid = file, command_pid

    def on_train_batch_end(self, *_) -> None:
        command = psutil.Process(self.command_pid)
        processes = [command, *command.children(recursive=True)]
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        megabytes = sum(process.memory_full_info().pss for process in processes) / 2**20
        with Path(self.file).open("a") as file:
            print(time.perf_counter(), cpu_seconds, megabytes, file=file)

    on_train_start = on_train_batch_end


def measure_simulator_step() -> tuple[float, float]:
    """Wall and CPU seconds, as Melting Pot builds it, with all its observations. The reset is not timed."""
    game, rng = Substrate(ENV, None, has_state=False), np.random.default_rng(0)
    from meltingpot.utils.substrates.builder import builder

    env = builder(game.create_settings())
    env.reset()
    numbers, action_set = range(1, len(game.roles) + 1), game.config.action_set
    actions = [
        {f"{n}.{key}": value for n in numbers for key, value in rng.choice(action_set).items()} for _ in range(999)
    ]
    start, cpu_start = time.perf_counter(), time.process_time()
    for action in actions:
        env.step(action)
    return (time.perf_counter() - start) / len(actions), (time.process_time() - cpu_start) / len(actions)


def measure_batches(recipe: str, arguments: dict[str, Any], batch_count: int, batch_size: int) -> np.ndarray:
    """Wall and CPU seconds a step, in each of `batch_count` batches of `batch_size` steps."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "batches.txt")
        sizes = {"frames": batch_count * batch_size, "episodes": 1, "scripted_policy": 0}
        monitor = {"class_path": BatchMonitor, "file": str(file), "command_pid": os.getpid()}
        measure_run(recipe, {"seeds": 1, "model": arguments | sizes, "trainer.callbacks": monitor})
        rows = np.loadtxt(file)
    print("MB in all after each batch:", *rows[1:, 2].round().astype(int))
    return np.diff(rows[:, :2], axis=0) / batch_size


def compare_with_simulator() -> None:
    bare = list(map(statistics.median, zip(*(measure_simulator_step() for _ in range(3)), strict=True)))
    # The first batch starts the processes, and the eleventh has the next resets.
    training = measure_batches("marl_cooperative", {"env": ENV}, 11, 8000)[1:].mean(0)
    for name, (seconds, cpu_seconds) in {"bare simulator": bare, "training, resets included": training}.items():
        print(f"{name}: {1 / seconds:.0f} steps a second, {1000 * cpu_seconds:.2f} CPU ms a step")
    print(f"training has {bare[0] / training[0]:.0%} of the bare simulator's rate")


def measure_paper_costs() -> None:
    """With one simulator, so that the timed episode includes its own reset."""
    for name, arguments in files.read_yaml(files.find_recipe("table4"))["sweep"]["model"].items():
        cpu_seconds = measure_batches("marl_paper", arguments | {"simulators": 1}, 1, 1000)[0, 1]
        print(f"{name}: {1000 * cpu_seconds:.0f} CPU ms a step, {cpu_seconds * 1_500_000 / 3600:.1f} CPU hours a seed")


if __name__ == "__main__":
    measure_paper_costs() if "paper" in sys.argv else compare_with_simulator()
