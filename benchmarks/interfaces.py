"""Each job through each of its interfaces, at a usual size and at ten times it, in CPU seconds on one thread of Linux.

python benchmarks/interfaces.py [--usual] [CASE ...]

Every measurement has a process of its own, forked after the imports, whose time is then added to it.
"""

import argparse
import atexit
import contextlib
import io
import json
import logging
import multiprocessing
import os
import pkgutil
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import lightning
import torch
from people import write_simulated_file
from timing import get_total_cpu_seconds
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import metacog.tasks
from metacog import cli
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.processes.server import preload_modules
from metacog.report.publish import rebuild_report

Interfaces = dict[str, Callable[[], object]]

WAGER, CASCADE = {"model.wager": "subclasses.OwnWager"}, {"model.cascade": "subclasses.OwnCascade"}
STORE, DISTILLER = {"model.store": "subclasses.OwnStore"}, {"model.distiller": "subclasses.OwnDistiller"}
CATEGORISER = {"model.categoriser": "subclasses.OwnCategoriser"}
ONE_SEED = {"seeds": 1, "cohort": 1}
BRIEF_TRAINING = {"model.pretrain_epochs": 1, "model.epochs": 1}
TWO_GAMES = {"model.envs": ["breakout", "space_invaders"], "model.evaluation_frames": 1000}


def run_command(*words: str, overrides: dict[str, Any] | None = None) -> None:
    options = [word for key, value in (overrides or {}).items() for word in (f"--{key}", json.dumps(value))]
    assert cli.main([*words, *options]) == 0


def run_trainer(recipe_name: str, overrides: dict[str, Any]) -> None:
    """Train and test with a Trainer that has all its defaults, as a user's script would."""
    recipe = Recipe(read_config(recipe_name, overrides))
    (cell,) = recipe.cells
    size = recipe.header.cohort or cell.model.cls.cohort
    for _ in recipe.header.seeds[::size]:
        task, trainer = cell.model.cls.stack([cell.model.build() for _ in range(size)]), lightning.Trainer()
        trainer.fit(task)
        trainer.test(task)


def prepare_task(recipe: str, key: str, size: int, overrides: dict, subclasses: dict, scale: int) -> Interfaces:
    overrides = overrides | {key: scale * size}
    return {
        "command": partial(run_command, "run", recipe, overrides=overrides),
        "Python": partial(metacog.run, recipe, overrides),
        "Trainer": partial(run_trainer, recipe, overrides),
        "subclass": partial(metacog.run, recipe, overrides | subclasses),
    }


def prepare_pair(recipe: str, key: str, size: int, overrides: dict, subclasses: dict, scale: int) -> Interfaces:
    """A task with components that its recipe lacks, as the parents of `subclasses` and as those."""
    if "model.distiller" in subclasses:
        measure_call(partial(metacog.run, recipe, overrides | {key: 1}, "teacher"))
        overrides = overrides | {"model.init_from": "teacher"}
    parents = {slot: pkgutil.resolve_name(name).__base__.__name__ for slot, name in subclasses.items()}
    overrides = overrides | {key: scale * size}
    return {
        "stock": partial(metacog.run, recipe, overrides | parents),
        "subclass": partial(metacog.run, recipe, overrides | subclasses),
    }


