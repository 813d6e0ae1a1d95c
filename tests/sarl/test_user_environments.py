"""`SingleAgent` on the kinds of Gymnasium environment that users write."""

import itertools
import random
import threading
from contextlib import suppress
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from lightning import Callback

from metacog.errors import RecipeError
from metacog.rl.resumable import RESTART_NOTE
from metacog.tasks import SingleAgent

pytestmark = pytest.mark.usefixtures("working_directory")

NAME, EPISODE_LENGTH = "Cue-v0", 7
SMALL = {"setting": 1, "frames": 200, "warm_up": 40, "actors": 4, "batch": 16, "hidden": 16, "episodes": 4}
VECTOR_SPACE = Box(0, 1, (2,))


class CueEnv(gym.Env, gym.utils.EzPickle):
    """Rewards the action that equals a random cue. Like a C simulator, it has a private generator and no pickle."""

    action_space = Discrete(2)

    def __init__(self, space=VECTOR_SPACE, encode=lambda cue: np.eye(2)[cue], render_mode=None):
        gym.utils.EzPickle.__init__(self)
        self.observation_space, self.encode, self.lock, self.close_count = space, encode, threading.Lock(), 0

    def draw_cue(self):
        self.cue = self.generator.randrange(2)
        return self.encode(self.cue)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator = random.Random(seed)
        return self.draw_cue(), {}

    def step(self, action):
        assert not self.close_count
        reward = np.array([action == self.cue], float)
        return self.draw_cue(), reward, False, False, {}

    def close(self):
        self.close_count += 1


