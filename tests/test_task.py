"""Lightning's contract under a plain Trainer, and the independence of a cohort's seeds."""

from dataclasses import replace
from functools import partial

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging, Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import metacog
from metacog import FirstOrderOutput, Task
from metacog.cohort import VmapError, is_separable
from metacog.components import Cascade, EpisodicStore, SecondOrderWager, StrongStimulus
from metacog.loss_scaling import INITIAL_SCALE
from metacog.tasks import ArtificialGrammar, Blindsight, NBack, SelfModel
from metacog.tasks.perception.ranger import RangerVA


class Copy(Task):
    """Learns to reproduce its input, and names no component."""

    def __init__(self, steps=40, learning_rate=0.05, loss_weight=1.0, **components):
        super().__init__(**components)
        self.steps, self.learning_rate = steps, learning_rate
        self.network, self.loss_weight = nn.Linear(4, 4), nn.Buffer(torch.tensor(loss_weight))

    def sample_batch(self):
        return torch.randn(16, 4)

    def compute_first_order(self, network, inputs):
        outputs = network(inputs).float()
        losses = {"task_loss": self.loss_weight * (outputs - inputs).square().mean()}
        return FirstOrderOutput(outputs, inputs, outputs, losses, {"correct": outputs.argmax(1) == inputs.argmax(1)})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Unscored(Copy):
    def score(self, trials):
        return {}


def test_a_task_without_metrics_gets_a_report(tmp_path):
    (tmp_path / "unscored.yaml").write_text("model: {class_path: test_task.Unscored, init_args: {steps: 2}}")
    results = metacog.run(tmp_path / "unscored.yaml", {"seeds": 2}, tmp_path / "run", workers=1, quiet=True)
    assert results.table.empty
    assert "task_loss" in results.curves


def test_a_val_check_interval_of_one_batch_validates(make_trainer):
    (trainer := make_trainer(val_check_interval=1)).fit(Copy(steps=2))
    assert trainer.callback_metrics["val_loss"] > 0


def test_masked_rows_affect_neither_the_wager_loss_nor_the_store():
    torch.manual_seed(0)
    task, inputs = Copy(wager=partial(SecondOrderWager, dropout=0.0), store=EpisodicStore), torch.randn(8, 4)
    expected = task.apply_components(task.compute_first_order(task.network, inputs[:3]), writes_store=False)
    output = replace(task.compute_first_order(task.network, inputs), mask=torch.arange(8) < 3)
    torch.testing.assert_close(task.apply_components(output)["wager_loss"], expected["wager_loss"])
    assert len(task.evidence_store) == 3


def fit_seeded(trainer, create_task=Copy, **options):
    torch.manual_seed(0)
    trainer.fit(task := create_task(), **options)
    return task


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def make_loader(row_count=64, offset=0.0):
    return DataLoader(torch.randn(row_count, 4, generator=torch.Generator().manual_seed(0)) + offset, batch_size=16)


@pytest.mark.parametrize("max_epochs", [None, -1, 3, 7, 100])
def test_epochs_and_validation_do_not_change_training(make_trainer, max_epochs):
    trainer = make_trainer(max_epochs=max_epochs)
    task = fit_seeded(trainer)
    assert (trainer.global_step, task.notes) == (40, [])
    assert_same_weights(task, fit_seeded(make_trainer()))


def test_resuming_from_an_epochs_checkpoint_is_exact(make_trainer, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = fit_seeded(make_trainer(max_epochs=4, callbacks=checkpoint, enable_checkpointing=True))
    assert_same_weights(fit_seeded(make_trainer(max_epochs=4), ckpt_path=tmp_path / "epoch=1.ckpt"), expected)


def test_early_stopping_and_checkpoints_monitor_val_loss(make_trainer):
    callbacks = [
        EarlyStopping("val_loss", min_delta=0.01, patience=1),
        checkpoint := ModelCheckpoint(monitor="val_loss"),
    ]
    trainer = make_trainer(max_epochs=None, callbacks=callbacks, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="incomplete"):
        task = fit_seeded(trainer, lambda: Copy(steps=1000))
    assert 50 < trainer.global_step < 500
    assert task.notes == [f"Training is incomplete: it stopped after {trainer.global_step} of 1,000 steps."]
    best = Copy.load_from_checkpoint(checkpoint.best_model_path)
    assert best.steps == 1000
    assert make_trainer().validate(best, verbose=False)[0]["val_loss"] == pytest.approx(checkpoint.best_model_score)


def test_a_timer_leaves_a_note(make_trainer):
    with pytest.warns(UserWarning, match="incomplete"):
        assert "of 40 steps" in fit_seeded(make_trainer(callbacks=Timer({"seconds": 0}))).notes[0]


@pytest.mark.parametrize(
    ("interval", "max_epochs", "decay_count"), [("step", 1, 40), ("epoch", 4, 4), ("epoch", None, 20)]
)
def test_schedulers_step_at_their_interval(make_trainer, interval, max_epochs, decay_count):
    class Scheduled(Copy):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := super().configure_optimizers(), 0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    fit_seeded(trainer := make_trainer(max_epochs=max_epochs), Scheduled)
    assert trainer.global_step == 40
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**decay_count)