class Rows(Dataset):
    def __init__(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.labels[index]


class Stream(IterableDataset):
    def __init__(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __iter__(self) -> Any:
        return zip(self.inputs, self.labels, strict=True)


def fit_classifier(scale: int, kind: type[Dataset], uses_loader: bool = False) -> None:
    torch.manual_seed(0)
    labels = torch.randint(10, (1000 * scale,))
    data = kind(torch.randn(10, 100)[labels] + 3 * torch.randn(len(labels), 100), labels)
    arguments = {"updates": 100 * scale, "wager_updates": 25 * scale} | ({} if uses_loader else {"data": data})
    task, trainer = metacog.tasks.Classifier(**arguments), lightning.Trainer()
    trainer.fit(task, DataLoader(data, 64, shuffle=True) if uses_loader else None)
    trainer.test(task)


def prepare_loaders(scale: int) -> Interfaces:
    interfaces = {kind.__name__: partial(fit_classifier, scale, kind) for kind in (TensorDataset, Rows, Stream)}
    return interfaces | {"DataLoader": partial(fit_classifier, scale, Rows, uses_loader=True)}


def prepare_test(scale: int) -> Interfaces:
    measure_call(partial(metacog.run, "agl_low", BRIEF_TRAINING | {"seeds": 75 * scale}, "source"))
    lesion = {"lesion": "wager.comparator", "lesion.noise": 1}
    return {
        "command": partial(run_command, "test", "source", overrides={"model.test_strings": 31}),
        "Python, lesion": partial(metacog.evaluate_run, "source", lesion),
    }


def prepare_report(key: str, scale: int) -> Interfaces:
    sweep = {"seeds": 2, "cohort": 2, "sweep.model.hidden": list(range(8, 8 + 4 * scale))}
    overrides = BRIEF_TRAINING | (sweep if key == "cells" else {"seeds": 225 * scale})
    measure_call(partial(metacog.run, "agl_low", overrides, "source"))
    return {
        "command": partial(run_command, "report", "source"),
        "Python": partial(rebuild_report, [Path("source")], None, False),
    }


def prepare_import(scale: int) -> Interfaces:
    write_simulated_file(Path("trials.csv"), 50_000 * scale, 50 * scale)
    return {
        "command": partial(run_command, "import", "trials.csv"),
        "Python": partial(metacog.import_trials, "trials.csv"),
    }


def prepare_fit(scale: int) -> Interfaces:
    write_simulated_file(Path("trials.csv"), 1000 * scale, 2 * scale)
    measure_call(partial(metacog.import_trials, "trials.csv", "people"))
    measure_call(partial(metacog.run, "discrimination", ONE_SEED | {"model.updates": 50}, "source"))
    return {
        "command": partial(run_command, "fit", "source", "--to", "people"),
        "Python": partial(metacog.fit_run, "source", "people"),
    }


TASKS = {
    "agl_low": ("seeds", 75, {}, WAGER | CASCADE),
    "blindsight": ("model.epochs", 50, {"seeds": 25}, WAGER | CASCADE),
    "digits": ("model.updates", 200, {"seeds": 10, "model.wager_updates": 50}, WAGER | CASCADE),
    "discrimination": ("model.updates", 100, ONE_SEED, WAGER | CASCADE),
    "nback": ("model.updates", 200, ONE_SEED | {"model.n": 2}, WAGER | STORE),
    "self_model": ("model.events", 48, ONE_SEED | {"model.updates": 300}, CATEGORISER),
    "sarl": ("model.frames", 10_000, ONE_SEED, WAGER | CASCADE),
    "continual": ("model.frames", 10_000, ONE_SEED | TWO_GAMES, STORE),
    "marl": ("model.frames", 3000, ONE_SEED | {"model.env": "commons_harvest__closed", "model.episodes": 1}, WAGER),
}
PAIRS = {
    "agl_low+store": ("model.pretrain_epochs", 60, ONE_SEED, STORE),
    "agl_low+distiller": ("model.pretrain_epochs", 60, {"seeds": 10, "cohort": 10}, DISTILLER),
    "nback+cascade": ("model.updates", 30, ONE_SEED | {"model.n": 2, "model.test_episodes": 200}, CASCADE),
    "self_model+wager+store": ("model.updates", 100, ONE_SEED | {"model.events": 10}, WAGER | STORE),
}
CASES: dict[str, Callable[[int], Interfaces]] = {
    **{name: partial(prepare_task, name, *case) for name, case in TASKS.items()},
    **{name: partial(prepare_pair, name.partition("+")[0], *case) for name, case in PAIRS.items()},
    "loaders": prepare_loaders,
    "test": prepare_test,
    "import": prepare_import,
    "fit": prepare_fit,
    "report:seeds": partial(prepare_report, "seeds"),
    "report:cells": partial(prepare_report, "cells"),
}


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    atexit._clear()  # the parent's
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        function()
    seconds = get_total_cpu_seconds()
    atexit._run_exitfuncs()  # reaps the fork server, so that its workers count as children
    return seconds, max(
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ) / 1024


def measure_call(function: Callable[[], object]) -> tuple[float, float]:
    """The CPU seconds of `function` in a forked process, and the megabytes of its largest process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(time_call, function).result()


def print_rows(name: str, scales: list[int], import_seconds: float) -> None:
    """Growth is that of the interface that grows most, without the imports."""
    usual: list[float] = []
    for scale in scales:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            interfaces = CASES[name](scale)
            if not usual:  # numba compiles a kernel at its first use after installation
                measure_call(next(iter(interfaces.values())))
            seconds, megabytes = zip(*map(measure_call, interfaces.values()), strict=True)
        usual, totals = usual or list(seconds), [import_seconds + value for value in seconds]
        times = ", ".join(f"{label} {value:.1f}" for label, value in zip(interfaces, totals, strict=True))
        growth = f"{max(now / then for now, then in zip(seconds, usual, strict=True)):.1f}" if scale > 1 else ""
        cells = name, f"{scale}×", times, f"{max(totals) / min(totals):.2f}", growth, f"{max(megabytes):.0f}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--usual", action="store_true", help="leave out the tenfold sizes")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    preload_modules()
    print(f"Imports: {(import_seconds := time.process_time()):.1f} s")
    print("| case | size | seconds | worst over best | growth | MB |", flush=True)
    for case in arguments.cases or CASES:
        print_rows(case, [1] if arguments.usual else [1, 10], import_seconds)
