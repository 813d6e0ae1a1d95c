"""The algorithm's parts, against their formulas."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from metacog import randomness
from metacog.components import Cascade, SecondOrderWager
from metacog.rl import AdvantageEstimator, SimulatorPool
from metacog.rl.rollout import Rollout
from metacog.tasks.marl.metrics import compute_equality
from metacog.tasks.marl.popart import PopArt


class InProcessGame(SimulatorPool):
    def __init__(self, *, make_game, seeds, **_):
        game, self.seeds = make_game(), seeds
        self.reset_game, self.step, self.close = game.reset, game.step, game.close

    def reset(self):
        with randomness.use_seed(0):  # a game's reset seeds the global generators
            return self.reset_game(next(self.seeds))


@pytest.fixture
def make_agent(make_agent, monkeypatch):
    """Without simulator processes, which would take most of these tests' time."""
    monkeypatch.setattr("metacog.tasks.marl.model.read_spec", lambda make_game, _: make_game().spec)
    return partial(make_agent, environments=InProcessGame)


@pytest.fixture
def collect_rollout(make_agent):
    """Returns a function that gives an untrained agent and its first rollout."""

    def collect_first_rollout(**arguments):
        agent = make_agent(**arguments)
        for team in agent.teams:
            nn.init.normal_(team.value.weight)
        with closing(agent.source.open_training(rank=0)) as collector:
            return agent, collector.collect_rollout(agent.rollout)

    return collect_first_rollout


def sample_minibatches(agent, rollout):
    return list(agent.buffer.sample_minibatches(agent.compute_targets(rollout)))


@pytest.mark.parametrize("setting", [1, 6])
@pytest.mark.parametrize("critic", ["local", "central"])
@pytest.mark.parametrize("shared", [True, False])
def test_the_ratio_is_one_before_the_first_update(collect_rollout, setting, critic, shared):
    agent, rollout = collect_rollout(setting=setting, critic=critic, shared=shared)
    for steps, *_ in sample_minibatches(agent, rollout):
        for index, team in enumerate(agent.teams):
            output = team(steps.observations, steps.states, steps.hidden[0, :, index], steps.is_first)
            torch.testing.assert_close(output.logits, steps.logits[:, :, team.players])
            torch.testing.assert_close(output.values, steps.values[:, :, team.players])


def test_hidden_states_are_reset_only_when_an_episode_ends(make_agent):
    with closing(make_agent().source.open_training(rank=0)) as collector:
        hidden = torch.cat([collector.collect_rollout(10).hidden for _ in range(2)])  # the first ends mid-episode
    assert [step for step in range(20) if not hidden[step].any()] == [0, 4, 8, 12, 16]


def test_termination_has_no_value_and_truncation_is_bootstrapped(collect_rollout):
    _, rollout = collect_rollout(env="games.UnequalLengths", centring=0)
    assert rollout.active[:5].T.tolist() == [[True, True, False, False, False], [True] * 5]
    assert rollout.is_last.nonzero().flatten().tolist() == [4, 9, 14, 19]
    assert rollout.next_values[1, 0] == 0
    assert rollout.next_values[4, 1] not in (0, rollout.values[5, 1])


def test_centring_scales_every_return_equally(collect_rollout):
    _, rollout = collect_rollout(env="games.UnequalLengths", rollout=40, gamma=0.9, centring=0.2, reward_scale=1)
    discounts = torch.tensor([1, 0.9])  # the left player's two steps
    returns, centred_returns = (
        rewards[:, 0].view(8, 5)[:, :2] @ discounts
        for rewards in (rollout.recent_rewards[..., -1], rollout.centred_rewards)
    )
    assert len(returns.unique()) > 2
    torch.testing.assert_close(centred_returns + 0.81 * rollout.next_values[1::5, 0], returns * 0.1 / (1 - 0.9 * 0.8))


def test_advantages_match_a_worked_example():
    rewards, is_last, ones = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([False, True, False]), torch.ones(3, 1)
    rollout = Rollout._make([None] * len(Rollout._fields))._replace(
        centred_rewards=rewards, is_last=is_last, active=ones > 0, values=ones, next_values=4 * ones
    )
    assert AdvantageEstimator(gamma=0.5, gae_lambda=0.5)(rollout).flatten().tolist() == [2 + 0.25 * 3, 3, 5]


