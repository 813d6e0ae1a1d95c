"""Refusing, before anything is written, a cell that could not be trained."""

import logging

import psutil
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment

from metacog.callbacks.trainer_setup import TrainerSetup
from metacog.cohort import VmapError
from metacog.config.trainer import TrainerOptions
from metacog.errors import RecipeError
from metacog.task import Task


def check_trainer(task: Task, options: TrainerOptions, cohort_size: int) -> None:
    """Raise RecipeError for the options that Lightning or `TrainerSetup` would refuse in every job."""
    is_set = {
        "gradient_clip_val": options.gradient_clip_val,
        "accumulate_grad_batches": options.accumulate_grad_batches > 1,
    }
    for name in is_set:
        if is_set[name] and not task.automatic_optimization:
            raise RecipeError(f"trainer.{name}: {type(task).__name__} makes its own updates. Leave it out.")
    if not options.callbacks:
        return
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Lightning would list the devices
    try:
        arguments = options.get_trainer_arguments()
        arguments["logger"] = False
        trainer = Trainer(accelerator="cpu", devices=1, plugins=[LightningEnvironment()], **arguments)
        TrainerSetup().setup(trainer, task, "fit")
        if cohort_size > 1:
            TrainerSetup().check_cohort(trainer)
    except (ValueError, VmapError, MisconfigurationException) as error:
        raise RecipeError(f"trainer.callbacks: {str(error).removeprefix('callbacks: ')}") from None
    finally:
        logging.disable(previous_level)


def check_host_memory(task: Task, cohort_size: int) -> None:
    """Raise RecipeError if this machine has too little memory for a job."""
    required, available = cohort_size * task.estimate_memory(), psutil.virtual_memory().total
    if required > available:
        raise RecipeError(
            f"model: a job of {cohort_size} seed(s) needs at least {required / 2**30:,.0f} GiB, and this machine has "
            f"{available / 2**30:.0f}. {task.memory_advice}"
        )
