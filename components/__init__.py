"""Interchangeable components: plain PyTorch modules that depend on no task and not on Lightning."""

from .arguments import checked
from .cascade import Cascade
from .categoriser import Categoriser
from .context import BoundedContext, DriftingContext
from .cost import Critic, PersonalisedCost, Term
from .distiller import TeacherDistiller
from .forgetting import Forgetting
from .layers import Dropout, Linear
from .losses import ContractiveLoss
from .neighbours import Hits
from .sampling import dropping
from .store import EpisodicStore
from .targets import BeingRight, RewardAboveAverage, SmallValueError, StrongStimulus, WagerTarget
from .wager import SecondOrderWager

__all__ = [
    "BeingRight",
    "BoundedContext",
    "Cascade",
    "Categoriser",
    "ContractiveLoss",
    "Critic",
    "DriftingContext",
    "Dropout",
    "EpisodicStore",
    "Forgetting",
    "Hits",
    "Linear",
    "PersonalisedCost",
    "RewardAboveAverage",
    "SecondOrderWager",
    "SmallValueError",
    "StrongStimulus",
    "TeacherDistiller",
    "Term",
    "WagerTarget",
    "checked",
    "dropping",
]
