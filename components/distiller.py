from collections.abc import Callable
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .arguments import Positive, Weight, checked
from .layers import get_constant

Features = Callable[[nn.Module], Tensor]
"""Runs a network, the student or its teacher, on the current batch, and returns the activity that should be kept."""


class TeacherDistiller(nn.Module):
    """Keeps a student near a frozen copy of its earlier self: w_T·T/T* + w_R·R/R* + w_F·F/F* (MAPS).

    T is the task's loss, R the parameters' distance from the teacher's, and F the features'. A star is a term's
    greatest value since the last snapshot. Override `parameter_distance` or `feature_distance` for other penalties.

    Args:
        student: Any module. It is copied, to give the teacher its shape, and not kept.
        task_weight: w_T.
        parameter_weight: w_R.
        feature_weight: w_F.
        normalise: Divide each term by its greatest value.
        floor: The minimum divisor of a penalty. Penalties start at zero, so without it the first
            gradients would be unbounded.

    Example:
        >>> student, x = nn.Linear(4, 2), torch.randn(8, 4)
        >>> distiller = TeacherDistiller(student, task_weight=0.5, normalise=False)
        >>> distiller.snapshot(student)
        >>> distiller(student, torch.tensor(3.0), lambda network: network(x)).item()
        1.5
    """

    @checked
    def __init__(
        self,
        student: nn.Module,
        task_weight: Weight = 0.3,
        parameter_weight: Weight = 0.6,
        feature_weight: Weight = 0.1,
        normalise: bool = True,
        floor: Positive = 1.0,
    ) -> None:
        super().__init__()
        if not (task_weight or parameter_weight or feature_weight):
            raise ValueError("task_weight: it, parameter_weight and feature_weight are all 0. One must be positive.")
        self.task_weight, self.parameter_weight, self.feature_weight = task_weight, parameter_weight, feature_weight
        self.normalise, self.floor = normalise, floor
        self.teacher = deepcopy(student).requires_grad_(False).eval()
        self.peaks = nn.Buffer(torch.zeros(3))
        self.has_teacher = nn.Buffer(torch.tensor(False))

    def parameter_distance(self, student: nn.Module) -> Tensor:
        """R = Σ(θ − θ_teacher)²."""
        pairs = zip(student.parameters(), self.teacher.parameters(), strict=True)
        return torch.stack([F.mse_loss(*pair, reduction="sum") for pair in pairs]).sum()

    def feature_distance(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        """F, the mean squared difference between `student_features` and `teacher_features`."""
        return F.mse_loss(student_features.float(), teacher_features.float())

    @torch.no_grad()
    def snapshot(self, student: nn.Module) -> None:
        """Copy the student's current state to the teacher, and reset the terms' maxima."""
        self.teacher.load_state_dict(student.state_dict())
        self.peaks.zero_()
        self.has_teacher.fill_(True)

    def forward(self, student: nn.Module, task_loss: Tensor, features: Features) -> Tensor:
        """The scalar loss to minimise. Before the first snapshot it is `task_loss`.

        Args:
            student: The network in training.
            task_loss: Its scalar loss on the current batch.
            features: Returns the features of the network that it is given, the student or the teacher.
        """
        zero = torch.zeros_like(task_loss)
        distance = self.parameter_distance(student) if self.parameter_weight else zero
        feature_loss = (
            self.feature_distance(features(student), self.compute_teacher_features(features))
            if self.feature_weight
            else zero
        )
        terms = torch.stack([task_loss, distance, feature_loss])
        if self.normalise:
            peaks = self.peaks.maximum(terms.detach().abs())
            if self.training:
                self.peaks.copy_(peaks)
            terms = terms / peaks.maximum(get_constant((1e-16, self.floor, self.floor), terms.dtype, terms.device))
        weights = get_constant(
            (self.task_weight, self.parameter_weight, self.feature_weight), terms.dtype, terms.device
        )
        return torch.where(self.has_teacher, (weights * terms).sum(), task_loss)

    @torch.no_grad()
    def compute_teacher_features(self, features: Features) -> Tensor:
        return features(self.teacher)

    def train(self, mode: bool = True) -> Self:
        """The teacher stays in evaluation mode."""
        super().train(mode)
        self.teacher.eval()
        return self
