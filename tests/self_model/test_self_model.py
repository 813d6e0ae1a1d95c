import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import metacog
from metacog.cli import main
from metacog.components import Categoriser, Forgetting, PersonalisedCost, Term
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.tasks import SelfModel

pytestmark = pytest.mark.usefixtures("working_directory")

SMALL = {"updates": 6, "events": 8, "agents": 3}


@pytest.fixture
def short_protocol(monkeypatch):
    monkeypatch.setattr("metacog.tasks.self_model.protocol.REVERSAL_EVENTS", 2)
    monkeypatch.setattr("metacog.tasks.self_model.world.RANDOM_STEP_COUNT", 50)


def get_scores(results):
    return results.table.set_index("metric").value


def test_clones_develop_traits_and_continue_after_loading():
    results = metacog.run("self_model", {"seeds": 1, "model.updates": 1200, "model.events": 100}, quiet=True)
    measured = get_scores(results)
    assert measured["icc"] > 0.2
    assert measured["swap_donor"] > measured["swap_recipient"] + 0.2
    assert measured["trap_rate"] < 0.15
    assert measured["error_ratio"] < 0.5
    assert min(measured["kind_r2"], measured["position_r2"]) > 0.9
    assert "routes" in (results.path / "figures/portraits.svg").read_text()

    model = metacog.load(results.path)
    explanation = model.explain(model.world.begin_event()[5], agent=5)
    assert set(explanation.costs) == {"state", "intrinsic", "remembered", "effort"}
    assert explanation.costs["effort"] == pytest.approx(0.1 * np.square(explanation.plan).sum())
    assert set(explanation.memories.index) <= set(model.population.memory.ids[5].tolist())
    assert set(model.population.memory.store.get(explanation.memories.index)["category"].tolist()) == {
        explanation.category
    }
    assert model.live(20).mean() < 0.3  # in another life's traps and winds, it would be far above
    assert model.population.memory.events == 120
    with pytest.raises(ValueError, match="18 finite numbers"):
        model.explain([1, 2])


@pytest.mark.usefixtures("short_protocol")
def test_every_ablation_is_distinct_and_trains_in_bf16(make_trainer):
    cells = Recipe(
        read_config("self_model_ablations", {"model": SMALL | {"updates": 2, "events": 2, "groups": 2}})
    ).cells
    assert len({repr(cell.settings) for cell in cells}) == 14
    for cell in cells:
        make_trainer(precision="bf16-mixed").fit(model := cell.model.build())
        assert model.live(1).isfinite().all()


@pytest.mark.usefixtures("short_protocol")
@pytest.mark.parametrize(
    ("env", "step"), [("metacog/Crossroads-v0", 3), ("metacog/Crossroads-v0", 11), ("Pendulum-v1", 9)]
)
def test_resuming_is_exact(make_trainer, env, step):
    torch.manual_seed(0)
    checkpoint = ModelCheckpoint(".", "{step}", every_n_train_steps=step, save_top_k=-1)
    make_trainer(callbacks=checkpoint, enable_checkpointing=True).fit(expected := SelfModel(env, **SMALL))
    make_trainer().fit(resumed := SelfModel(env, **SMALL), ckpt_path=f"step={step}.ckpt", weights_only=True)
    assert (resumed.curves, resumed.notes) == (expected.curves, [])
    assert torch.equal(
        resumed.population.memory.summary.records["keys"], expected.population.memory.summary.records["keys"]
    )


class SingleCategory(Categoriser):
    def scores(self, states, labels):
        return 1 / (1 + torch.cdist(states, labels))


class HalvingForgetting(Forgetting):
    def forward(self, age):
        return 0.5 ** (age - 1)


class SquaredCost(PersonalisedCost):
    def terms(self, states, intrinsic, remembered):
        return super().terms(states, intrinsic, remembered) | {"size": Term(states.square(), 0, 10)}


@pytest.mark.usefixtures("short_protocol")
def test_users_components_take_effect(make_trainer):
    components = {"categoriser": SingleCategory(), "forgetting": HalvingForgetting(), "cost": SquaredCost}
    make_trainer().fit(model := SelfModel(**SMALL, **components, reconsolidation="none"))
    model.evaluate()
    assert (model.trials["agents/categories"] == 1).all()
    assert model.trials["memories/weight"][0, 0] == 0.5**7
    assert "size" in model.explain(np.zeros(18)).costs


@pytest.mark.usefixtures("short_protocol")
def test_accumulation_and_validation_add_no_events(make_trainer):
    trainer = make_trainer(accumulate_grad_batches=2, max_epochs=3)
    trainer.fit(model := SelfModel(**SMALL, z="latent"))
    assert trainer.validate(model, verbose=False)[0]["val_loss"] > 0
    assert model.population.memory.events == SMALL["events"]


@pytest.mark.usefixtures("short_protocol")
def test_events_change_no_weight_and_testing_changes_no_memory(make_trainer):
    torch.manual_seed(0)
    make_trainer(max_steps=4).fit(trained := SelfModel(updates=4, events=6, agents=2))
    torch.manual_seed(0)
    make_trainer().fit(lived := SelfModel(updates=4, events=6, agents=2))
    torch.testing.assert_close(trained.population.jepa.state_dict(), lived.population.jepa.state_dict(), rtol=0, atol=0)
    lived.evaluate()
    assert len(lived.population.memory.store) == 2 * 2 * 6


@pytest.mark.usefixtures("short_protocol")
def test_a_collapsed_encoder_is_reported_and_not_scored(make_trainer):
    make_trainer().fit(model := SelfModel(updates=2, events=2, agents=2))
    torch.nn.init.zeros_(model.population.jepa.perception[-1].weight)
    assert model.evaluate()[0]["trap_rate"].reason == "the encoder collapsed"


class RandomReward(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
    open_count = 0

    def __init__(self):
        RandomReward.open_count += 1

    def close(self):
        RandomReward.open_count -= 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], self.np_random.normal(), False, False, {}


@pytest.mark.usefixtures("short_protocol")
def test_an_environment_whose_states_do_not_predict_their_cost_is_reported_and_not_scored(make_trainer, monkeypatch):
    monkeypatch.setitem(gym.registry, "RandomReward-v0", gym.envs.registration.EnvSpec("RandomReward-v0", RandomReward))
    make_trainer().fit(model := SelfModel("RandomReward-v0", updates=60, events=2, agents=2, episode_cap=5))
    assert "unsuitable" in model.evaluate()[0]["return"].reason
    assert RandomReward.open_count == 0


@pytest.mark.usefixtures("skip_report_page")
def test_the_pendulum_is_swung_up():
    changes = {"seeds": 1, "model.updates": 800, "model.events": 20, "model.agents": 12}
    measured = get_scores(metacog.run("self_model_pendulum", changes, quiet=True))
    assert measured["return"] > -600 > -900 > measured["random_return"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.env CartPole-v1", "planning needs continuous"),
        ("--model.env Pendulun-v1", "Did you mean Pendulum-v1"),
        ("--model.horizon 3", "a Crossroads episode is one event"),
        ("--model.cost.use []", "at least one term"),
    ],
)
def test_invalid_options_are_refused(options, message, capsys):
    assert main(["run", "self_model", *options.split()]) == 2
    assert message in capsys.readouterr().err
