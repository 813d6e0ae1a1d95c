"""One `Trainer.fit`: one cell of the sweep and one cohort of seeds."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger

from metacog import randomness
from metacog.callbacks.checkpoint import AtomicCheckpointIO, JobInterrupted, TimedCheckpoint
from metacog.config.classes import get_arguments
from metacog.config.object_spec import ObjectSpec
from metacog.config.resolved import Cell
from metacog.config.trainer import TrainerOptions
from metacog.errors import RunError
from metacog.metrics import Undefined
from metacog.storage.files import save_tensors
from metacog.storage.migration import set_metric
from metacog.task import Task

from .fingerprint import Fingerprint
from .initial_weights import hash_inputs
from .ranks import Rank, spawn_ranks

PROGRESS_INTERVAL_SECONDS = 0.2

ProgressHandler = Callable[[float], None]


class ProgressReporter(Callback):
    """Calls `report_progress` with the fraction of training that is done."""

    def __init__(self, report_progress: ProgressHandler) -> None:
        self.report_progress, self.report_time = report_progress, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if (now := time.monotonic()) - self.report_time > PROGRESS_INTERVAL_SECONDS:
            self.report_time = now
            self.report_progress(trainer.global_step / task.steps)


@dataclass(frozen=True)
class Job:
    """The training and testing of one cohort.

    Attributes:
        cell: The settings.
        seeds: The cohort's seeds.
        path: The file that the finished job writes.
        data: The result of `hash_inputs` when the run began.
        code: The hashes of the user's modules when the run began.
        source_seeds: The seed of `model.init_from` from which each of `seeds` starts.
        memory_share: The fraction of its device's free memory that the job takes, if that is known.
    """

    activity: ClassVar[str] = "Training"

    cell: Cell
    seeds: range
    path: Path
    data: str | None
    code: Fingerprint
    source_seeds: Sequence[int]
    memory_share: float | None = None

    @property
    def checkpoint_path(self) -> Path:
        return self.path.with_suffix(".ckpt")

    @property
    def error_log_path(self) -> Path:
        return self.path.with_suffix(".error.txt")

    def __str__(self) -> str:
        labels = [f"{key}={value}" for key, value in self.cell.labels.items()]
        return ", ".join([*labels, self.path.stem.replace("-", " ", 1)])

    def run_first_rank(self, worker_index: int, report_progress: ProgressHandler, rank: Rank | None = None) -> None:
        """Train, test and write the record. Any other ranks are started here, unless torchrun provides `rank`."""
        self.error_log_path.unlink(missing_ok=True)  # it has an earlier attempt's traceback
        if self.data and self.hash_inputs() != self.data:
            raise RunError("its data, or weights that it reads, have changed since the run began.")
        options, checkpoint = self.build_options(), TimedCheckpoint(self.checkpoint_path)
        ranks = (
            nullcontext(rank) if rank else spawn_ranks(self.cell.rank_count, options.accelerator, self.run_other_rank)
        )
        with ranks as first_rank:
            trainer = self.build_trainer(
                options, worker_index, first_rank, ProgressReporter(report_progress), checkpoint
            )
            preserve_csv_logs(trainer)
            record = self.fit_and_test(trainer)
        save_tensors(self.path, record, plain=True)
        self.checkpoint_path.unlink(missing_ok=True)
        if checkpoint.received_sigterm:
            raise JobInterrupted

    def run_other_rank(self, rank: Rank) -> bool:
        """Train and test as a rank other than 0. Returns False if the job was interrupted."""
        with suppress(JobInterrupted):
            self.fit_and_test(self.build_trainer(self.build_options(), 0, rank, TimedCheckpoint(self.checkpoint_path)))
            return True
        return False

    def hash_inputs(self) -> str | None:
        return hash_inputs(build_unseeded_task(self.cell)[0])

    def build_members(self) -> list[Task]:
        return [self.cell.model.build() for _ in self.seeds]

    def fit_task(self, trainer: Trainer, task: Task) -> None:
        checkpoint_path = self.checkpoint_path if self.checkpoint_path.exists() else None
        trainer.fit(task, ckpt_path=checkpoint_path, weights_only=True)

    def fit_and_test(self, trainer: Trainer) -> dict[str, Any]:
        """The job's record. Its `test_state` lets `lightning test` draw the same trials."""
        randomness.seed_all(self.seeds.start)
        task = cast(type[Task], self.cell.model.cls).stack(self.build_members())  # a task may override `stack`
        task.seeds = self.source_seeds
        task.constructor_arguments = get_constructor_arguments(self.cell.model)
        task.logs = any(self.cell.trainer.values[name] for name in ("logger", "callbacks"))
        for logger in trainer.loggers:  # Lightning itself logs only the model's arguments
            logger.log_hyperparams(dict(task.hparams_initial) | self.cell.labels)
        self.fit_task(trainer, task)
        test_state = {"random": randomness.get_state(trainer.strategy.root_device), "global_step": trainer.global_step}
        trainer.test(task, verbose=False)
        return build_record(task) | {"test_state": test_state}

    def build_options(self) -> TrainerOptions:
        """Loggers get a version for this run and job, since concurrent workers would pick the same free one."""
        cell_directory, _, run_directory, *_ = self.path.resolve().parents
        name, values = f"{run_directory.name}-{cell_directory.name}-{self.path.stem}", self.cell.trainer.values

        def set_version(logger: ObjectSpec) -> ObjectSpec:
            if "version" not in get_arguments(logger.cls):
                return logger
            given = logger.values.get("version")
            return replace(logger, values=logger.values | {"version": name if given is None else f"{given}-{name}"})

        return replace(self.cell.trainer, values=values | {"logger": list(map(set_version, values["logger"]))}).build()

    def build_trainer(self, options: TrainerOptions, worker_index: int, rank: Rank, *callbacks: Callback) -> Trainer:
        options.require_devices(rank.local_count)
        has_own_gpu = options.accelerator == "cuda" and rank.count == 1
        arguments = options.get_trainer_arguments()
        arguments["callbacks"] += callbacks
        return Trainer(
            accelerator=options.accelerator,
            devices=[worker_index % (options.devices or 1)] if has_own_gpu else rank.local_count,
            num_nodes=rank.count // rank.local_count,
            strategy="ddp" if rank.count > 1 else "auto",
            precision=options.precision,
            plugins=[rank, AtomicCheckpointIO()],
            default_root_dir=self.path.with_suffix(""),
            **arguments,
        )


