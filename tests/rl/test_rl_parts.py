import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from metacog.rl import Collector, LambdaReturns, ReplayBuffer, VectorEnvironment
from metacog.rl.collector import select_random_actions
from metacog.rl.environments import Step
from metacog.rl.episodes import run_first_episodes
from metacog.rl.resumable import ResumableEnv
from metacog.rl.returns import compute_gae
from metacog.rl.spaces import ObservationConverter, detect_counts, to_scalar_reward
from metacog.rl.streams import RandomStreams, to_indices
from metacog.storage.migration import migrate_tensors
from metacog.tasks.sarl.games import GAMES, create_specs

CPU = torch.device("cpu")
SEED_COUNT, ENV_COUNT, GAMMA = 2, 3, 0.9


def create_streams(*seeds):
    return RandomStreams(map(np.random.default_rng, seeds), CPU)


def create_environments(games, count, episode_cap, seeds=(0,)):
    spec = create_specs(games)[games[0]]
    return VectorEnvironment(spec=spec, count=count, episode_cap=episode_cap, streams=create_streams(*seeds))


def step_environments(envs, action):
    uniforms = torch.rand(*envs.step_counts.shape, envs.draw_count, generator=torch.Generator().manual_seed(0))
    return Step._make(map(torch.clone, envs.step(torch.full_like(envs.step_counts, action), uniforms)))


def fill_buffer(step_count, priority_exponent=0.0):
    """The buffer, and every step's tensors with the shape (seed_count, step_count, env_count, ...)."""
    torch.manual_seed(step_count)
    shape = SEED_COUNT, step_count, ENV_COUNT
    states, endings = torch.rand(SEED_COUNT, step_count + 1, ENV_COUNT, 2, 5) < 0.5, torch.randint(6, shape)
    steps = Step(torch.randint(6, shape), torch.rand(shape), states[:, 1:], endings == 0, endings == 1)
    replay = ReplayBuffer(capacity=20 * ENV_COUNT, states=states[:, 0], priority_exponent=priority_exponent)
    for index in range(step_count):
        replay.add_step(Step._make(column[:, index] for column in steps))
    return replay, states, steps


def read_all_segments(replay, length=1):
    indices = replay.first_index + torch.arange(replay.count_segments(length))
    return replay.read_segments(indices.expand(len(replay.seed_indices), -1), length)


@pytest.mark.parametrize(("step_count", "length"), [(7, 1), (19, 3), (20, 2), (47, 1), (47, 19)])
@pytest.mark.parametrize("priority_exponent", [0, 0.5])
def test_replay_samples_every_stored_segment_and_no_other(step_count, length, priority_exponent):
    replay, states, steps = fill_buffer(step_count, priority_exponent)
    indices = replay.sample_indices(torch.rand(SEED_COUNT, 1500, 3)[[0, 0]], length)
    first_step = max(0, step_count - 19)
    assert indices.unique().tolist() == list(range(first_step * ENV_COUNT, (step_count - length + 1) * ENV_COUNT))
    segments, rewards = replay.read_segments(indices, length), replay.read_recent_rewards(indices)
    for column, index in enumerate(indices[0, :60].tolist()):
        start, env = divmod(index, ENV_COUNT)
        assert torch.equal(segments.state[:, :, column], states[:, start : start + length + 1, env])
        for name in ("action", "reward", "terminated", "truncated"):
            assert torch.equal(
                getattr(segments, name)[:, :, column], getattr(steps, name)[:, start : start + length, env]
            )
        assert segments.is_valid[:, 0, column].tolist() == [
            not (start and flags[start - 1, env]) for flags in steps.truncated
        ]
        history = torch.nn.functional.pad(steps.reward[:, first_step : start + 1, env], (100, 0))
        assert torch.equal(rewards[:, column], history[:, -100:])


