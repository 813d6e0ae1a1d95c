"""The callbacks that every task installs in its Trainer."""

from lightning import Callback, Trainer

from .budget import StepBudget
from .initial_weights import InitialWeights
from .resume_state import ResumeState
from .trainer_setup import TrainerSetup


def create_task_callbacks(trainer: Trainer) -> list[Callback]:
    """Those that `trainer` does not have from an earlier `fit` or `test`."""
    installed = set(map(type, vars(trainer)["callbacks"]))
    return [cls() for cls in (TrainerSetup, InitialWeights, ResumeState, StepBudget) if cls not in installed]
