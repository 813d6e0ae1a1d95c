from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from metacog.components import Cascade, EpisodicStore, SecondOrderWager, TeacherDistiller


class InhibitoryCascade(Cascade):
    """Units compete: each is inhibited by their mean (Usher & McClelland, 2001)."""

    def __init__(self, inhibition: float = 0.5, **cascade: Any) -> None:
        super().__init__(**cascade)
        self.inhibition = inhibition

    def update(self, activation: Tensor, drive: Tensor) -> Tensor:
        return super().update(activation, drive - self.inhibition * activation.mean(-1, keepdim=True)).relu()


class SquaredWager(SecondOrderWager):
    """Sees how large each error is, and not its sign."""

    def compare(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        return (inputs - outputs).square()


class AbsoluteDistiller(TeacherDistiller):
    """Penalises the absolute difference of the features, and not its square."""

    def feature_distance(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        return F.l1_loss(student_features.float(), teacher_features.float())


class CityBlockStore(EpisodicStore):
    """Finds memories by the sum of absolute differences."""

    def score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.cdist(queries, keys, p=1)