def test_a_transition_is_sampled_in_proportion_to_its_priority_in_its_own_seed():
    replay = fill_buffer(47, priority_exponent=0.5)[0]
    indices = torch.tensor([[100, 100, 120], [110, 111, 112]])
    replay.update_priorities(indices, torch.tensor([[0, 399.99, 99.99], [torch.nan, 0, 0]]))
    uniforms = torch.rand(SEED_COUNT, 20_000, 3)
    shares = [row.bincount(minlength=141) / 20_000 for row in replay.sample_indices(uniforms, 1)]
    assert shares[0][[100, 120, 110]].tolist() == pytest.approx([20 / 85, 10 / 85, 1 / 85], abs=0.007)
    assert shares[1][[100, 110]].tolist() == pytest.approx([1 / 54.3, 0.1 / 54.3], abs=0.003)
    starts, is_drawn = replay.sample_indices(uniforms, 5, 3)[0], replay.sample_indices(uniforms, 1)[0] == 100
    assert starts[is_drawn].unique().tolist() == [94, 97, 100]


def test_an_index_is_never_rounded_up_to_the_count():
    assert to_indices(torch.tensor(1 - 2**-24), 2**30 + 1) < 2**30 + 1


@pytest.mark.parametrize("step_count", [7, 47])
def test_replay_is_restored_from_its_state(step_count):
    replay, restored = fill_buffer(step_count)[0], fill_buffer(0)[0]
    restored.load_state_dict(replay.state_dict())
    torch.testing.assert_close(read_all_segments(restored), read_all_segments(replay), rtol=0, atol=0)


def test_a_format_1_replay_keeps_its_transitions_and_final_observations():
    _, states, steps = fill_buffer(47)
    final_states = torch.rand(steps.successor.shape) < 0.5
    successors = torch.where((steps.terminated | steps.truncated)[..., None, None], final_states, steps.successor)
    restored = ReplayBuffer(capacity=20 * ENV_COUNT, states=states[:1, 0])
    columns = steps._asdict() | {"state": states[:, :-1], "successor": successors}
    columns = {name: column[:1, [*range(40, 47), *range(27, 40)]].flatten(1, 2) for name, column in columns.items()}
    columns = {name: (restored.pack_states(x) if x.dim() > 2 else x)[0] for name, x in columns.items()}
    migrate_tensors({"live_states": [{"actor": {"replay": (state := {"added": 47, "columns": columns})}}]})
    restored.load_state_dict(state)
    segments = read_all_segments(restored)
    is_valid, continues = segments.is_valid[0, 0], ~segments.terminated[0, 0]
    assert torch.equal(segments.reward[0, 0], steps.reward[0, 28:].flatten())
    assert torch.equal(segments.state[0, 0][is_valid], states[0, 28:47].flatten(0, 1)[is_valid])
    assert torch.equal(segments.state[0, 1][continues], successors[0, 28:].flatten(0, 1)[continues])


@pytest.mark.parametrize("trace_decay", [0, 0.6, 1])
def test_a_lambda_return_is_the_weighted_mean_of_n_step_returns(trace_decay):
    torch.manual_seed(0)
    (rewards, values), endings = torch.rand(2, 6, 40), torch.randint(8, (6, 40))
    returns = LambdaReturns(gamma=GAMMA)(rewards, values, endings == 0, endings == 1, trace_decay)
    for start, column in np.ndindex(6, 40):
        reward_sum, expected = 0, 0
        for n, step in enumerate(range(start, 6)):
            reward_sum += GAMMA**n * rewards[step, column]
            n_step_return = reward_sum + GAMMA ** (n + 1) * values[step, column] * (endings[step, column] != 0)
            is_last = endings[step, column] < 2 or step == 5
            expected += trace_decay**n * (1 if is_last else 1 - trace_decay) * n_step_return
            if is_last:
                break
        assert returns[start, column].item() == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(("dtype", "max_bytes"), [(torch.bool, 70), (torch.uint8, 420)])
