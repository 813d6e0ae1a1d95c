import random
from copy import deepcopy
from functools import partial

import pytest
import torch
from fake_graphs import FakeGraph, install_fake_graphs
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from metacog import FirstOrderOutput, Task, graphs
from metacog.capture_check import find_capture_obstacle
from metacog.cohort import get_tensors
from metacog.components import Cascade, SecondOrderWager
from metacog.components.fast_paths import compute_tick_weights
from metacog.components.quantile_masks import draw_settled_mask
from metacog.graph_module import EAGER_NOTE
from metacog.loss_scaling import compute_scaled_gradients
from metacog.schedules import attach_schedule
from metacog.tasks import ArtificialGrammar, Blindsight, NBack, SelfModel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


class ManualRegression(Task):
    """Makes two updates in each call of `run_captured`."""

    def __init__(self):
        super().__init__()
        self.steps, self.network, self.automatic_optimization = 20, nn.Linear(4, 4), False

    def count_batches(self):
        return self.steps // 2

    def configure_optimizers(self):
        return attach_schedule(self, torch.optim.Adam(self.parameters(), 0.1, fused=True), lambda step: 0.9**step)

    def compute_error(self, x):
        return {"error": (self.network(x + torch.rand_like(x)) - x).square().mean()}

    def run_updates(self, x):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.seed_losses = errors = self.map_seeds(self.compute_error, "compute_error", x)["error"]
            self.manual_backward(errors.sum())
            self.optimizers().step()
        return errors

    def training_step(self, batch):
        self.lr_schedulers().update_rates()
        self.run_captured("updates", self.run_updates, torch.randn(self.seed_count, 8, 4, device=self.device))


class Regression(Task):
    def __init__(self, get_weight=lambda task: 1, **components):
        super().__init__(**components)
        self.steps, self.network, self.get_weight, self.weight = 12, nn.Linear(4, 4), get_weight, 1.0

    def sample_batch(self):
        return torch.randn(8, 4, device=self.device)

    def compute_first_order(self, network, x):
        error = ((y := network(x)) - x).square().mean(1)
        return FirstOrderOutput(y, x, y, {"error": self.get_weight(self) * error.mean()}, {"correct": error < 1})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture(params=DEVICES)
def fit_twice(request, make_trainer, monkeypatch):
    """Fits a cohort eagerly and then with graphs, which are fake on the CPU. Returns both tasks."""

    def fit(create_task, seed_count, options):
        if options.get("precision") == "16-mixed":  # the option itself is refused on a CPU
            options = options | {"precision": None, "plugins": MixedPrecision("16-mixed", request.param)}
        torch.manual_seed(0)
        task = Task.stack([create_task() for _ in range(seed_count)])
        make_trainer(accelerator=request.param, devices=1, **options).fit(task)
        return task

    def fit_both(create_task, seed_count=2, capture=None, **options):
        monkeypatch.setattr("metacog.task.MIN_GRAPH_STEP_COUNT", 0)
        monkeypatch.setattr("metacog.components.kernels.supports_tensor", lambda _: False)  # a fake graph omits numba
        monkeypatch.setenv("METACOG_CUDA_GRAPHS", "0")
        eager = fit(create_task, seed_count, options)
        monkeypatch.delenv("METACOG_CUDA_GRAPHS")
        if request.param == "cpu":
            install_fake_graphs(monkeypatch)
        capture_graph, captured_graphs = graphs.capture_graph, []

        def capture_and_count(function, generators):
            captured_graphs.append(capture_graph(capture(function) if capture else function, generators))
            return captured_graphs[-1]

        monkeypatch.setattr(graphs, "capture_graph", capture_and_count)
        graphed = fit(create_task, seed_count, options)
        tolerance = 1e-4 if options.get("precision", "32-true") == "32-true" else 2e-2
        torch.testing.assert_close(get_tensors(graphed), get_tensors(eager), atol=tolerance, rtol=tolerance)
        assert graphed.global_step == eager.global_step == eager.steps
        return graphed, len(captured_graphs)

    return fit_both


def test_autocast_reads_the_weights_that_a_replay_has_updated(monkeypatch):
    install_fake_graphs(monkeypatch)
    layer, graph = nn.Linear(1, 1), graphs.StepGraph(torch.device("cpu"))
    nn.init.zeros_(layer.bias)
    with torch.autocast("cpu"), torch.no_grad():
        for call_count in range(1, 8):
            graph.run(layer.bias.add_, torch.ones(1))
            assert layer(torch.zeros(1, 1)).item() == call_count
    assert FakeGraph.replay_count == 3


@pytest.mark.parametrize(("precision", "seed_count"), [("32-true", 1), ("bf16-mixed", 2), ("16-mixed", 2)])
def test_replayed_manual_updates_equal_eager_ones(fit_twice, precision, seed_count):
    task, graph_count = fit_twice(ManualRegression, seed_count, precision=precision)
    assert (task.notes, graph_count) == ([], 1)
    (group,) = task.trainer.optimizers[0].state_dict()["param_groups"]
    assert (type(group["lr"]), group["capturable"]) == (float, False)


