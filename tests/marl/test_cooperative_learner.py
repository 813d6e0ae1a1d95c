"""Concurrent games, the team's critic, the wager's weights and the scripted policies."""

from contextlib import closing

import games
import numpy as np
import pytest
import torch

from metacog.rl.games import Frame, concatenate_frames
from metacog.rl.rollout import Rollout
from metacog.tasks.marl.loss import normalise_advantages
from metacog.tasks.marl.network import ColourEncoder
from metacog.tasks.marl.scripted import ScriptedPolicy, list_scripted_policies
from metacog.tasks.marl.team_critic import TeamCritic
from metacog.tasks.marl.tile_features import count_equal_neighbours


class RandomLength(games.Recall):
    """Pays 1 at each step, and terminates after 2 or 4 steps, as the left player's cue says."""

    def step(self, actions):
        self.step_count += 1
        is_done = self.step_count == 2 + 2 * self.cues["left"]
        self.agents = [] if is_done else self.agents
        return [dict.fromkeys(actions, part) for part in (np.zeros(2), 1.0, is_done, False, {})]


@pytest.mark.parametrize("shared", [True, False])
def test_concurrent_games_give_the_steps_of_separate_ones(make_agent, shared):
    agent = make_agent(
        env=f"{__name__}.RandomLength", shared=shared, critic="central", games=3, rollout=60, episode_length=20
    )
    with closing(agent.source.open_training(rank=0)) as collector:
        rollout = collector.collect_rollout(20).split_games(3)
    assert not rollout.active.all()
    assert torch.equal(rollout.recent_rewards[..., -1] > 0, rollout.active)
    assert rollout.is_last[19::20].all()
    for start in range(0, 60, 20):
        steps = Rollout._make(column[start : start + 20, None] for column in rollout)
        for index, team in enumerate(agent.teams):
            output = team(steps.observations, steps.states, steps.hidden[0, :, index], steps.is_first)
            torch.testing.assert_close(output.logits, steps.logits[:, :, team.players])


def test_a_game_without_a_mask_allows_every_action_beside_one_with_a_mask():
    frame = Frame(np.zeros((1, 2)), None, np.zeros(1), np.ones(1, bool), np.zeros(1, bool), None)
    joined = concatenate_frames([frame, frame._replace(action_masks=np.array([[True, False]]))])
    assert joined.action_masks.tolist() == [[True, True], [True, False]]


def test_the_team_critic_credits_a_claim_to_the_player_beside_it():
    """A claimed tile pays each of two players 0.01 a step, so in the middle of 200 steps it is worth 1."""
    critic, rng = TeamCritic(episode_length=200, gae_lambda=0.0), np.random.default_rng(0)
    for _ in range(20):
        claims = torch.from_numpy(rng.choice([-1, 0, 1], 200, p=[0.1, 0.8, 0.1]))
        counts = 24 + claims.cumsum(0) - claims
        states = torch.zeros(200, 7, 12, 4, dtype=torch.uint8)
        states[:, :, :7, 0] = 1 + (torch.arange(49).view(7, 7) < counts[:, None, None])
        states[:, 3, 3, 3], states[:, 3, 11, 3] = 1, 2
        rollout = Rollout._make([None] * len(Rollout._fields))._replace(
            observations=torch.full((200, 2, 3, 3, 3), 9, dtype=torch.uint8),
            states=states,
            active=torch.ones(200, 2, dtype=torch.bool),
            step_indices=torch.arange(200),
            is_last=torch.zeros(200, dtype=torch.bool),
            recent_rewards=0.01 * (counts - 24)[:, None, None].expand(-1, 2, 1),
        )
        advantages = critic(rollout, sum_over_ranks=lambda equations: equations)
    credits = (advantages[:, 0] - advantages[:, 1])[:-1]
    assert torch.equal(credits.sign().long(), claims[:-1])
    assert credits[credits != 0].abs().mean().item() == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(advantages[:, 1], 0.005 * (counts - 24), atol=1e-6)
    assert torch.equal(critic(rollout), advantages)


def test_equal_neighbours_are_counted_within_a_disc():
    counts = count_equal_neighbours(torch.ones(1, 5, 5, dtype=torch.int32))[0]
    assert (counts[2, 2], counts[0, 2], counts[0, 0]) == (13, 9, 6)


def test_a_low_wager_increases_the_weight_of_an_advantage(make_agent):
    agent = make_agent(env="games.UnequalLengths", confidence_weights=True).eval()
    with closing(agent.source.open_training(rank=0)) as collector:
        rollout = collector.collect_rollout(20)
    rollout = rollout._replace(log_odds=torch.tensor([-30.0, 30.0]).expand_as(rollout.log_odds))
    weighted, agent.confidence_weights = agent.compute_targets(rollout).advantages, False
    expected = agent.compute_targets(rollout).advantages * torch.tensor([1.0, 0.0])
    assert expected.any()
    differences = weighted - normalise_advantages(expected, rollout.active)
    assert differences[rollout.active].abs().max() < 1e-3


def test_colour_features_are_centred_once_and_shrink_with_distance():
    encoder, views = ColourEncoder(np.zeros((11, 11, 3)), 4), torch.full((3, 11, 11, 3), 100.0)
    views[1, 9, 5] = views[2, 8, 5] = 103
    for batch in (views[:1], views):
        encoder.initialise_means(batch, lambda means: means)
    blank, own_tile, next_tile = encoder(views).norm(dim=1).tolist()
    assert (blank, own_tile > 0.1, next_tile) == pytest.approx((0, True, own_tile / 2), abs=1e-5)


def test_scripted_policies_have_their_documented_order():
    actions = [policy.actions for policy in list_scripted_policies(3)]
    assert actions == [(0, 1, 2), (0, 1, 2), (1, 2), (0, 2), (0, 1), (0,), (1,), (2,)]
    assert len(list_scripted_policies(1000)) == 2


def test_a_scripted_policy_takes_only_legal_actions(make_agent):
    with closing(make_agent(env="games.MaskedInInfo").source.open_selection([1])) as collector:
        assert ScriptedPolicy((1,)).play_episode(collector, action_count=3).tolist() == [4, 4]