def test_replay_stores_each_observation_once(dtype, max_bytes):
    replay = ReplayBuffer(capacity=900, states=torch.zeros(1, 3, 400, dtype=dtype))
    assert sum(column.nbytes for column in replay.columns.values()) < 900 * max_bytes


def test_gae_equals_the_discounted_sum_of_td_errors_within_each_episode():
    rng = np.random.default_rng(0)
    td_errors, continues = rng.normal(size=(9, 2, 3)), rng.random((9, 2, 3)) < 0.7
    expected = [
        sum(0.45 ** (later - step) * continues[step:later].all(0) * td_errors[later] for later in range(step, 9))
        for step in range(9)
    ]
    np.testing.assert_allclose(compute_gae(td_errors, continues, gamma=0.9, lambda_=0.5), expected)


@pytest.mark.parametrize("game", ["seaquest", "MinAtar/Seaquest-v0"])
def test_the_episode_cap_truncates_and_the_next_step_only_resets(game):
    envs = create_environments([game], 1, episode_cap=4)
    initial_states, steps = envs.states.clone(), [step_environments(envs, 4) for _ in range(10)]
    assert [bool(step.truncated) for step in steps] == [False, False, False, True, False] * 2
    assert [torch.equal(step.successor, initial_states) for step in steps[3:5]] == [False, True]
    assert not any(step.terminated for step in steps)


@pytest.mark.parametrize("game", ["breakout", "MinAtar/Breakout-v0"])
def test_a_terminated_copy_is_reset_in_the_same_step(game):
    envs = create_environments([game], 8, episode_cap=99)
    step = next(step for _ in range(20) if (step := step_environments(envs, 1)).terminated.any())
    assert (step.successor[step.terminated][..., 3].sum((1, 2)) == 30).all()  # the bricks
    assert step.successor[step.terminated][:, 9, 4, 0].all()  # the paddle
    assert not envs.step_counts[step.terminated].any()


@pytest.mark.parametrize("game", ["breakout", "CartPole-v1"])
def test_a_seeds_episodes_are_the_same_in_any_cohort(game):
    together, alone = (
        run_first_episodes(
            create_environments([game], 9, 20, seeds), select_random_actions, [1] * 9, create_streams(*seeds)
        )
        for seeds in ([4, 5, 6], [5])
    )
    torch.testing.assert_close([column[1] for column in together], [column[0] for column in alone])
    assert len(together.lengths.unique(dim=0)) == 3
    assert together.lengths.max() <= 20
    assert (together.lengths[together.truncated] == 20).all()


def test_every_game_is_padded_to_the_most_channels():
    padded, plain = (create_environments(games, 2, 9) for games in (["breakout", *GAMES[2:]], ["breakout"]))
    assert (padded.states.shape, padded.action_count) == ((1, 2, 10, 10, 10), 6)
    for _ in range(25):
        wide, narrow = (step_environments(envs, 1) for envs in (padded, plain))
        assert torch.equal(wide.successor, torch.nn.functional.pad(narrow.successor, (0, 6)))


def test_only_the_holding_share_repeats_its_random_actions_for_zipf_durations():
    envs, streams = create_environments(["breakout"], 20_000, 9), create_streams(0)
    collector = Collector(envs=envs, replay=None, streams=streams, holding=0.5)
    first = collector.select_actions(envs.step_counts, 1.0, streams.draw_uniforms(3, 20_000).transpose(0, 1))
    holding, plain = collector.remaining_steps.view(2, -1)
    assert (holding.bincount()[:3] / 10_000).tolist() == pytest.approx(6 / np.pi**2 / np.array([1, 4, 9]), abs=0.015)
    assert not plain.any()
    is_held = collector.remaining_steps > 0
    second = collector.select_actions(envs.step_counts - 1, 0.0, streams.draw_uniforms(3, 20_000).transpose(0, 1))
    assert torch.equal(second, first.where(is_held, -1))


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (Discrete(3, start=5), 6, [0, 1, 0]),
        (MultiDiscrete([2, 3], start=[1, 0]), np.array([1, 2]), [1, 0, 0, 0, 1]),
        (MultiBinary(2), np.array([1, 0], np.int8), [1, 0]),
        (Box(0, 1, (2,), np.int32), np.array([0.25, 0.5]), [0.25, 0.5]),
        (Box(0, 1, ()), 0.5, [0.5]),
        (Box(0, 9, (1, 2, 2)), np.arange(4).reshape(1, 2, 2), [[[0], [1]], [[2], [3]]]),
    ],
)
def test_observations_are_converted(space, observation, expected):
    convert = ObservationConverter(space)
    assert convert(observation).tolist() == expected
    assert convert.template.shape == np.shape(expected)