@pytest.mark.parametrize("create_task", [Copy, lambda: ArtificialGrammar(pretrain_epochs=2), lambda: NBack(updates=3)])
def test_gradient_accumulation_takes_every_step(make_trainer, create_task):
    task = fit_seeded(trainer := make_trainer(accumulate_grad_batches=4), create_task)
    assert (trainer.global_step, trainer.fit_loop.total_batch_idx + 1) == (task.steps, 4 * task.steps)


def test_weight_averaging_needs_epochs(make_trainer):
    with pytest.raises(ValueError, match="Set max_epochs"):
        fit_seeded(make_trainer(callbacks=StochasticWeightAveraging(0.01)))
    task = fit_seeded(make_trainer(callbacks=StochasticWeightAveraging(0.01), max_epochs=10), lambda: Copy(steps=100))
    assert task.evaluate()[0]["accuracy"] > 0.8


def test_weight_averaging_that_was_never_applied_leaves_a_note(make_trainer):
    assert fit_seeded(make_trainer(callbacks=StochasticWeightAveraging(0.01), max_epochs=10)).notes == []
    with pytest.warns(UserWarning, match="40 steps ended after 20 epochs"):
        task = fit_seeded(make_trainer(callbacks=StochasticWeightAveraging(0.01), max_epochs=30))
    assert "StochasticWeightAveraging" in task.notes[0]


@pytest.mark.parametrize("options", [{"max_epochs": None}, {"max_epochs": -1}, {"max_epochs": 3}, {"max_steps": 99}])
def test_estimated_stepping_batches_is_the_number_of_steps(make_trainer, options):
    class Estimating(Copy):
        def configure_optimizers(self):
            self.estimated_steps = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    trainer = make_trainer(**options)
    assert fit_seeded(trainer, Estimating).estimated_steps == trainer.global_step == 40
    assert trainer.max_steps == options.get("max_steps", -1)


def test_val_loss_does_not_depend_on_the_batch_size(make_trainer):
    task, rows = Copy(), make_loader(17).dataset
    batched, whole = (make_trainer().validate(task, DataLoader(rows, size), verbose=False)[0] for size in (16, 17))
    assert batched == pytest.approx(whole)


def test_two_devices_score_every_row_of_a_test_loader_once(make_trainer):
    task, loader = fit_seeded(make_trainer(), partial(Copy, steps=15)), make_loader(101)
    (expected,) = make_trainer().test(task, loader, verbose=False)
    assert 0 < expected["accuracy"] < 1  # so no other count of rows gives it, since 101 is prime
    assert make_trainer(devices=2, strategy="ddp_spawn").test(task, loader, verbose=False) == [expected]


def test_a_task_trained_in_double_precision_is_evaluated_in_it(make_trainer):
    task = fit_seeded(make_trainer(precision="64-true"))
    assert task.network.weight.dtype == torch.float64
    assert task.evaluate()[0]["accuracy"] > 0.5


@pytest.mark.parametrize("task_class", [ArtificialGrammar, Blindsight, NBack, SelfModel])
@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_a_task_that_requires_float32_refuses_other_weights(make_trainer, task_class, precision):
    with pytest.raises(ValueError, match=f"precision: {task_class.__name__} .* {precision}"):
        make_trainer(precision=precision).fit(task_class())


def test_logging_a_value_for_each_seed_is_refused_by_name(make_trainer):
    class Logging(Copy):
        def compute_first_order(self, network, inputs):
            self.log("input_mean", inputs.mean())
            return super().compute_first_order(network, inputs)

    with pytest.raises(VmapError, match="input_mean"):
        make_trainer().fit(Logging.stack([Logging(), Logging()]))


def test_a_datamodules_batches_are_used_in_every_stage(make_trainer):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return make_loader()

        def val_dataloader(self):
            return make_loader(offset=100)

        def test_dataloader(self):
            return make_loader(23)

        predict_dataloader = test_dataloader

    trainer = make_trainer(max_epochs=10)
    task = fit_seeded(trainer, lambda: Copy(wager=SecondOrderWager), datamodule=Data())
    assert trainer.global_step == 40
    assert trainer.callback_metrics["val_loss"] > 10  # generated batches would give less than 1
    assert "wager_accuracy" in trainer.test(task, Data(), verbose=False)[0]
    assert task.trials["correct"].shape == (1, 23)
    torch.testing.assert_close(torch.cat(trainer.predict(task, Data())), task(make_loader(23).dataset))


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize("task_class", [ArtificialGrammar, NBack])
def test_a_task_that_generates_its_data_refuses_a_loader(make_trainer, task_class, stage):
    with pytest.raises(ValueError, match="would ignore a loader"):
        getattr(make_trainer(), stage)(task_class(), make_loader())