def test_wager_labels_are_computed_in_time_order_and_follow_their_samples(collect_rollout):
    agent, rollout = collect_rollout(env="games.UnequalLengths", rollout=40)
    expected, average = torch.zeros_like(rollout.active), 0
    for step, reward in enumerate(rollout.recent_rewards[..., -1]):
        average = average * ~rollout.is_first[step]
        expected[step], average = reward > average, 0.25 * reward + 0.75 * average
    assert 0.1 < expected.float().mean() < 0.9
    for minibatch in sample_minibatches(agent, rollout._replace(states=torch.arange(40))):
        assert torch.equal(minibatch.deserved, expected[minibatch.rollout.states])


def test_inactive_players_contribute_no_loss(collect_rollout):
    agent, rollout = collect_rollout(env="games.UnequalLengths")
    minibatch = sample_minibatches(agent.eval(), rollout)[0]
    inactive = ~minibatch.rollout.active
    changed = minibatch._replace(deserved=minibatch.deserved ^ inactive, returns=minibatch.returns + inactive)
    assert inactive.any()
    assert agent.compute_losses(changed) == agent.compute_losses(minibatch)


@pytest.mark.parametrize("detach", [False, True])
def test_the_wagers_gradient_reaches_the_actor_unless_detached(collect_rollout, detach):
    agent, rollout = collect_rollout(wager=partial(SecondOrderWager, detach=detach))
    agent.compute_losses(sample_minibatches(agent, rollout)[0])["wager_loss"].backward()
    actor = agent.teams[0].actor
    for weight in (actor.encoder[1].weight, actor.recurrent.weight):
        assert (weight.grad is not None and bool(weight.grad.any())) != detach


def test_a_detached_wager_without_dropout_leaves_the_policy_of_setting_1(make_agent, make_trainer):
    """`marl_study` relies on this, and trains no arm in setting 1."""
    weights = []
    for setting in (1, 3):
        agent = make_agent(setting=setting, wager=partial(SecondOrderWager, dropout=0, detach=True), gradient_norm=0.01)
        torch.manual_seed(1)
        make_trainer().fit(agent)
        weights.append(agent.teams[0].network.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_gru_equals_torchs_and_the_cascade_settles_it(make_agent):
    trunk = make_agent(setting=2, cascade=Cascade(ticks=2)).teams[0].actor
    cell = nn.GRUCell(16, 16)
    cell.weight_ih, cell.bias_ih = trunk.input.parameters()
    cell.weight_hh, cell.bias_hh = trunk.recurrent.parameters()
    x, _, settled = trunk(torch.rand(1, 1, 2, 2), initial := torch.randn(1, 2, 16), None)
    h = initial[0]
    for _ in range(2):
        h = (h + cell(x[0, 0], h)) / 2
    torch.testing.assert_close(settled[0], h)


def test_popart_updates_its_statistics_without_changing_the_values():
    head, x = PopArt(4, 2), torch.randn(5, 4)
    nn.init.normal_(head.weight)
    expected = head.unstandardise_values(head(x))
    head.update_statistics(torch.tensor([2.0, 10 + 30, 10**2 + 30**2]))
    assert (head.mean, head.std) == (20, 10)
    torch.testing.assert_close(head.unstandardise_values(head(x)), expected)


def test_equality_is_one_minus_gini():
    assert compute_equality(np.array([3.0, 3, 3])) == 1
    assert compute_equality(np.array([8.0, 0, -5, 0])) == 0.25
    assert "no player" in compute_equality(np.zeros(3)).reason


@pytest.mark.parametrize("setting", [1, 2, 3, 4, 5, 6])
def test_every_setting_trains_its_own_components(make_agent, make_trainer, setting):
    make_trainer().fit(agent := make_agent(setting=setting, frames=20, episodes=1))
    (scores,), (team,) = agent.evaluate(), agent.teams
    assert 0.1 < scores["entropy"] < np.log(2)
    assert ("wager_accuracy" in scores, "wager_loss" in agent.curves) == (setting >= 3,) * 2
    assert (bool(team.actor.cascade), bool(team.wager and team.wager.cascade)) == (setting % 2 == 0, setting >= 5)


def test_training_solves_a_cooperative_game_that_needs_memory(make_agent, make_trainer):
    sizes = {"frames": 3200, "minibatches": 2, "episode_length": 80, "rollout": 80, "sequence": 4, "episodes": 100}
    agent = make_agent(**sizes, shared=False, critic="central", popart=True, learning_rate=0.012)
    make_trainer().fit(agent)
    (scores,) = agent.evaluate()
    assert agent.get_curve_step() == 3200
    assert scores["return"] > 0.9
    assert scores["random_return"] < 0.4
