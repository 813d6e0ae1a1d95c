import random

import pytest
import torch
from torch import nn

from metacog.components import (
    BeingRight,
    BoundedContext,
    Cascade,
    Categoriser,
    ContractiveLoss,
    Critic,
    DriftingContext,
    EpisodicStore,
    Forgetting,
    PersonalisedCost,
    RewardAboveAverage,
    SecondOrderWager,
    SmallValueError,
    StrongStimulus,
    TeacherDistiller,
    WagerTarget,
)
from metacog.testing import check_component, parametrize_with_checks
from metacog.testing.contracts import CONTRACTS
from metacog.testing.task_harness import TaskHarness


class LearnedRate(Cascade):
    def __init__(self):
        super().__init__(ticks=5)
        self.rate = nn.Parameter(torch.tensor(0.3))


class CentringWager(SecondOrderWager):
    """Reassigns a buffer, which plain vmap would lose."""

    def __init__(self, features):
        super().__init__(features)
        self.running_mean = nn.Buffer(torch.zeros(features))

    def compare(self, inputs, outputs):
        if self.training:
            self.running_mean = 0.5 * self.running_mean + 0.5 * (inputs - outputs).detach().mean(0)
        return inputs - outputs - self.running_mean


class ConcatenatingWager(SecondOrderWager):
    def comparison_width(self, features):
        return 2 * features

    def compare(self, inputs, outputs):
        return torch.cat([inputs, outputs], dim=-1)


@parametrize_with_checks(
    [
        Cascade(),
        Cascade(ticks=7, rate=0.3, start="rest"),
        LearnedRate(),
        SecondOrderWager(8),
        SecondOrderWager(8, hidden=5, dropout=0.1, units=1, cascade=Cascade(), detach=True),
        CentringWager(8),
        ConcatenatingWager(8),
        BeingRight(),
        StrongStimulus(),
        RewardAboveAverage(),
        SmallValueError(),
        ContractiveLoss(),
        DriftingContext(),
        BoundedContext(),
        Forgetting(),
        Categoriser(),
        PersonalisedCost(4),
        Critic(4),
    ]
)
def test_valid_components_pass(component, check):
    check(component)


def create_wager(compare):
    return type("Broken", (SecondOrderWager,), {"compare": compare, "call_count": 0})(8)


def create_cascade(**methods):
    return type("Broken", (Cascade,), methods)(ticks=4)


def count_calls(self, inputs, outputs):
    self.call_count += self.training
    return inputs - outputs + self.call_count


class HalfPrecision(SecondOrderWager):
    def forward(self, inputs, outputs):
        return nn.functional.linear(super().forward(inputs, outputs)[:, None], torch.ones(1, 1))[:, 0]


class FloatLabels(WagerTarget):
    needs = ("correct",)

    def forward(self, signals):
        return signals["correct"].float()


class NonMonotonicForgetting(Forgetting):
    def forward(self, age):
        return 1 - 0.5 * (age.log() - 2).cos().relu()


class NegatedScores(Categoriser):
    def scores(self, states, labels):
        return -super().scores(states, labels)


class PooledCost(PersonalisedCost):
    def update_weights(self, states, intrinsic, remembered, realised):
        super().update_weights(states, intrinsic, remembered, realised.mean().expand_as(realised))


def create_store(**methods):
    return type("Broken", (EpisodicStore,), methods)(4)


def search_without_padding(self, queries, k, threshold=None):
    return EpisodicStore.search(self, queries, k if len(self) else None, threshold)


def add_rounded_keys(self, keys, **payload):
    return EpisodicStore.add(self, keys.round(), **payload)


def add_with_extra_eviction(self, keys, **payload):
    self.remove(self.ids[:2] if len(self) == self.capacity else [])
    return EpisodicStore.add(self, keys, **payload)


def evict_round_robin(self, count):
    self.eviction_count += 1
    return self.ids.roll(3 * self.eviction_count)[:count]


def search_reversed(self, keys, threshold=None):
    return EpisodicStore.causal_search(self, keys.flip(1), threshold)


class TrainingModeTeacher(TeacherDistiller):
    def train(self, mode=True):
        return nn.Module.train(self, mode)


class NegatedDistance(TeacherDistiller):
    def parameter_distance(self, student):
        return -super().parameter_distance(student)


class PeriodicContext(DriftingContext):
    def forward(self, episodes, trials):
        return super().forward(episodes, 3)[:, torch.arange(trials) % 3]


BROKEN = {
    "check_empty_store_returns_padding": create_store(search=search_without_padding),
    "check_entries_are_kept": create_store(add=add_rounded_keys),
    "check_search_follows_score": create_store(score=lambda self, queries, keys: torch.cdist(queries, keys).softmax(0)),
    "check_eviction_keeps_the_capacity": create_store(add=add_with_extra_eviction),
    "check_invalid_input_changes_nothing": create_store(
        add=lambda self, keys: EpisodicStore.add(self, keys.nan_to_num())
    ),
    "check_store_round_trip": create_store(evict=evict_round_robin, eviction_count=0),
    "check_causal_search_equals_stepwise": create_store(causal_search=search_reversed),
    "check_teacher_stays_frozen": TrainingModeTeacher(nn.Linear(3, 2)),
    "check_penalty_grows_with_distance": NegatedDistance(nn.Linear(3, 2)),
    "check_context_drifts": PeriodicContext(),
    "check_weights_decrease_from_one": NonMonotonicForgetting(),
    "check_label_matches_itself": NegatedScores(),
    "check_agents_learn_independently": PooledCost(4),
    "check_shapes": create_cascade(update=lambda self, a, f: f.mean(0)),
    "check_inputs_are_left_alone": create_wager(lambda self, x, y: x.sub_(y)),
    "check_evaluation_is_deterministic": create_wager(lambda self, x, y: x - y + torch.randn_like(x)),
    "check_rows_are_independent": create_wager(lambda self, x, y: x - y.mean(0)),
    "check_gradients": create_cascade(update=lambda self, a, f: f.detach()),
    "check_trace_ends_at_settled_activation": create_cascade(forward=lambda self, module, x: 2 * module(x)),
    "check_settles_a_recurrent_step": create_cascade(update=lambda self, a, f: f if a.requires_grad else a.mul_(2)),
    "check_detach_controls_the_gradient": create_wager(lambda self, x, y: (x - y).detach()),
    "check_labels_are_boolean": FloatLabels(),
    "check_seeding": create_wager(lambda self, x, y: x - y + self.training * random.random()),
    "check_state_dict_round_trip": create_wager(count_calls),
    "check_autocast": HalfPrecision(8),
    "check_cohort_equals_separate_networks": create_wager(lambda self, x, y: x - y if x.sum() > 0 else y),
}


@pytest.mark.parametrize(("name", "component"), BROKEN.items(), ids=BROKEN)
def test_each_check_detects_its_violation(name, component):
    with pytest.raises(AssertionError, match=f"fails {name}"):
        check_component(component)


def test_every_check_has_a_violation():
    assert {*BROKEN, "check_component_can_be_captured"} == {  # that one is skipped, and never fails
        check.__name__ for kind, checks in CONTRACTS.items() if kind is not TaskHarness for check in checks
    }


def test_checking_changes_neither_the_component_nor_the_generator():
    wager = CentringWager(8)
    state = torch.get_rng_state()
    check_component(wager)
    assert not wager.running_mean.any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_module_of_no_known_kind_is_refused():
    with pytest.raises(TypeError, match="has no contract"):
        check_component(nn.Linear(2, 2))
