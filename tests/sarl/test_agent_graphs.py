"""The agents' steps as CUDA graphs: on the meta device, as a CPU substitute for a graph, and on a GPU."""

from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from fake_graphs import FakeGraph, install_fake_graphs

from metacog.capture_check import find_capture_obstacle
from metacog.components import EpisodicStore, RewardAboveAverage, TeacherDistiller
from metacog.rl.streams import RandomStreams
from metacog.tasks import Continual, ElasticDistiller, ExperienceReplay, SingleAgent
from metacog.tasks.sarl.games import GAMES

pytestmark = pytest.mark.usefixtures("working_directory")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SMALL = {"frames": 16 * 27, "warm_up": 100, "round": 2, "sequence": 2, "batch": 8, "hidden": 8, "episodes": 2}
SMALL |= {"episode_cap": 6, "pooled_channels": 4, "channels": 2}
ALL_USES = {"confidence_acts": True, "confidence_bootstraps": True, "double": True, "trace_decay": 0.6}
CURRICULUM = {"envs": GAMES[:2], "review": 14, "evaluation_frames": 1, "evaluations": 1, "distiller": TeacherDistiller}
CURRICULUM |= {"store": partial(EpisodicStore, capacity=40), "rehearsal_weight": 0.1}


def create_cohort(agent_class, **arguments):
    torch.manual_seed(0)
    return agent_class.stack([agent_class(**SMALL | arguments) for _ in range(2)])


@pytest.mark.parametrize("game", GAMES)
def test_a_round_runs_on_the_meta_device_and_can_be_captured(game):
    options = {"network": "paper", "target": RewardAboveAverage(), "penalty": 1e-4} if game == "asterix" else {}
    agent = create_cohort(SingleAgent, env=game, **ALL_USES, **options)
    streams = RandomStreams(agent.create_streams(0).generators, torch.device("meta"))
    collector, policy = (
        agent.to("meta").open_collector(agent.open_environments(game, 4, streams), 40, streams, is_actor=True),
        agent.create_policy(0.1, True),
    )
    uniforms, sample_uniforms = collector.draw_uniforms(1), streams.draw_uniforms(agent.count_draws(1))

    def run_round():
        collector.collect_steps(policy, uniforms)
        (minibatch,) = agent.sample_minibatches(collector.replay, 1, sample_uniforms)
        agent.zero_grad()
        sum(agent.map_seeds(agent.compute_losses, "compute_losses", minibatch).values()).sum().backward()

    assert find_capture_obstacle(run_round, "meta", agent) is None


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=requires_gpu)])
@pytest.mark.parametrize(
    ("agent_class", "arguments"),
    [
        (SingleAgent, ALL_USES),
        (SingleAgent, {"env": "CartPole-v1"}),
        (Continual, CURRICULUM),
        (Continual, CURRICULUM | {"rehearsal": ExperienceReplay, "distiller": ElasticDistiller}),
        (Continual, CURRICULUM | {"joint": True, "store": None, "distiller": None}),
    ],
)
def test_graphs_give_the_eager_weights(make_trainer, monkeypatch, accelerator, agent_class, arguments):
    replayed = deepcopy(eager := create_cohort(agent_class, **arguments))
    for agent in (eager, replayed):
        monkeypatch.setenv("METACOG_CUDA_GRAPHS", str(int(agent is replayed)))
        if agent is replayed and accelerator == "cpu":
            install_fake_graphs(monkeypatch)
        torch.manual_seed(1)
        (trainer := make_trainer(accelerator=accelerator, devices=1)).fit(agent)
        assert (trainer.global_step, agent.notes) == (agent.steps, [])
    assert accelerator == "cuda" or FakeGraph.replay_count >= 6
    torch.testing.assert_close(list(replayed.parameters()), list(eager.parameters()), atol=1e-4, rtol=1e-3)


def test_an_interrupted_test_leaves_no_graph_of_its_collector(monkeypatch):
    install_fake_graphs(monkeypatch)
    agent = create_cohort(SingleAgent, setting=1)
    with monkeypatch.context() as patch:
        patch.setattr(FakeGraph, "replay", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            agent.collect_test_replay("breakout", 2, 6, 0)
    assert agent.collect_test_replay("breakout", 2, 6, 0).step_count == 7


@requires_gpu
@pytest.mark.parametrize("game", GAMES)
def test_a_gpu_plays_the_episodes_of_the_cpu(game):
    agent = create_cohort(SingleAgent, env=game, setting=1, episode_cap=300)
    on_cpu, on_gpu = (agent.to(device).run_episodes(game, [1] * 50, 0) for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu)
