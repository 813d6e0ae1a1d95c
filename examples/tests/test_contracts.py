import pytest
from dots_lab import AbsoluteDistiller, CityBlockStore, InhibitoryCascade, SquaredWager
from torch import nn

from metacog.testing import check_component, parametrize_with_checks


@parametrize_with_checks(
    [InhibitoryCascade(ticks=5), SquaredWager(features=8), AbsoluteDistiller(nn.Linear(4, 3)), CityBlockStore(dim=4)]
)
def test_contract(component, check):
    check(component)


class InhibitsAcrossTrials(InhibitoryCascade):
    def update(self, activation, drive):
        return activation + self.rate * (drive - activation - self.inhibition * activation.mean())


class SubtractsInPlace(SquaredWager):
    def compare(self, inputs, outputs):
        return inputs.sub_(outputs).square()


class SignedDistance(AbsoluteDistiller):
    def feature_distance(self, student_features, teacher_features):
        return 100 * (teacher_features - student_features).mean()


class ScalesByTheBatch(CityBlockStore):
    def score(self, queries, keys):
        return (distances := super().score(queries, keys)) / distances.max()


@pytest.mark.parametrize(
    ("component", "failed_check"),
    [
        (InhibitsAcrossTrials(ticks=5), "rows_are_independent"),
        (SubtractsInPlace(features=8), "inputs_are_left_alone"),
        (SignedDistance(nn.Linear(4, 3)), "penalty_grows_with_distance"),
        (ScalesByTheBatch(dim=4), "search_follows_score"),
    ],
)
def test_a_contract_violation_is_detected(component, failed_check):
    with pytest.raises(AssertionError, match=failed_check):
        check_component(component)
