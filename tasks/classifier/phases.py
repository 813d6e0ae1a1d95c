"""The classifier's two phases under Lightning: first the network is trained, and then its wager."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.nn import functional as F

from metacog import randomness
from metacog.callbacks.initial_weights import load_initial_weights
from metacog.components.layers import preserve_modes, to_full_precision
from metacog.schedules import StepLoader, attach_schedule, compute_cosine_factor, has_callback

from .baselines import DistanceBaselines, Temperature
from .data import Examples
from .evidence import Evidence
from .fitted import FittedModule, pool_rows
from .loaders import LoaderSetup
from .network import SingleRowPadding, enable_training, extract_features, uses_batch_statistics
from .split import Share, SplitTask

VALIDATION_BATCH_COUNT, TEMPERATURE_BATCH_COUNT = 8, 64
MAX_FITTED_ROW_COUNT = 10_000
MIN_WAGER_PROGRESS = 0.1  # with less of its updates, a wager counts as untrained


class TwoPhaseTask(SplitTask):
    """Trains `network` on the train share for `updates` steps, and then the wager on the held-out share.

    Attributes:
        pending_updates: How many of its updates the wager has not had, because training has stopped or is under way.
        batch_counts: How many batches the network and the wager have read. Resuming continues from there.
        evidence, baselines, temperature: Are fitted between the phases, once the network no longer changes.
    """

    evidence: Evidence
    updates: int
    learning_rate: float
    wager_learning_rate: float

    def __init__(self, **components: Any) -> None:
        super().__init__(**components)
        self.pending_updates, self.is_loaded = 0, False
        self.temperature, self.baselines = Temperature(), DistanceBaselines()
        self.batch_counts = [0, 0]
        self.tests_own_share = False
        self._forces_wager = False

    @property
    def trains_wager(self) -> bool:
        return self.wager is not None and (self._forces_wager or self.global_step >= self.updates)

    @property
    def has_trained_wager(self) -> bool:
        return self.wager is not None and self.pending_updates <= (1 - MIN_WAGER_PROGRESS) * (self.steps - self.updates)

    @property
    def has_weights(self) -> bool:
        """Whether training has begun, or weights were loaded."""
        return bool(self.curves or self.is_loaded)

    @contextmanager
    def force_wager_phase(self) -> Iterator[None]:
        self._forces_wager = True
        try:
            yield
        finally:
            self._forces_wager = False

    def pad_single_rows(self, network: nn.Module) -> nn.Module:
        """`network` as a module that can be evaluated on any number of rows."""
        return SingleRowPadding(network, self.example_inputs) if uses_batch_statistics(network) else network

    def compute_logits(self, inputs: Tensor) -> Tensor:
        return to_full_precision(self.pad_single_rows(self.network)(inputs))

    def sample_batch(self) -> Examples:
        """The next batch of the current phase's share."""
        share = Share.HELD_OUT if self.trains_wager else Share.TRAIN
        self.batch_counts[share] += 1
        return self.read_batch(share, self.batch_counts[share] - 1)

    def sample_held_out(self, batch_count: int) -> Iterator[Examples]:
        """The first `batch_count` held-out batches, prepared for the network."""
        return (self.prepare_batch(self.read_batch(Share.HELD_OUT, index)) for index in range(batch_count))

    # A DataModule's transfer hooks expect its own batches, and not the integers of a `StepLoader`.

    def _on_before_batch_transfer(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch if isinstance(batch, int) else super()._on_before_batch_transfer(batch, *args, **kwargs)

    def _apply_batch_transfer_handler(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch if isinstance(batch, int) else super()._apply_batch_transfer_handler(batch, *args, **kwargs)

    # Training

    def configure_callbacks(self) -> list[Callback]:
        return ([] if has_callback(self.trainer, LoaderSetup) else [LoaderSetup()]) + super().configure_callbacks()

    def configure_optimizers(self) -> Any:
        def compute_factor(step: int) -> float:
            if step < self.updates or self.wager is None:
                return compute_cosine_factor(step, self.updates)
            factor = compute_cosine_factor(step - self.updates, max(1, self.steps - self.updates))
            return factor * self.wager_learning_rate / self.learning_rate

        optimizer = torch.optim.Adam(self.parameters(), lr=self.learning_rate, fused=True)
        return attach_schedule(self, optimizer, compute_factor)

    def get_graph_key(self) -> bool:
        return self.trains_wager

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.updates:
            enable_training(self.network)
        if not self.global_step:
            self.clear_statistics()

    def training_step(self, batch: Any) -> Any:
        self.pending_updates = max(0, self.steps - max(self.global_step + 1, self.updates))
        if self.trains_wager:
            self.fit_statistics()
        elif self.temperature.is_fitted:  # by a test or a checkpoint, for weights that now change
            self.clear_statistics()
        return super().training_step(batch)

    def on_train_end(self) -> None:
        """`EarlyStopping` ends the network's phase, and does not deprive the wager of its own."""
        callbacks = vars(self.trainer)["callbacks"]
        if self.global_step >= self.updates:
            self.fit_statistics()
        has_stopped = any(isinstance(item, EarlyStopping) and item.stopping_reason.value for item in callbacks)
        if has_stopped and self.trainer.should_stop and self.pending_updates:
            with self.trainer.precision_plugin.forward_context():
                self.fit_wager()
            self.add_note(f"EarlyStopping acted at step {self.global_step:,}. The wager then had all of its updates.")

    def on_fit_end(self) -> None:
        self.close_iterators()

    def fit_wager(self) -> None:
        """Give the wager its `pending_updates`, as after loading a checkpoint from the network's phase."""
        if not self.has_weights:
            raise ValueError("fit_wager: continues a training, and this task has had none. Call `Trainer.fit`.")
        if self.wager is None or not (step_count := self.pending_updates):
            return
        self.fit_statistics()
        optimizer = torch.optim.Adam(self.wager.parameters(), lr=self.wager_learning_rate)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        with preserve_modes(self), self.force_wager_phase(), torch.enable_grad():
            self.train()
            for _ in range(step_count):
                optimizer.zero_grad()
                self.map_seeds(self.losses, "losses")["wager_loss"].sum().backward()
                optimizer.step()
                scheduler.step()
                torch.clear_autocast_cache()  # it holds the weights as they were before the step
        self.close_iterators()
        self.pending_updates = 0

    # Statistics of the trained network

    def fit_statistics(self) -> None:
        """Fit the evidence and the baselines for each seed, unless they are fitted. The generators do not advance."""
        if self.baselines.is_fitted or self.source is None:
            return
        self.fit_temperatures()
        sizes: list[int] = []

        def pool_views(*views: Tensor) -> tuple[Tensor, ...]:
            sizes[:] = sizes or [pool_rows(view).shape[1] for view in views]  # batches may differ in length
            return tuple(map(pool_rows, views, sizes))

        inputs, features, labels = self.collect_columns(pool_views, MAX_FITTED_ROW_COUNT)
        if self.evidence.needs_examples:
            self.evidence.input_model.fit_seeds(inputs, labels, class_count=self.logit_count)
            self.evidence.feature_model.fit_seeds(features, labels, class_count=self.logit_count)
        if (memory := self.evidence.memory) is not None:
            memory.fit_seeds(
                *self.collect_columns(lambda *views: [self.evidence.compute_keys(*views)], memory.capacity)
            )
        self.baselines.fit_seeds(features, labels, class_count=self.logit_count)

    def collect_columns(self, describe: Callable[[Tensor, Tensor], Any], max_row_count: int) -> list[Tensor]:
        """`describe(inputs, features)` and the labels of training examples, each `(seed_count, row_count, ...)`."""

        def compute_columns() -> dict[str, Tensor]:
            batches, row_count, network = [], 0, self.pad_single_rows(self.network)
            share = Share.TRAIN if self.has_train_share else Share.HELD_OUT
            for inputs, labels in map(self.prepare_batch, self.iter_share(share, max_row_count)):
                batches.append([*describe(inputs, extract_features(network, inputs)[1]), labels])
                if (row_count := row_count + len(labels)) >= max_row_count:
                    break
            return {str(i): torch.cat(column)[:max_row_count] for i, column in enumerate(zip(*batches, strict=True))}

        with self.use_evaluation_mode(), randomness.use_seed(0, self.device):
            return list(self.map_seeds(compute_columns, "collect_columns").values())

    def fit_temperatures(self) -> None:
        """Fit each seed's `temperature` on its held-out share."""

        def compute_columns() -> dict[str, Tensor]:
            batches = self.sample_held_out(TEMPERATURE_BATCH_COUNT)
            columns = zip(*((self.compute_logits(inputs), labels) for inputs, labels in batches), strict=True)
            return dict(zip(("logits", "labels"), map(torch.cat, columns), strict=True))

        with self.use_evaluation_mode(), randomness.use_seed(0, self.device):
            self.temperature.fit_seeds(*self.map_seeds(compute_columns, "temperature").values())

    def clear_statistics(self) -> None:
        for module in self.modules():
            if isinstance(module, FittedModule):
                module.set_tensors({})

    # Validation and testing

    def val_dataloader(self) -> Any:
        loader = super().val_dataloader()
        return StepLoader(1) if isinstance(loader, StepLoader) else loader

    def validation_step(self, batch: Any, batch_index: int) -> None:
        """Logs `val_accuracy`, and `val_loss`: the network's cross-entropy plus the wager's, on held-out examples.

        An untrained wager counts as an even bet, so `val_loss` follows the network first and the wager afterwards.
        """

        def compute_metrics() -> dict[str, Tensor]:
            is_own = isinstance(batch, int)
            batches = self.sample_held_out(VALIDATION_BATCH_COUNT) if is_own else [self.prepare_batch(batch)]
            loss, accuracy = torch.stack(list(map(self.compute_validation_metrics, batches))).mean(0)
            return {"val_loss": loss, "val_accuracy": accuracy}

        with randomness.use_seed(batch_index, self.device):
            metrics = {name: value.nanmean() for name, value in self.map_seeds(compute_metrics, "validation").items()}
        row_count = 1 if isinstance(batch, int) else len(batch[1])
        self.log_dict(metrics, prog_bar=True, batch_size=row_count, sync_dist=self.world_size > 1)

    def compute_validation_metrics(self, batch: Examples) -> Tensor:
        """Shape `(2,)`: the loss and the bare network's accuracy."""
        logits = self.compute_logits(batch.inputs)
        loss = F.cross_entropy(logits, batch.labels)
        if self.has_trained_wager and (self.baselines.is_fitted or not self.evidence.needs_examples):
            with self.force_wager_phase():
                loss = loss + self.apply_components(self.compute_first_order(self.network, batch))["wager_loss"]
        elif self.wager is not None:
            loss = loss + math.log(2)
        return torch.stack([loss, (logits.argmax(1) == batch.labels).to(loss).mean()])

    def evaluate(self) -> list[dict[str, float]]:
        self.check_split()
        if self.awaits_initial_weights:
            load_initial_weights(self)
        self.fit_statistics()
        return super().evaluate()

    def test_step(self, batch: Any) -> None:
        if not (isinstance(batch, int) or self.tests_own_share):
            self.fit_statistics()
            super().test_step(batch)

    # Checkpoints

    def get_resume_state(self) -> dict[str, Any]:
        return {"batch_counts": list(self.batch_counts)}

    def set_resume_state(self, state: dict[str, Any]) -> None:
        self.batch_counts = list(state.get("batch_counts", (0, 0)))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """After a fit on a loader, also save what loading needs without it: the inputs' shape and the temperature."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["phases"] = {name: getattr(self, name) for name in ("updates", "steps", "pending_updates")}
        if self.is_loader_fit and (inputs := self.example_inputs) is not None:
            if self.source is not None and not self.temperature.is_fitted:
                self.fit_temperatures()
                checkpoint["state_dict"] |= self.temperature.state_dict(prefix="temperature.")
            inputs = inputs if uses_batch_statistics(self.network) else torch.zeros_like(inputs[:2])
            checkpoint["loader_fit"] = inputs.cpu(), self.logit_count

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "loader_fit" in checkpoint and not self.is_loader_fit:
            self.build_network(*checkpoint["loader_fit"])
            self.source, self.is_loader_fit = None, True
            self.data_error = (
                "data: the loader that the task was trained on is not in its checkpoint. Give the Trainer a loader. "
                "To continue training, call `trainer.fit(task, loader, ckpt_path=PATH)`."
            )
        phases = checkpoint.get("phases", {})
        self.pending_updates = phases.get("pending_updates", 0)
        if phases and not (self._trainer and self.trainer.state.fn == "fit"):
            self.updates, self.steps = phases["updates"], phases["steps"]
        super().on_load_checkpoint(checkpoint)
