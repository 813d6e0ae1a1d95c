import pytest
import torch
from torch.utils.data import DataLoader

import metacog
from metacog.components import Cascade, EpisodicStore
from metacog.graph_module import EAGER_NOTE
from metacog.graphs import StepGraph
from metacog.tasks import Blindsight, Classifier, Digits
from metacog.tasks.perception.network import Autoencoder

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.usefixtures("working_directory", "skip_report_page"),
]
requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

AGENT = {"seeds": 1, "model.frames": 1500, "model.warm_up": 300, "model.episodes": 2, "model.episode_cap": 50}
PLAYERS = {"seeds": 1, "model.env": "games.Recall", "model.frames": 1000, "model.episodes": 2}


def compute_means(recipe, overrides):
    results = metacog.run(recipe, {"trainer.accelerator": "cuda"} | overrides, quiet=True)
    return results.table.groupby("metric").value.mean()


def test_the_cascade_settles_as_on_the_cpu():
    torch.manual_seed(0)
    network, x = Autoencoder(48, 40, 0.1, Cascade()), torch.rand(1, 48).expand(4000, -1)
    on_cpu, on_gpu = network(x).detach(), network.cuda()(x.cuda()).detach().cpu()
    torch.testing.assert_close(on_gpu.mean(0), on_cpu.mean(0), atol=0.02, rtol=0)
    torch.testing.assert_close(on_gpu.std(0), on_cpu.std(0), atol=0.02, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_grammar_is_learned_and_wagered_on_in_every_precision(precision):
    scores = compute_means("agl_low", {"seeds": 150, "trainer.precision": precision})
    assert scores["accuracy"] == pytest.approx(0.61, abs=0.03)
    assert scores["wager_accuracy"] > scores["wager_baseline"] + 0.03


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(
    ("recipe", "overrides", "metric"),
    [
        ("blindsight", {"seeds": 25, "model.epochs": 20}, "accuracy"),
        ("digits", {"seeds": 10, "model.updates": 50, "model.wager_updates": 10}, "type2_auroc"),
        ("nback", {"seeds": 1, "model.n": 2, "model.updates": 50}, "accuracy"),
        ("sarl", AGENT, "wager_accuracy"),
        (
            "continual",
            AGENT | {"model.distiller": "TeacherDistiller", "model.review": 16, "model.setting": 6},
            "wager_accuracy",
        ),
        ("marl", PLAYERS, "wager_accuracy"),
        ("self_model", {"seeds": 1, "model.updates": 400, "model.events": 10}, "cost_r2"),
    ],
)
def test_every_task_trains(recipe, overrides, metric, precision):
    assert 0 < compute_means(recipe, overrides | {"trainer.precision": precision})[metric] <= 1


@pytest.mark.parametrize(("recipe", "overrides"), [("agl_low", {"seeds": 75}), ("sarl", AGENT)])
def test_a_stopped_run_resumes_and_loads_on_the_cpu(recipe, overrides, make_sigterm_callback):
    overrides = overrides | {"trainer.accelerator": "cuda", "trainer.callbacks": make_sigterm_callback(16)}
    with pytest.raises(metacog.RunError):
        metacog.run(recipe, overrides, "out", quiet=True)
    assert len(metacog.run(recipe, overrides, "out", quiet=True).table)
    assert metacog.load("out").device.type == "cpu"


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("blindsight", {"model.epochs": 5}),
        ("digits", {"model.updates": 20, "model.wager_updates": 10}),
        ("nback", {"model.n": 2, "model.updates": 5, "model.test_episodes": 20}),
        ("sarl", AGENT),
        ("marl", PLAYERS | {"model.setting": 4, "model.cascade.ticks": 2}),
        ("self_model", {"model.updates": 5, "model.events": 2, "model.agents": 2, "model.wager": "SecondOrderWager"}),
    ],
)
def test_all_components_train_together_from_an_earlier_run(recipe, overrides):
    overrides = overrides | {"seeds": 1, "cohort": 1, "trainer.precision": "16-mixed"}
    overrides |= {"model.cascade.class_path": "Cascade", "model.store.class_path": "EpisodicStore"}
    metacog.run(recipe, overrides | {"trainer.accelerator": "cuda"}, "teacher", quiet=True)
    scores = compute_means(recipe, overrides | {"model.init_from": "teacher", "model.distiller": "TeacherDistiller"})
    assert 0 <= scores["wager_accuracy"] <= 1


