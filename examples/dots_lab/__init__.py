"""A lab's own components and task, built on metacog."""

from .components import AbsoluteDistiller, CityBlockStore, InhibitoryCascade, SquaredWager
from .task import RandomDots

__all__ = ["AbsoluteDistiller", "CityBlockStore", "InhibitoryCascade", "RandomDots", "SquaredWager"]