class SaveCheckpoint(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 16:
            trainer.save_checkpoint("step16.ckpt")


@pytest.fixture
def create_agent(monkeypatch):
    monkeypatch.setattr("metacog.tasks.sarl.trials.STEP_COUNT", 5)

    def register_and_create(create_env=CueEnv, **arguments):
        spec = gym.envs.registration.EnvSpec(
            NAME, create_env, max_episode_steps=EPISODE_LENGTH, disable_env_checker=True
        )
        monkeypatch.setitem(gym.registry, NAME, spec)
        torch.manual_seed(0)
        return SingleAgent(NAME, **SMALL | arguments)

    return register_and_create


@pytest.mark.parametrize(
    ("space", "encode"),
    [
        (Discrete(2), int),
        (MultiDiscrete([3, 2]), lambda cue: np.array([2, cue])),
        (Box(0, 255, (2,), np.uint8), lambda cue: np.eye(2, dtype=np.uint8)[cue]),
        (Box(0, 1, (2,), np.int32), lambda cue: 0.9 * np.eye(2)[cue]),
    ],
)
def test_the_cue_is_learned_from_each_space(create_agent, make_trainer, space, encode):
    make_trainer().fit(agent := create_agent(lambda: CueEnv(space, encode), frames=400, gamma=0.0))
    assert agent.evaluate()[0]["greedy_return"] == EPISODE_LENGTH


def test_a_uint16_space_is_learned_without_preprocessing(create_agent, make_trainer):
    create_env = partial(CueEnv, Box(0, 999, (2,), np.uint16))
    make_trainer().fit(agent := create_agent(create_env, frames=400, gamma=0.0, preprocess=False))
    assert agent.evaluate()[0]["greedy_return"] == EPISODE_LENGTH


@pytest.mark.parametrize("values", [(1, 200), (200, 1)])
def test_loaded_weights_keep_the_scale_that_they_were_trained_with(create_agent, values):
    space, states = Box(0, 255, (2,), np.uint8), torch.eye(2, dtype=torch.uint8)
    trained, loaded = (create_agent(partial(CueEnv, space, lambda _, v=v: np.full(2, v, np.uint8))) for v in values)
    assert not torch.equal(loaded(states)[0], trained(states)[0])
    loaded.load_state_dict(trained.state_dict())
    assert torch.equal(loaded(states)[0], trained(states)[0])


def test_both_image_layouts_train_to_the_same_weights(create_agent, make_trainer):
    images, agents = np.random.default_rng(0).integers(256, size=(2, 84, 84, 3), dtype=np.uint8), []
    for frames in (images, images.transpose(0, 3, 1, 2)):
        env_arguments = Box(0, 255, frames.shape[1:], np.uint8), frames.__getitem__
        agents.append(create_agent(lambda arguments=env_arguments: CueEnv(*arguments), setting=6, frames=56))
        make_trainer().fit(agents[-1])
    assert (agents[1].q.sense.in_channels, agents[1].q.feature_size) == (3, 8 * 15**2 + 32)
    torch.testing.assert_close(agents[0].state_dict(), agents[1].state_dict(), rtol=0, atol=0)


def test_an_atari_screen_trains_a_small_network(create_agent, make_trainer):
    space = Box(0, 255, (210, 160, 3), np.uint8)
    agent = create_agent(lambda: CueEnv(space, lambda cue: np.full(space.shape, 255 * cue, np.uint8)), frames=48)
    make_trainer().fit(agent)
    assert (agent.q.feature_size, agent.find_diverged_seeds()) == (8 * 18 * 13 + 32, [False])


def test_minatar_ids_have_their_action_sets():
    assert [SingleAgent(f"MinAtar/Breakout-v{version}").q.readout.out_features for version in (0, 1)] == [6, 3]


def test_an_unpicklable_environment_resumes_to_the_same_weights(create_agent, make_trainer):
    make_trainer(callbacks=SaveCheckpoint()).fit(uninterrupted := create_agent())
    make_trainer().fit(resumed := create_agent(), ckpt_path="step16.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert not resumed.notes


@pytest.mark.filterwarnings("ignore:Training is incomplete")
def test_a_second_fit_reopens_the_environments(create_agent, make_trainer):
    (trainer := make_trainer(max_steps=16)).fit(agent := create_agent())
    trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = -1, -1
    trainer.fit(agent)
    assert (agent.get_curve_step(), agent.notes) == (200, [])


@pytest.mark.parametrize("has_log", [True, False])
def test_episodes_that_cannot_be_replayed_are_truncated_with_a_note(create_agent, make_trainer, has_log):
    counter = itertools.count()

    def create_env():
        return CueEnv(encode=lambda cue: np.array([cue, next(counter) / 1000])) if has_log else CueEnv()

    make_trainer(callbacks=SaveCheckpoint()).fit(create_agent(create_env))
    if not has_log:
        state = (checkpoint := torch.load("step16.ckpt"))["live_states"][0]
        state["actor"] = {"replay": state["actor"]["replay"]}
        torch.save(checkpoint, "step16.ckpt")
    make_trainer().fit(agent := create_agent(create_env), ckpt_path="step16.ckpt", weights_only=True)
    assert agent.notes == [RESTART_NOTE]
    truncated = agent.actor.replay.columns["truncated"].reshape(-1, 4)
    assert (np.flatnonzero(truncated.all(1)) + 1).tolist() == [7, 15, 23, 26, 34, 42, 50]  # it resumed after step 26


@pytest.mark.parametrize(("method", "call_index"), [("step", None), ("step", 99), ("step", 205), ("reset", 2)])
def test_every_environment_is_closed_once(create_agent, make_trainer, method, call_index):
    envs, counter = [], itertools.count()

    def call_or_fail(self, *args, **kwargs):
        if next(counter) == call_index:
            raise OSError
        return getattr(CueEnv, method)(self, *args, **kwargs)

    def create_env(**_):
        envs.append(type("FailingEnv", (CueEnv,), {method: call_or_fail})())
        return envs[-1]

    with suppress(OSError):
        make_trainer().fit(agent := create_agent(create_env, setting=3))
        assert call_index is None
        agent.evaluate()
        with pytest.raises(RecipeError, match="cannot be drawn"):
            agent.render_episode(3)
    assert {env.close_count for env in envs} == {1}


def test_a_refused_environment_is_closed(create_agent):
    env = CueEnv(gym.spaces.Text(3))
    with pytest.raises(ValueError, match="observation space must be"):
        create_agent(lambda: env)
    assert env.close_count == 1
