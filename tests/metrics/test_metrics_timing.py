import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metacog.metrics import accuracy_by_coverage, reaction_times, selective_accuracy, speed_accuracy

EVIDENCE = [[0.9, 0.1, 0.1], [0.2, 0.6, 0.2], [0.9, 0.9, 0.3]]


def test_a_trial_responds_at_its_first_crossing_or_at_the_deadline():
    assert reaction_times(EVIDENCE, 0.5).tolist() == [1, 2, 3]
    ticks, accuracy = speed_accuracy(EVIDENCE, [[0, 0, 0], [1, 1, 0], [1, 1, 1]], [0, 0.5, 1])
    assert ticks.tolist() == [1, 2, 3]
    assert accuracy.tolist() == [0, 2 / 3, 1]


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="ticks, trials"):
        reaction_times([0.1, 0.2], 0.5)
    with pytest.raises(ValueError, match="shapes differ"):
        speed_accuracy(EVIDENCE, [[1, 1, 1]], [0.5])


def test_invalid_labels_raise_and_non_finite_evidence_gives_nan():
    with pytest.raises(ValueError, match="0 or 1"):
        speed_accuracy(EVIDENCE, np.full((3, 3), 7), [0.5])
    assert np.isnan(speed_accuracy(np.full((3, 3), np.nan), np.ones((3, 3)), [0.5])).all()


def test_accuracy_by_coverage_follows_its_definition():
    confidence, correct = [0.9, 0.2, 0.7, 0.7], [1, 0, 0, 1]
    assert accuracy_by_coverage(confidence, correct, [0.25, 0.5, 0.75, 1]) == pytest.approx([1, 0.75, 2 / 3, 0.5])
    assert selective_accuracy(confidence, correct) == pytest.approx((1 + 0.75 + 2 / 3 + 0.5) / 4)
    assert selective_accuracy([], []).reason == "there are no data"


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=30))
def test_selective_accuracy_ignores_the_order_of_trials_and_is_best_for_an_oracle(trials):
    confidence, correct = np.array(trials).T
    value = selective_accuracy(confidence, correct)
    assert value == pytest.approx(selective_accuracy(confidence[::-1], correct[::-1]))
    assert value <= selective_accuracy(correct, correct) + 1e-12
    assert selective_accuracy(0 * confidence, correct) == pytest.approx(correct.mean())


def test_a_trial_with_masked_evidence_is_left_out():
    evidence = np.ma.masked_equal(EVIDENCE, 0.3)
    ticks, accuracy = speed_accuracy(evidence, [[1, 1, 0]] * 3, [0.5])
    assert (ticks.item(), accuracy.item()) == (1.5, 1)
