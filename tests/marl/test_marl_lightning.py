"""`MultiAgent` under a plain Trainer: Lightning's contract, the components and the replaceable parts."""

from contextlib import closing
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

import metacog
from metacog.components import EpisodicStore, SmallValueError, TeacherDistiller
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.rl import AdvantageEstimator, RolloutBuffer, RolloutCollector, SimulatorPool
from metacog.tasks import MultiAgent
from metacog.testing import check_task


class NegatedRewards(SimulatorPool):
    def step(self, actions):
        frame = super().step(actions)
        return frame._replace(rewards=-frame.rewards)


class GreedyCollector(RolloutCollector):
    def select_actions(self, logits):
        return logits.argmax(1)


class ReversedBuffer(RolloutBuffer):
    def sample_minibatches(self, batch):
        return reversed(list(super().sample_minibatches(batch)))


class TDErrors(AdvantageEstimator):
    def __call__(self, rollout):
        return rollout.compute_td_errors(self.gamma)


class ShortBuffer(RolloutBuffer):
    def sample_minibatches(self, batch):
        yield next(super().sample_minibatches(batch))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.teams.state_dict(), second.teams.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_epochs_validation_and_resuming_do_not_change_training(make_agent, make_trainer, tmp_path):
    create_agent = partial(
        make_agent,
        frames=80,
        episode_length=20,
        games=2,
        confidence_weights=True,
        simulators=2,
        popart=True,
        target=SmallValueError(),
    )
    make_trainer().fit(expected := create_agent())
    checkpoint = ModelCheckpoint(tmp_path, "{epoch}", monitor="val_loss", save_top_k=-1)
    trainer = make_trainer(max_epochs=2, callbacks=checkpoint, enable_checkpointing=True)
    trainer.fit(validated := create_agent())
    make_trainer(max_epochs=2).fit(resumed := create_agent(), ckpt_path=tmp_path / "epoch=0.ckpt")
    for agent in (validated, resumed, MultiAgent.load_from_checkpoint(tmp_path / "epoch=1.ckpt")):
        assert_same_weights(agent, expected)
        assert (agent.target.state_dict(), agent.notes, agent.frames) == (expected.target.state_dict(), [], 80)
    (scores,) = trainer.validate(validated, verbose=False)
    assert scores["val_loss"] == checkpoint.current_score


def test_the_task_contract_holds(small_arguments):
    arguments = small_arguments | {"frames": 40, "episode_length": 20, "epochs": 1, "store": EpisodicStore}
    assert list(check_task(partial(MultiAgent, **arguments))) == [
        "check_seeds_are_independent",
        "check_step_can_be_captured",
    ]


def test_the_learning_rate_decays_linearly_between_rollouts(make_agent, make_trainer):
    rates = []
    callback = LambdaCallback(
        on_before_optimizer_step=lambda *arguments: rates.append(arguments[2].param_groups[0]["lr"])
    )
    make_trainer(callbacks=callback).fit(make_agent(frames=80, learning_rate=0.01, anneal_to=0.2))
    assert rates == pytest.approx([rate for rate in (0.01, 0.008, 0.006, 0.004) for _ in range(6)])


@pytest.mark.parametrize("method", ["fit", "validate", "test"])
def test_a_loader_is_refused(make_agent, make_trainer, method):
    with pytest.raises(ValueError, match="generates its own data"):
        getattr(make_trainer(), method)(make_agent(), DataLoader(torch.zeros(4, 2, 2)))


@pytest.mark.parametrize("shared", [True, False])
def test_forward_and_predict_give_the_policy_that_plays(make_agent, make_trainer, shared):
    agent = make_agent(shared=shared, critic="central").eval()
    with closing(agent.source.open_test(1)) as collector:
        rollout, hidden = collector.collect_rollout(4), None
    for step in range(4):
        logits, hidden, log_odds = agent(rollout.observations[step : step + 1], hidden)
        torch.testing.assert_close((logits[0], log_odds[0]), (rollout.logits[step], rollout.log_odds[step]))
    (output,) = make_trainer().predict(agent, DataLoader(rollout.observations, batch_size=4))
    torch.testing.assert_close(output.logits[0], rollout.logits[0])
    with pytest.raises(ValueError, match=r"observations: .* \(2, 2\), got \(2, 2\)"):
        agent(rollout.observations[0])


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train(make_agent, make_trainer, precision):
    trainer = make_trainer(precision=precision)
    trainer.fit(agent := make_agent(frames=20))
    assert trainer.test(agent, verbose=False)[0]["entropy"] > 0.5


@pytest.mark.parametrize("shared", [True, False])
def test_the_store_holds_each_active_step_once_and_informs_the_wager(make_agent, make_trainer, shared):
    agent = make_agent(env="games.UnequalLengths", frames=40, shared=shared, store=EpisodicStore)
    make_trainer().fit(agent)
    stores, observations = [team.evidence_store for team in agent.eval().teams], torch.ones(1, 2, 2)
    assert list(map(len, stores)) == ([56] if shared else [16, 40])
    with_evidence = agent(observations).log_odds
    for store in stores:
        store.remove(store.ids)
    assert (with_evidence != agent(observations).log_odds).all()


@pytest.mark.parametrize("shared", [True, False])
def test_init_from_loads_every_team_and_a_distiller_keeps_it_near(run_recipe, make_agent, make_trainer, shared):
    path = str(run_recipe({"model.shared": shared, "model.frames": 40}).path)
    teacher = metacog.load(path)

    def measure_distances(**arguments):
        make_trainer().fit(agent := make_agent(shared=shared, env="games.UnequalLengths", init_from=path, **arguments))
        flatten = torch.nn.utils.parameters_to_vector
        pairs = zip(agent.teams, teacher.teams, strict=True)
        return torch.stack([flatten(a.network.parameters()).dist(flatten(b.network.parameters())) for a, b in pairs])

    assert measure_distances(frames=20, learning_rate=1e-9).max() < 1e-5
    distiller = partial(TeacherDistiller, parameter_weight=100)
    assert (measure_distances(frames=80, distiller=distiller) < measure_distances(frames=80) / 2).all()
    with pytest.raises(metacog.RecipeError, match=r"same model\.shared"):
        make_trainer().fit(make_agent(shared=not shared, init_from=path))


def test_each_part_is_replaced_from_a_recipe(small_arguments, make_trainer):
    def train_policy(**parts):
        overrides = {"model": small_arguments | {"env": "games.UnequalLengths", "frames": 20}}
        overrides |= {f"model.{key}": f"{__name__}.{cls.__name__}" for key, cls in parts.items()}
        (cell,) = Recipe(read_config("marl", overrides)).cells
        torch.manual_seed(0)
        make_trainer().fit(agent := cell.model.build())
        return agent.teams[0].policy.weight

    parts = {
        "environments": NegatedRewards,
        "collector": GreedyCollector,
        "buffer": ReversedBuffer,
        "returns": TDErrors,
    }
    default = train_policy()
    assert [key for key, cls in parts.items() if torch.equal(train_policy(**{key: cls}), default)] == []
    with pytest.raises(ValueError, match="yielded 1 minibatches, but update_count is 6"):
        train_policy(buffer=ShortBuffer)