def test_a_cohort_refuses_shared_batches_and_predicts_for_each_seed(make_trainer):
    cohort = Copy.stack([Copy(), Copy(), Copy()])
    with pytest.raises(ValueError, match="would share its batches"):
        make_trainer().fit(cohort, make_loader())
    assert make_trainer().predict(cohort, make_loader(16))[0].shape == (3, 16, 4)


def test_a_logger_gets_the_hyperparameters_and_each_value_once(make_trainer, tmp_path):
    logger = CSVLogger(tmp_path, "", "")
    make_trainer(logger=logger, log_every_n_steps=1).fit(ArtificialGrammar(pretrain_epochs=2, cascade=Cascade(ticks=7)))
    assert {"pretrain_epochs: 2", "  ticks: 7"} <= set((tmp_path / "hparams.yaml").read_text().splitlines())
    logged = pd.read_csv(tmp_path / "metrics.csv")
    assert logged.dropna(subset="wager_loss").step.tolist() == [0, 1]
    assert logged.dropna(subset="task_loss").step.tolist() == [0, 1, 2, 3, 4]


def fit_in_half_precision(make_trainer, loss_weights, **options):
    torch.manual_seed(0)
    cohort = Copy.stack([Copy(steps=3, loss_weight=weight) for weight in loss_weights])
    before = cohort.network.weight.detach().clone()
    make_trainer(plugins=MixedPrecision("16-mixed", "cpu"), **options).fit(cohort)
    return cohort, cohort.network.weight.detach() - before


@pytest.mark.filterwarnings("ignore:.*GradScaler")
@pytest.mark.parametrize("accumulate_grad_batches", [1, 2])
def test_each_seed_has_its_own_loss_scale_and_skips_no_step(make_trainer, accumulate_grad_batches):
    options = {"accumulate_grad_batches": accumulate_grad_batches}
    _, expected = fit_in_half_precision(make_trainer, [1.0, 1.0, 1.0], **options)
    cohort, actual = fit_in_half_precision(make_trainer, [1.0, 1e6, 1e-6], **options)
    assert cohort.loss_scales[0] == INITIAL_SCALE > 1000 * cohort.loss_scales[1]
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=2e-3, rtol=0)  # Adam is invariant to the loss's weight
    assert actual[2].abs().mean() > 0.5 * expected[2].abs().mean()  # unscaled, its gradients would underflow


@pytest.mark.parametrize(
    "optimizer_class", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop, RangerVA]
)
def test_elementwise_optimizers_are_separable(optimizer_class):
    assert is_separable(optimizer_class(nn.Linear(2, 2).parameters(), lr=0.1))


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adafactor, torch.optim.LBFGS])
def test_an_optimizer_that_couples_seeds_is_refused_in_a_cohort(make_trainer, optimizer_class):
    class Coupled(Copy):
        def configure_optimizers(self):
            return optimizer_class(self.parameters())

    with pytest.raises(VmapError, match=optimizer_class.__name__):
        make_trainer().fit(Coupled.stack([Coupled(), Coupled()]))


def test_a_cohort_refuses_early_stopping_and_a_store(make_trainer):
    with pytest.raises(VmapError, match="EarlyStopping"):
        make_trainer(callbacks=EarlyStopping("val_loss")).fit(Copy.stack([Copy(), Copy()]))
    with pytest.raises(VmapError, match="EpisodicStore"):
        Blindsight.stack([Blindsight(store=EpisodicStore) for _ in range(2)])


def test_nan_in_an_unscored_column_is_not_divergence():
    class Timed(Copy):
        def test_trials(self):
            return super().test_trials() | {"reaction_time": torch.full((16,), torch.nan)}

    assert 0 <= Timed().evaluate()[0]["accuracy"] <= 1


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"store": EpisodicStore}, "store: .* there is no wager"),
        ({"distiller": nn.Identity}, "distiller: needs a teacher"),
        ({"wager": SecondOrderWager, "target": StrongStimulus()}, "needs 'strong', and Copy offers only correct"),
    ],
)
def test_a_component_that_would_do_nothing_is_refused(components, message):
    with pytest.raises(ValueError, match=message):
        Copy(**components)


def test_an_optimizer_that_omits_the_wager_is_refused(make_trainer):
    class FirstOrderOnly(Copy):
        def configure_optimizers(self):
            return torch.optim.Adam(self.network.parameters())

    with pytest.raises(ValueError, match="the wager would stay untrained"):
        make_trainer().fit(FirstOrderOnly(wager=SecondOrderWager))
