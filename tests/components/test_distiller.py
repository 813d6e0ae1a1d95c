import pytest
import torch
from torch import nn

from metacog.components import TeacherDistiller
from metacog.testing import check_component, parametrize_with_checks


def build_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.BatchNorm1d(4))


class Absolute(TeacherDistiller):
    def feature_distance(self, student_features, teacher_features):
        return (student_features - teacher_features).abs().mean()


@parametrize_with_checks([TeacherDistiller(build_network()), Absolute(nn.Linear(2, 2), 1, 0, 2, normalise=False)])
def test_valid_distillers_pass(component, check):
    check(component)


@pytest.mark.parametrize(
    ("methods", "check_name"),
    [
        ({"train": nn.Module.train}, "check_teacher_stays_frozen"),
        ({"parameter_distance": lambda self, student: student.weight.square().sum()}, "check_penalty_grows"),
    ],
)
def test_invalid_distillers_fail_a_check(methods, check_name):
    with pytest.raises(AssertionError, match=check_name):
        check_component(type("Broken", (TeacherDistiller,), methods)(nn.Linear(2, 2)))


def test_the_loss_is_the_papers_and_its_maxima_restart_with_each_teacher():
    student, x = nn.Linear(1, 1, bias=False), torch.tensor([[2.0]])
    distiller = TeacherDistiller(student, floor=1e-3)

    def compute_loss(weight, task_loss):
        nn.init.constant_(student.weight, weight)
        return distiller(student, torch.tensor(task_loss), lambda net: net(x)).item()

    assert compute_loss(1, 7.0) == 7
    distiller.snapshot(student)
    assert compute_loss(3, 5.0) == pytest.approx(1)
    assert compute_loss(2, 1.0) == pytest.approx(0.3 * 1 / 5 + 0.6 * 1 / 4 + 0.1 * 4 / 16)
    distiller.eval()
    compute_loss(100, 100.0)
    assert distiller.peaks.tolist() == [5, 4, 16]
    distiller.snapshot(student)
    assert compute_loss(100, 1.0) == pytest.approx(0.3)


def test_a_student_that_is_near_its_teacher_gets_a_small_gradient():
    student = nn.Linear(3, 3)
    distiller = TeacherDistiller(student)
    distiller.snapshot(student)
    student.weight.data += 1e-6
    distiller(student, torch.tensor(1.0), lambda net: net(torch.ones(3))).backward()
    assert 0 < student.weight.grad.abs().max() < 1e-4
    assert distiller.teacher.weight.grad is None