def preserve_csv_logs(trainer: Trainer) -> None:
    """Rename the metrics.csv of an earlier attempt, which a `CSVLogger` would delete."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and (path := Path(logger.log_dir, "metrics.csv")).exists():
            path.rename(path.with_stem(f"metrics-{path.stat().st_mtime_ns}"))


def get_constructor_arguments(model: ObjectSpec) -> dict[str, Any]:
    return {name: value for name, value in model.to_tree().items() if name != "class_path"}


def build_unseeded_task(cell: Cell) -> tuple[Task, TrainerOptions]:
    """One task of `cell` with its trainer's options, for checks that precede training."""
    task, options = cell.build_for_validation()
    task.constructor_arguments = get_constructor_arguments(cell.model)
    return task, options


def build_record(task: Task) -> dict[str, Any]:
    """The content of a finished job's file. Every tensor but the curves' steps has a leading seed dimension."""
    record: dict[str, Any] = {"metrics": {}, "reasons": {}}
    for name in dict.fromkeys(name for scores in task.scores for name in scores):
        set_metric(record, name, [scores.get(name, Undefined("it was not scored")) for scores in task.scores])
    return record | {
        "notes": task.notes,
        "trials": task.trials,
        "curves": {name: torch.tensor(list(points.values())).T for name, points in task.curves.items()},
        "curve_steps": {name: torch.tensor(list(points)) for name, points in task.curves.items()},
        "weights": {name: add_seed_dimension(value, task.seed_count) for name, value in task.state_dict().items()},
    }


def add_seed_dimension(value: Any, seed_count: int) -> Any:
    if not isinstance(value, torch.Tensor):  # a module's extra state, such as a store's entries
        return value if seed_count > 1 and isinstance(value, list) else [value] * seed_count
    return (value if seed_count > 1 else value[None]).cpu()