@pytest.mark.parametrize("shape", [(84, 84, 4), (210, 160, 3), (10, 10, 4), (64, 96, 3)])
def test_both_image_layouts_have_one_template(shape):
    for layout in (shape, (shape[2], *shape[:2])):
        assert ObservationConverter(Box(0, 255, layout, np.uint8)).template.shape == shape


@pytest.mark.parametrize("shape", [(4, 4, 16), (6, 7, 10), (10, 10, 10)])
def test_a_grid_with_many_channels_is_not_transposed(shape):
    assert ObservationConverter(Box(0, 1, shape)).template.shape == shape


@pytest.mark.parametrize(("high", "value", "expected"), [(1, 1, False), (255, 1, False), (255, 200, True)])
def test_only_large_bytes_are_pixels(high, value, expected):
    space = Box(0, high, (2,), np.uint8)
    has_bytes = ObservationConverter(space).template.dtype == np.uint8
    assert (has_bytes and not detect_counts(space, [np.array([0, value])])) == expected


@pytest.mark.parametrize(("side", "values"), [(10, [0] * 2000), (10, [3] * 900 + [200]), (84, [3] * 2000)])
def test_dark_frames_are_not_counts(side, values):
    assert not detect_counts(Box(0, 255, (side, side, 3), np.uint8), values)


def test_without_preprocessing_an_observation_is_as_declared():
    converted = ObservationConverter(Box(0, 9, (2, 8, 8), np.int32), preprocess=False)(np.full((2, 8, 8), 1.5))
    assert np.array_equal(converted, np.ones((2, 8, 8)))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Discrete(3), 3, "outside its space"),
        (Discrete(3), 1.5, "outside its space"),
        (Box(0, 1, (2,), bool), np.array([0.0, 0.3]), "cannot hold"),
        (Box(0, 255, (2,), np.uint8), np.array([0, 300]), "cannot hold"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \(3, 2\)"),
        (Dict(x=Discrete(2)), None, "FlattenObservation"),
    ],
)
def test_an_observation_that_would_be_corrupted_is_refused(space, observation, message):
    with pytest.raises(ValueError, match=message):
        ObservationConverter(space)(observation)


def test_a_reward_must_be_one_number():
    assert [to_scalar_reward(reward) for reward in (2, np.float32(2), np.full((1, 1), 2))] == [2, 2, 2]
    with pytest.raises(ValueError, match=r"env: a reward .* shape \(2,\)"):
        to_scalar_reward(np.ones(2))


@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1"])
def test_a_log_restores_an_environment_across_unseeded_resets(name, tmp_path):
    env, restored = (ResumableEnv(gym.make(name, max_episode_steps=7)) for _ in range(2))
    env.reset(seed=3)
    env.action_space.seed(0)
    for _ in range(30):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    torch.save(env.state_dict(), tmp_path / "log.pt")
    assert restored.load_state_dict(log := torch.load(tmp_path / "log.pt", weights_only=True))
    np.testing.assert_equal([restored.observation, restored.reset()], [env.observation, env.reset()])
    assert not restored.load_state_dict(log | {"seed": 4})