def run_eight_times(step, *tensors):
    graph = StepGraph(torch.device("cuda", 0))
    return graph, torch.stack([graph.run(step, *tensors) for _ in range(8)])


@pytest.mark.parametrize("is_inference", [True, False])
def test_a_graph_draws_the_same_numbers_as_eager_calls(is_inference):
    generator, x = torch.Generator("cuda"), torch.ones(5, device="cuda")

    def draw_numbers(x):
        return torch.rand_like(x) + torch.rand(5, device="cuda", generator=generator)

    with torch.inference_mode(is_inference):
        torch.manual_seed(0), generator.manual_seed(1)
        graph, replayed = run_eight_times(draw_numbers, x)
        torch.manual_seed(0), generator.manual_seed(1)
        assert (graph.obstacle, graph.graph is None) == (None, False)
        assert torch.equal(replayed, torch.stack([draw_numbers(x) for _ in range(8)]))


def test_a_synchronisation_that_the_trace_misses_falls_back_to_eager_calls():
    total = torch.zeros((), device="cuda")

    def count_and_wait():
        total.add_(1 + 0 * torch.rand_like(total))
        torch.cuda.current_stream().synchronize()
        return total

    graph, totals = run_eight_times(count_and_wait)
    assert (totals.tolist(), "capture failed" in graph.obstacle) == (list(range(1, 9)), True)
    assert run_eight_times(lambda: torch.rand_like(total))[0].graph is not None


def test_a_component_that_cannot_be_captured_is_reported_once(make_trainer):
    class HostReadingCascade(Cascade):
        def update(self, activation, drive):
            return activation + drive / (1 + drive.detach().max().item())

    task = Blindsight(epochs=50, cascade=HostReadingCascade(ticks=2))
    make_trainer(accelerator="cuda", devices=1).fit(task)
    (note,) = task.notes
    assert note.startswith(EAGER_NOTE)
    assert "on the host" in note


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_captured_cohort_learns_blindsight_and_resumes(precision, make_sigterm_callback):
    overrides = {"seeds": 20, "trainer.precision": precision, "trainer.callbacks": make_sigterm_callback(100)}
    with pytest.raises(metacog.RunError):
        metacog.run("blindsight", overrides, "out", quiet=True)
    (cell,) = metacog.run("blindsight", overrides, "out", quiet=True).cells
    assert (cell.settings["cohort"], list(cell.notes)) == (20, [])
    assert cell.metrics["accuracy"].mean() > 0.9


def test_a_classifier_streams_from_a_loader(make_trainer):
    trainer = make_trainer(accelerator="cuda", devices=1, max_epochs=-1)
    trainer.fit(task := Classifier(updates=200, wager_updates=20), DataLoader(Digits(), batch_size=64, shuffle=True))
    assert task.evaluate()[0]["accuracy"] > 0.8


def test_a_stores_results_follow_the_queries_device():
    store, keys = EpisodicStore(4), torch.randn(5, 4, device="cuda")
    store.add(keys)
    assert torch.equal(store.gather(store.search(keys, 1))["keys"][:, 0], keys)


@requires_two_gpus
def test_two_gpus_take_cohorts_of_their_own_or_share_a_learner():
    one, two = (
        compute_means("agl_low", {"seeds": 150, "cohort": 75, "trainer.devices": devices}) for devices in (1, 2)
    )
    assert two["accuracy"] == pytest.approx(one["accuracy"], abs=0.005)
    assert compute_means("sarl", AGENT | {"trainer.devices": 2})["return"] >= 0
