"""PettingZoo's spaces, action masks and registry, and the lifetime of simulators."""

from contextlib import closing
from functools import partial
from operator import methodcaller

import games
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from helpers import wait_until

from metacog.errors import SimulatorError
from metacog.rl import SimulatorPool
from metacog.rl.simulators import Simulator
from metacog.tasks.marl.network import ConvEncoder
from metacog.tasks.marl.pettingzoo_adapter import PettingZooGame

pytestmark = pytest.mark.usefixtures("working_directory")


def step_constant_game(**arguments):
    game = PettingZooGame(partial(games.Constant, **arguments), has_state=True)
    spec, _ = game.spec, game.reset(0)
    return spec, game.step(np.zeros(2, int))


def count_events(directory):
    events = (directory / "events.log").read_text().split()
    return events.count("open"), events.count("close")


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.Discrete(3, start=1), 3, [0, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 0]), [0, 1, 1, 0, 0]),
        (spaces.Box(0, 1, (2,), np.uint8), np.array([0, 1], np.uint8), [0, 1]),
        (spaces.Box(0, 9, (2,), np.int32), np.array([0.25, 0.5]), [0.25, 0.5]),
    ],
)
def test_observations_become_floats(space, observation, expected):
    spec, frame = step_constant_game(space=space, observation=observation)
    assert frame.observations.dtype == spec.observation_template.dtype == np.float32
    assert (frame.observations.tolist(), frame.state.tolist()) == ([expected] * 2, expected * 2)


@pytest.mark.parametrize(("value", "has_counts"), [(1, True), (200, False)])
def test_bytes_are_pixels_only_if_they_are_large(value, has_counts):
    spec, _ = step_constant_game(space=spaces.Box(0, 255, (5, 5, 1), np.uint8), observation=np.full((5, 5, 1), value))
    encoder = ConvEncoder(spec.observation_template, spec.has_counts[0], 2, positions=False, pixels=(value, 64))
    assert spec.has_counts == (has_counts, has_counts)
    assert encoder(torch.full((1, 5, 5, 1), float(value))).any() == has_counts  # centred pixels are all zero


def test_a_large_channel_first_image_is_transposed_and_averaged():
    image = np.random.default_rng(0).integers(256, size=(3, 210, 162), dtype=np.uint8)
    spec, frame = step_constant_game(space=spaces.Box(0, 255, image.shape, np.uint8), observation=image)
    expected = image.reshape(3, 70, 3, 54, 3).mean((2, 4)).transpose(1, 2, 0)
    np.testing.assert_allclose(frame.observations[0], expected, atol=0.5)
    np.testing.assert_array_equal(spec.convert_observation(image), frame.observations[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": np.ones(2)}, r"reward must be one number.*\(2,\)"),
        ({"info": {"action_mask": [0, 0]}}, "action_mask of left must allow"),
        ({"info": {"action_mask": [1, 1, 1]}}, "at least one of 2 actions"),
        ({"space": spaces.Tuple([spaces.Discrete(2)])}, "observation space must be"),
    ],
)
def test_unusable_values_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        step_constant_game(**arguments)


def test_array_rewards_and_categorical_observations_train(make_agent, make_trainer):
    make_trainer().fit(agent := make_agent(env="games.Categorical", frames=20))
    assert agent.evaluate()[0]["return"] == 4


@pytest.mark.parametrize(
    ("env", "shape"), [("games.FrameStack", (84, 84, 4)), ("butterfly/cooperative_pong-v6", (47, 80, 3))]
)
def test_large_images_train(make_agent, make_trainer, env, shape):
    sizes = {"frames": 5, "rollout": 5, "episode_length": 5, "epochs": 1, "minibatches": 1, "channels": 2}
    make_trainer().fit(agent := make_agent(env=env, critic="central", **sizes))
    assert agent.spec.observation_template.shape == shape
    assert agent.teams[0].actor.encoder[0].convolution.in_channels == shape[2]
    assert (agent.curves["return"].keys(), agent.find_diverged_seeds()) == ({5}, [False])


@pytest.mark.parametrize("env", ["games.MaskedInInfo", "games.MaskedInObservation"])
def test_illegal_actions_are_neither_taken_nor_trained(make_agent, make_trainer, env):
    agent = make_agent(env=env, frames=40)
    initial = agent.teams[0].policy.weight.detach().clone()
    make_trainer().fit(agent)
    assert (agent.teams[0].policy.weight != initial).any(1).tolist() == [True, False, True]
    assert agent.evaluate()[0]["entropy"] <= np.log(2) + 1e-6  # the game raises at an illegal action


def test_an_agent_that_remains_after_its_termination_is_refused():
    game = PettingZooGame(games.StaleAgents, has_state=False)
    game.reset(0)
    with pytest.raises(ValueError, match="must be removed"):
        list(map(game.step, np.zeros((4, 2), int)))


def test_every_environment_is_closed(make_agent, make_trainer, working_directory):
    agent = make_agent(env="games.Logged", frames=40, simulators=2)
    make_trainer(max_epochs=2, num_sanity_val_steps=0).fit(agent)
    agent.evaluate()
    assert len(agent.render_episode(2)) == 2
    with pytest.raises(ValueError, match="discrete actions"):
        make_agent(env="games.Continuous")
    open_count, close_count = count_events(working_directory)
    assert open_count == close_count >= 8


def test_environments_are_closed_when_training_raises(make_agent, make_trainer, working_directory):
    (working_directory / "fault").write_text("raise")
    with pytest.raises(SimulatorError, match="the simulator raised KeyError: 'apple'"):
        make_trainer().fit(make_agent(env="games.Failing", simulators=2))
    assert count_events(working_directory) == (3, 3)


def test_a_hanging_game_times_out_and_is_closed(working_directory):
    simulator = Simulator(partial(PettingZooGame, games.Hanging, has_state=False), timeout=120)
    simulator.send_request(methodcaller("reset", 0))
    simulator.receive_response()
    simulator.timeout = 0.1
    simulator.send_request(methodcaller("step", np.zeros(2, int)))
    with pytest.raises(SimulatorError, match=r"did not respond in 0\.1 s \(model\.patience for each game\)"):
        simulator.receive_response()
    assert (count_events(working_directory), simulator.process.is_alive()) == ((1, 1), False)


def test_prefetching_does_not_change_the_episodes(make_agent):
    make_game, episodes = make_agent().source.make_game, []
    for count in (1, 3):
        with closing(
            SimulatorPool(make_game=make_game, simulator_count=count, timeout=120, seeds=iter(range(8)))
        ) as pool:
            frames = []
            for pool.prefetch_count in (5, 2, 0, 0, 0, 1, 2, 2):
                frames.append(pool.reset().observations)
            episodes.append(torch.tensor(np.array(frames)))
    assert torch.equal(*episodes)
    assert len(episodes[0].unique(dim=0)) > 1


def test_an_unseeded_game_gets_distinct_episodes_and_leaves_no_process(make_agent):
    with closing(make_agent(env="games.Unseeded", simulators=2).source.open_test(8)) as collector:
        cues = [collector.environments.reset().observations.tobytes() for _ in range(8)]
        simulators = [psutil.Process(simulator.process.pid) for (simulator,) in collector.environments.groups]
        processes = [process for simulator in simulators for process in [simulator, *simulator.children()]]
    assert cues[0::2] != cues[1::2]
    assert len(processes) in (10, 11)  # a prefetched reset may have started one more
    wait_until(lambda: not any(map(is_running, processes)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
