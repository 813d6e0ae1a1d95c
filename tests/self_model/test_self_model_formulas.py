"""The formulas, against values computed from their definitions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from metacog.components import Categoriser, Forgetting, PersonalisedCost
from metacog.tasks.self_model import jepa, scores
from metacog.tasks.self_model.crossroads import ID, MISS, SITES, TRAP, A, B, Crossroads
from metacog.tasks.self_model.memory import Autobiography


def make_memory(agents=1, **changes):
    options = {"capacity": 100, "forgetting": Forgetting(), "reconsolidation": "none", "surprise": None}
    return Autobiography(agents, 1, (1, 1), categoriser=Categoriser(1), grounded=True, **options | changes)


def write_event(memory, start, end, cost):
    start, end, cost = (torch.tensor(value, dtype=torch.float32).view(-1, 1) for value in (start, end, cost))
    costs = dict.fromkeys(("planned_cost", "realised_cost", "hidden_cost"), cost[:, 0])
    memory.write_event(start, end, plan=cost[..., None], predicted=end, **costs)


def test_the_forgetting_curve_and_its_inverse():
    ages = torch.tensor([1.0, 2, 10, 100, 1000])
    weights = Forgetting()(ages)
    np.testing.assert_allclose(weights, [1, 0.892, 0.648, 0.436, 0.318], atol=5e-4)
    np.testing.assert_allclose(Forgetting().compute_age(weights), ages, rtol=1e-4)


def test_the_inverse_follows_an_overridden_curve():
    class Halving(Forgetting):
        def forward(self, age):
            return 0.5 ** (age - 1)

    np.testing.assert_allclose(Halving().compute_age(torch.tensor([0.5, 0.125])), [2, 4], rtol=1e-3)


def test_the_nearest_label_wins_unless_it_is_beyond_the_radius():
    labels, states = torch.tensor([[[0.0, 0], [3, 0], [1, 0]]]), torch.tensor([[[1.0, 0], [2, 1], [0, 2.1]]])
    categoriser = Categoriser(radius=2)
    assert categoriser.scores(states, labels)[0, 1].tolist() == [-1, 2, 2]
    assert categoriser(states, labels, torch.tensor([[True, True, False]])).tolist() == [[0, 1, -1]]


def test_the_cost_starts_at_its_prior_and_follows_ridge_regression():
    cost, state, two = PersonalisedCost(1, use=["intrinsic"], penalty=4), torch.ones(1, 1, 1), torch.full((1, 1), 2.0)
    assert sum(PersonalisedCost(1)(state, two, 3 * two).values()) == 8
    cost.update_weights(state, two, two, realised=3 * two)
    assert cost(state, two, two)["intrinsic"] == pytest.approx(2 * (2 * 6 + 4) / (2 * 2 + 4))


def test_categories_grow_and_their_labels_are_weighted_means():
    memory = make_memory()
    write_event(memory, 0, 10, cost=1)
    write_event(memory, 0.5, 20, cost=0)
    labels, older = memory.labels(agent=0), 0.892 / 1.892
    assert labels["category"].tolist() == [0, 1, 2]
    np.testing.assert_allclose(labels["state"][:, 0], [0.5 * (1 - older), 10, 20], atol=1e-3)
    np.testing.assert_allclose(labels["predicted"][0], 20 - 10 * older, atol=2e-3)
    np.testing.assert_allclose(
        memory.get_remembered_cost(torch.tensor([[[0.0], [10], [99]]])), [[older, 1, 0]], atol=1e-3
    )


def test_a_member_is_recalled_as_often_as_its_weight_says_and_is_then_refreshed():
    torch.manual_seed(0)
    memory = make_memory(agents=2000, reconsolidation="recalled")
    for start, end in [(0, 10), (20, 30), (0, 40)]:
        write_event(memory, [start] * 2000, [end] * 2000, cost=[0] * 2000)
    member, other = memory.summary.weights[:, :2].T
    refreshed = member > 0.999
    assert refreshed.float().mean() == pytest.approx(0.892, abs=0.02)
    np.testing.assert_allclose(torch.cat([member[~refreshed], other]), 1.84 / (np.log10(3) ** 1.25 + 1.84), rtol=1e-5)


def test_the_papers_rescaling_abolishes_forgetting_within_a_category():
    memory = make_memory(reconsolidation="category")
    for event in range(6):
        write_event(memory, 0, 10 * (event + 1), cost=0)
    np.testing.assert_allclose(memory.summary.weights[0, ::2], 1, atol=1e-4)


def test_persistent_error_lowers_the_old_members_trust():
    memory = make_memory(forgetting=None, surprise=0.45)
    for cost in [0] * 9 + [1]:
        write_event(memory, 0, 10, cost)
    assert memory.summary.labels["surprise"][0, 1] == pytest.approx(0.3)
    write_event(memory, 0, 10, cost=1)  # 0.7 × 0.3 + 0.3 × (1 − 0.1) = 0.48
    assert memory.summary.records["trust"][0, 1::2].tolist() == [0.25] * 10 + [1]
    assert memory.summary.labels["cost"][0, 1] == pytest.approx(1.25 / 3.5)
    assert memory.summary.labels["surprise"][0, 1] == 0


def test_at_capacity_the_weakest_records_and_their_category_are_evicted():
    memory = make_memory(capacity=4)
    for start, end in [(0, 10), (20, 30), (20, 30), (20, 30)]:
        write_event(memory, start, end, cost=0)
    assert memory.store.get(memory.ids)["event"].tolist() == [[2, 2, 3, 3]]
    assert (len(memory.store), memory.summary.label_mask.sum()) == (4, 2)


def test_an_agent_recalls_only_its_own_starts():
    memory = make_memory(agents=2)
    write_event(memory, [0, 0], [0.1, 10], cost=[5, 7])
    recalled = memory.recall_records(torch.tensor([0, 0]))
    assert recalled.ids.unique(dim=1).tolist() == [[0], [2]]
    assert memory.recall_records(torch.tensor([-1, 1])).mask.sum() == 0
    memory.rotate_memories()
    assert memory.get_remembered_cost(torch.zeros(2, 1, 1)).tolist() == [[7], [5]]


def test_the_terms_against_collapse():
    states = torch.tensor([[-1.0, -0.25], [0, 0], [1, 0.25]])
    assert jepa.compute_variance_loss(states) == pytest.approx(0.75 / 2, abs=1e-4)
    assert jepa.compute_covariance_loss(states) == pytest.approx(2 * 0.25**2 / 2)
    assert jepa.compute_energy(states[0], states[2]) == pytest.approx((4 + 0.25) / 2)


def test_the_measures_of_individuality():
    choices = np.array([[[A, A, A, B]], [[B, B, B, TRAP]]])
    assert scores.compute_agreement(choices) == pytest.approx((0.5, 3 / 16))
    between, within = 4 * np.var([0.5, -0.75], ddof=1), (1 + 0.25) / 2
    assert scores.compute_icc(scores.compute_preferences(choices)) == pytest.approx(
        (between - within) / (between + 3 * within)
    )
    assert scores.compute_icc(np.ones((2, 1, 4))).reason == "all the agents always chose alike"
    traits = np.array([[1.0, 5], [0, 5], [-1, 5]])
    assert scores.compute_correlation(traits, -traits + [3, 9]) == pytest.approx(-1)


def test_crossroads_costs():
    world = Crossroads(3, np.random.default_rng(0), np.random.default_rng(0))
    world.active_kinds = [2]
    world.begin_event()
    trap, safe = (SITES[world.roles[2].tolist().index(role)] for role in (TRAP, B))
    world.route.append(np.array([trap, 0.75 * safe, [0, 0]]))
    assert world.get_choices().tolist() == [TRAP, B, MISS]
    np.testing.assert_allclose(world.compute_expected_costs(), [1, 0.3, 3], atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_crossroads_passes_gymnasiums_checker_and_keeps_its_wind_for_a_life():
    env = gym.make(ID)
    check_env(env.unwrapped)
    drifts = {}
    for episode in range(40):
        start, info = env.reset(seed=None if episode else 3)
        (_, first_reward, early, *_), (end, _, ended, *_) = (env.step(np.array([1, 0], np.float32)) for _ in range(2))
        assert (first_reward, early, ended) == (pytest.approx(-0.1), False, True)
        drift = (end - start)[8:10]
        np.testing.assert_allclose(drift, drifts.setdefault(info["kind"], drift), atol=1e-6)
    assert len({tuple(drift) for drift in drifts.values()}) == 6
