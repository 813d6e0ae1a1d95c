"""On a CUDA GPU: the time of a training step with and without graphs, and the whole of `lightning run table2`.

make gpu
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer

from metacog import Results, Task, tasks

WARM_UP_STEP_COUNT, STEP_COUNT = 20, 120
TASKS = {
    "blindsight, setting 3": (partial(tasks.Blindsight, setting=3, epochs=STEP_COUNT), 100),
    "blindsight, setting 6": (partial(tasks.Blindsight, epochs=STEP_COUNT), 100),
    "grammar, setting 6": (partial(tasks.ArtificialGrammar, pretrain_epochs=STEP_COUNT), 100),
    "discrimination": (partial(tasks.Discrimination, updates=STEP_COUNT), 10),
    "nback": (partial(tasks.NBack, updates=STEP_COUNT), 1),
    "self_model": (partial(tasks.SelfModel, updates=STEP_COUNT, events=2), 1),
}


class StepTimer(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in (WARM_UP_STEP_COUNT, STEP_COUNT):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def measure_step(create_task: Any, seed_count: int, uses_graphs: bool) -> tuple[float, list[str]]:
    """Milliseconds for a step, Lightning's loop included, and the task's notes."""
    os.environ["METACOG_CUDA_GRAPHS"] = str(int(uses_graphs))
    task, timer = Task.stack([create_task() for _ in range(seed_count)]), StepTimer()
    task.logs = False
    Trainer(accelerator="cuda", devices=1, max_epochs=1, barebones=True, callbacks=[timer]).fit(task)
    return 1000 * (timer.times[1] - timer.times[0]) / (STEP_COUNT - WARM_UP_STEP_COUNT), task.notes


def print_table2_time() -> None:
    with tempfile.TemporaryDirectory() as directory:
        command, start = [sys.executable, "-m", "metacog", "run", "table2", "--output", directory], time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, results = time.perf_counter() - start, Results(directory)
        (invocation,) = results.manifest["invocations"]
        print(f"table2: {seconds:.1f} s in all, {invocation['seconds']} s of it in {invocation['workers']} workers")
        means = results.table.pivot_table("value", ["metric", "model"], "model.setting")
        print(means.loc[["accuracy", "wager_accuracy"]].round(3), flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and PyTorch finds none.")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    print_table2_time()
    print(f"{torch.cuda.get_device_name()}\n{'ms a step':24}{'seeds':>8}{'eager':>8}{'graph':>8}")
    for name, (create_task, seed_count) in TASKS.items():
        (eager, _), (graphed, notes) = (measure_step(create_task, seed_count, flag) for flag in (False, True))
        print(f"{name:24}{seed_count:8}{eager:8.2f}{graphed:8.2f}", *notes, flush=True)
