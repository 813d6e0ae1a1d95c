"""Vector environments, rollout collection, replay and returns, shared by every agent.

Parts exchange tensors or arrays with an axis for the environment, and keep their state as tensors and plain data.
"""

from .advantages import AdvantageEstimator
from .buffer import ReplayBuffer
from .collector import Collector
from .environments import VectorEnvironment
from .part import Part
from .returns import LambdaReturns
from .rollout import RolloutBuffer
from .rollout_collector import RolloutCollector
from .simulators import SimulatorPool

__all__ = [
    "AdvantageEstimator",
    "Collector",
    "LambdaReturns",
    "Part",
    "ReplayBuffer",
    "RolloutBuffer",
    "RolloutCollector",
    "SimulatorPool",
    "VectorEnvironment",
]