@pytest.mark.parametrize(
    ("create_task", "seed_count", "options", "expected_graph_count"),
    [
        (partial(Regression, wager=SecondOrderWager), 2, {"precision": "16-mixed", "gradient_clip_val": 0.1}, 1),
        (Regression, 1, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}, 1),
        (partial(Blindsight, epochs=9, patterns=8, units=8, learning_rate=0.01), 2, {}, 1),
        (partial(ArtificialGrammar, pretrain_epochs=8, epochs=8, learning_rate=0.01), 2, {}, 2),
        (partial(NBack, updates=8, episodes=4), 1, {}, 1),
        (partial(SelfModel, updates=8, events=2, agents=2, groups=2, wager=SecondOrderWager), 1, {}, 1),
    ],
)
def test_replayed_steps_equal_eager_ones(
    fit_twice, monkeypatch, create_task, seed_count, options, expected_graph_count
):
    monkeypatch.setattr("metacog.tasks.nback.model.uses_static_shapes", lambda *_: True)
    task, graph_count = fit_twice(create_task, seed_count, **options)
    assert (task.notes, graph_count) == ([], expected_graph_count)


def test_a_loss_that_reads_the_progress_runs_eagerly(fit_twice):
    task, graph_count = fit_twice(partial(Regression, lambda task: float(task.global_step < 9)))
    assert ([note.count("reads trainer.global_step") for note in task.notes], graph_count) == ([1], 0)


def test_a_step_is_captured_again_after_a_callback_changes_the_task(fit_twice):
    class WeightSchedule(Callback):
        def on_train_batch_start(self, trainer, task, *_):
            task.weight = 1.0 if trainer.global_step < 7 else -1.0

    assert fit_twice(partial(Regression, lambda task: task.weight), callbacks=[WeightSchedule()])[1] == 2


def test_a_graph_is_captured_again_after_its_state_is_replaced(monkeypatch):
    install_fake_graphs(monkeypatch)
    state, graph = {"total": torch.zeros(())}, graphs.StepGraph(torch.device("cpu"))
    monkeypatch.setattr(FakeGraph, "replay", lambda graph: graph.__init__())  # a real graph holds no tensors
    for _ in range(5):
        graph.run(lambda: state["total"] + 1)
    state["total"] = torch.ones(())
    assert graph.run(lambda: state["total"] + 1) == 2


@pytest.mark.parametrize(("p", "cascade"), [(0.5, Cascade()), (0.1, Cascade(start="rest")), (0.3, Cascade(ticks=2))])
def test_quantile_masks_have_the_distribution_of_a_cascade_over_dropout(p, cascade):
    torch.manual_seed(0)
    x = torch.ones(20_000)
    expected = cascade.settle(lambda _: nn.functional.dropout(x, p))
    gain, weights = compute_tick_weights(1 - cascade.rate, cascade.rate, cascade.ticks, cascade.start)
    masks = draw_settled_mask(x, p, weights) * gain
    assert (masks.sort().values - expected.sort().values).abs().mean() < 0.03 * expected.std()


def test_a_failed_capture_falls_back_without_losing_updates(fit_twice):
    def fail_after(function):
        def run_and_fail():
            function()
            raise RuntimeError("unsupported operator")

        return run_and_fail

    task, _ = fit_twice(ManualRegression, capture=fail_after)
    assert task.notes == [f"{EAGER_NOTE}: its capture failed with 'unsupported operator'."]


def test_a_hook_of_every_update_prevents_capture(fit_twice):
    class GradientMonitor(Callback):
        def on_after_backward(self, trainer, task):
            pass

    task, graph_count = fit_twice(ManualRegression, callbacks=[GradientMonitor()])
    assert (task.notes, graph_count) == (
        [f"{EAGER_NOTE}: GradientMonitor.on_after_backward must run at every update."],
        0,
    )


def test_a_copy_of_a_task_has_no_graphs(monkeypatch):
    install_fake_graphs(monkeypatch)
    task = ManualRegression()
    for _ in range(6):
        task.run_captured("forward", task.network, torch.ones(4))
    nn.init.zeros_((copy := deepcopy(task)).network.weight)
    assert torch.equal(copy.run_captured("forward", copy.network, torch.ones(4)), copy.network.bias)
    assert FakeGraph.replay_count == 2


def test_an_overflowing_seed_skips_its_gradient_and_no_other_seed_does():
    weight, scales = torch.ones(2, 3, requires_grad=True), torch.full((2,), 1024.0)
    seed_losses = (weight.half() * torch.tensor([[1.0], [100.0]]).half()).float().sum(1)
    gradient = compute_scaled_gradients(seed_losses, [weight], scales, can_repeat=False)[weight]
    assert (gradient[:, 0].tolist(), scales.tolist()) == ([1, 0], [1024, 256])


@pytest.mark.parametrize(
    ("step", "device", "expected"),
    [
        (lambda module: module.total.sum().item(), "cpu", "on the host"),
        (lambda module: module.total[module.total > 0], "cpu", "boolean mask"),
        (lambda module: module.total.add_(torch.tensor([1.0, 2.0])), "cpu", "copies Python data"),
        (lambda module: random.random(), "cpu", "Python's generator"),
        (lambda module: setattr(module, "total", module.total + 1), "meta", "not updated in place"),
        (lambda module: module.total.add_(next(module.rates)), "meta", "another constant"),
        (lambda module: setattr(module, "count", next(module.rates)), "meta", "Python attribute count"),
        (lambda module: module.total.add_(torch.rand(2).to("meta")), "meta", "on the CPU"),
    ],
)
def test_the_capture_check_names_the_obstacle(step, device, expected):
    module = nn.Module()
    module.total, module.rates = torch.zeros(2, device=device), iter(range(9))
    assert expected in find_capture_obstacle(lambda: step(module), device, module)
