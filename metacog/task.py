"""The base class of every task."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from lightning import Callback
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import graphs, randomness
from .callbacks import create_task_callbacks
from .callbacks.initial_weights import cancel_initial_weights, load_initial_weights
from .cohort import find_finite_seeds, map_members
from .cohort_module import CohortModule
from .components import Cascade, WagerTarget
from .components.layers import preserve_modes, to_full_precision
from .config.hyperparameters import HyperparametersModule
from .errors import RecipeError
from .graph_step import MIN_GRAPH_STEP_COUNT, compute_captured_losses, sum_losses
from .metrics import Undefined, score_trials
from .schedules import StepLoader, count_epochs, has_monitor
from .step import (
    ComponentConfig,
    ComponentHost,
    DistillerFactory,
    FirstOrderOutput,
    StoreFactory,
    WagerFactory,
    apply_cascade,
)

if TYPE_CHECKING:
    from PIL.Image import Image

    from .report.plotting import Plot
    from .storage.results import CellResults

DIVERGED = Undefined("training diverged")
CURVE_POINT_COUNT = 100
VALIDATION_BATCH_COUNT = 4


class Task(HyperparametersModule, CohortModule, ComponentHost):
    """An experiment on one network, which the framework can also run on a cohort of seeds at once.

    A subclass sets `steps` and `network`, passes its `**components` on, and defines `sample_batch`,
    `compute_first_order` and `configure_optimizers`, all for one network. The components then apply by themselves.
    A subclass that applies its own defines `losses`, `test_trials` and `score` instead of the first two methods.

    Args:
        cascade: Settles the module that the task gives to `apply_cascade`, or else the whole network.
        wager: Bets on the first-order output.
        distiller: Keeps the network near its teacher, which `init_from` provides.
        store: Keeps features with their outcomes. What it retrieves is evidence for the wager.
        target: Labels the trials that deserve a high wager; by default those with the signal `correct`.
        init_from: A run directory. Each seed starts from the weights of the same seed there.

    Example:
        >>> class Sign(Task):
        ...     def __init__(self, **components):
        ...         super().__init__(**components)
        ...         self.steps, self.network = 100, torch.nn.Linear(4, 4)
        ...
        ...     def sample_batch(self):
        ...         return torch.randn(32, 4, device=self.device)
        ...
        ...     def compute_first_order(self, network, x):
        ...         y = network(x)
        ...         correct = (y.sign() == x.sign()).all(1)
        ...         return FirstOrderOutput(y, x, y, {"task_loss": (y - x).square().mean()}, {"correct": correct})
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.Adam(self.parameters())
        >>> from metacog.components import SecondOrderWager
        >>> list(Sign(cascade=Cascade(), wager=SecondOrderWager).losses())
        ['task_loss', 'wager_loss']
    """

    headline: ClassVar[tuple[str, ...]] = ()
    """The metrics that a report contrasts and plots; all of them if empty."""

    test_conditions: ClassVar[tuple[str, ...]] = ()
    """The constructor arguments that `lightning test` may change, besides those that base classes list."""

    generates_data: ClassVar[bool] = False
    """Whether a DataLoader for training, validation or testing is refused."""

    has_stages: ClassVar[bool] = False
    """Whether the task snapshots teachers between its own stages, so that a distiller needs no `init_from`."""

    step_unit: ClassVar[str] = "update"
    """The unit of `get_curve_step`."""

    memory_advice: ClassVar[str] = "Make the model or its batches smaller, or lower --cohort."

    steps: int
    """How many optimiser steps training takes."""

    def __init__(
        self,
        *,
        cascade: Cascade | None = None,
        wager: WagerFactory | None = None,
        distiller: DistillerFactory | None = None,
        store: StoreFactory | None = None,
        target: WagerTarget | None = None,
        init_from: str | None = None,
    ) -> None:
        super().__init__()
        if distiller and not (init_from or self.has_stages):
            raise ValueError("distiller: needs a teacher. Set model.init_from to an earlier run's directory.")
        self.component_config = ComponentConfig(cascade, wager, distiller, store, target)
        self.cascade: Cascade | None = None
        self.init_from, self.awaits_initial_weights = init_from, bool(init_from)
        self.register_load_state_dict_post_hook(cancel_initial_weights)
        self.seeds: Sequence[int] | None = None
        """The seeds that `init_from` reads; by default its first ones."""
        self.logs = True
        self.curves: dict[str, dict[int, list[float]]] = {}
        self.trials: dict[str, Tensor] = {}
        self.scores: list[dict[str, float]] = []
        self._test_batches: list[dict[str, Tensor]] = []
        self._settles_whole_network = False
        self._graph_state: object = None

    # Extension points, all written for one network

    def sample_batch(self) -> Any:
        """Draw one batch from torch's generator."""
        raise NotImplementedError(f"{type(self).__name__} must define sample_batch and compute_first_order, or losses.")

    def compute_first_order(self, network: Any, batch: Any) -> FirstOrderOutput:
        """Run `network`, which is the task's own or its teacher, on `batch`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_first_order.")

    def forward(self, inputs: Any) -> Any:
        """What `predict` returns for a batch: by default `network(inputs)`, settled if the cascade settles it whole."""
        network: Any = self.network
        return apply_cascade(self.cascade if self._settles_whole_network else None, network, inputs)

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        """The scalar loss terms of `batch` by name, with every component applied. Training minimises their sum."""
        return self.apply_components(self._run_network(self.network, batch), partial(self._run_network, batch=batch))

    def compute_trials(self, batch: Any) -> dict[str, Tensor]:
        """Columns with a value for each row of `batch`: by default its signals and the wager's."""
        output = self._run_network(self.network, batch)
        columns = {name: signal for name in output.signals if (signal := output.get_signal(name)).dim() == 1}
        if self.wager is None:
            return columns
        return columns | {"deserved": self.compute_deserved(output), "log_odds": self.compute_log_odds(output)}

    def losses(self) -> dict[str, Tensor]:
        """Draw one batch and return its loss terms."""
        return self.compute_losses(self.sample_batch())

    def test_trials(self) -> dict[str, Tensor]:
        """Draw the test set and return columns with a value for each trial."""
        return self.compute_trials(self.sample_batch())

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        """The metrics of one network's `test_trials`."""
        return score_trials(trials)

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        """The task's own figures for a report."""
        return iter(())

    def render_episode(self, max_frames: int) -> list["Image"]:
        """An episode's frames, for `lightning play`."""
        raise RecipeError(f"{type(self).__name__} has no episodes to render.")

    def estimate_memory(self) -> int:
        """A lower bound on the bytes that training one seed takes, so that a job that cannot fit is refused."""
        return 4 * sum(weight.nbytes for weight in self.parameters())  # with gradients and two moments

    def hash_data(self) -> str | None:
        """A hash of any data that the task reads, so that a run is not extended after they have changed."""
        return None

    def get_equivalent_settings(self) -> dict[str, Any]:
        """Changes of arguments that leave the algorithm as it is. Reports name the cells that they make equal."""
        return {}

    def get_curve_step(self) -> int:
        """The progress of training, in the unit `step_unit`."""
        return self.global_step

    def count_batches(self) -> int:
        """How many calls of `training_step` training takes, without gradient accumulation."""
        return self.steps

    def get_graph_key(self) -> Hashable:
        """The phase of training, if the losses depend on `global_step`. Each phase gets a CUDA graph of its own."""
        return None

    def get_resume_state(self) -> dict[str, Any]:
        """What this rank needs to resume exactly, besides weights, optimiser and generators: tensors and plain data."""
        return {}

    def set_resume_state(self, state: dict[str, Any]) -> None:
        """Restore what `get_resume_state` returned."""

    def select_initial_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights that `init_from` loads, by this task's names for them, from those of the earlier task."""
        return weights

    def on_weights_loaded(self, weights: Mapping[str, Any]) -> None:
        """Called once `init_from` has been loaded. `weights` also has the earlier task's own buffers."""

    # Components

    def apply_cascade(self, module: Any, x: Tensor) -> Tensor:
        """`module(x)`, settled by the cascade if there is one."""
        return apply_cascade(self.cascade, module, x)

    def _run_network(self, network: Any, batch: Any) -> FirstOrderOutput:
        if self._settles_whole_network:
            network = partial(apply_cascade, self.cascade, network)
        return self.compute_first_order(network, batch)

    def finish_construction(self) -> None:
        """Build the components, unless the constructor has. One batch gives their sizes and signals."""
        config = self.component_config
        if config.is_built or config == ComponentConfig():
            return
        if not isinstance(getattr(self, "network", None), torch.nn.Module):
            raise TypeError(f"{type(self).__name__} must set `self.network` to a module, to which components apply.")
        self.cascade = config.build_cascade()
        with randomness.use_seed(0), self.use_evaluation_mode():
            cascade_calls: list[Tensor] = []
            with (self.cascade or Cascade()).register_forward_hook(lambda *call: cascade_calls.append(call[-1])):
                output = self.compute_first_order(self.network, batch := self.sample_batch())
            self._settles_whole_network = self.cascade is not None and not cascade_calls
            try:
                self._run_network(self.network, batch)
            except (AttributeError, TypeError) as error:
                raise ValueError(
                    "cascade: cannot settle the whole network, which must be called as `network(x)` and return a "
                    "tensor. Run the module to be settled as `self.apply_cascade(module, x)`."
                ) from error
        self.build_components(config, output.inputs.shape[1], output.features.shape[1], signals=list(output.signals))

    # Lightning's hooks

    def configure_callbacks(self) -> list[Callback]:
        return create_task_callbacks(self.trainer)

    def train_dataloader(self) -> Any:
        epoch_length = -(-self.count_batches() // count_epochs(self.trainer))
        return StepLoader(epoch_length * self.trainer.accumulate_grad_batches)

    def val_dataloader(self) -> Any:
        """A fit with a single epoch is validated only if something monitors it."""
        trainer = self.trainer
        interval = trainer.val_check_interval  # the integer 1 means every batch, and 1.0 once an epoch
        is_periodic = count_epochs(trainer) > 1 or isinstance(interval, int) or interval != 1.0 or has_monitor(trainer)
        return StepLoader(VALIDATION_BATCH_COUNT) if is_periodic or trainer.state.fn != "fit" else iter(())

    def test_dataloader(self) -> Any:
        return StepLoader(1)

    def training_step(self, batch: Any) -> Any:
        if self.steps < MIN_GRAPH_STEP_COUNT or not graphs.supports_graphs(self.device):
            return self.finish_step(self._map_losses(batch))
        if self.seed_count > 1 or type(self).losses is not Task.losses:
            return self.finish_step(*compute_captured_losses(self, None))
        inputs = self.sample_batch() if isinstance(batch, int) else batch  # outside the graph, so it may use the host
        if inputs is not None and all(
            isinstance(leaf, Tensor) and leaf.device == self.device for leaf in tree_leaves(inputs)
        ):
            return self.finish_step(*compute_captured_losses(self, inputs))
        self.note_eager_step(f"its batch holds something other than tensors on {self.device.type}")
        return self.finish_step(self.map_seeds(partial(self.compute_losses, inputs), "compute_losses"))

    def finish_step(self, losses: dict[str, Tensor], seed_losses: Tensor | None = None) -> Tensor:
        """Record the loss terms, of shape `(seed_count,)`, and return the loss. `seed_losses` replaces their sum."""
        if self.global_step % -(-self.steps // CURVE_POINT_COUNT) == 0:
            self.record_curves(losses)
        self.seed_losses = sum_losses(losses) if seed_losses is None else seed_losses
        return self.seed_losses.sum()  # each seed's gradient is that of its own loss

    def validation_step(self, batch: Any, batch_index: int) -> None:
        """Logs `val_loss`. A generated batch is the same at every validation, and leaves training's draws alone."""
        with randomness.use_seed(batch_index, self.device):
            losses = sum_losses(self._map_losses(batch))
        batch_size = 1 if isinstance(batch, int) else None  # a loader's batches are weighted by their row counts
        self.log("val_loss", losses.nanmean(), prog_bar=True, batch_size=batch_size, sync_dist=self.world_size > 1)

    def test_step(self, batch: Any) -> None:
        if not isinstance(batch, int):
            self._test_batches.append(self.map_seeds(partial(self.compute_trials, batch), "compute_trials"))

    def on_test_epoch_end(self) -> None:
        batches, self._test_batches = self._test_batches, []
        if batches:
            self._score_seeds(self.gather_test_batches(batches))
        else:
            self.evaluate()
        if self.logs:
            scores = {name: torch.tensor([seed.get(name, np.nan) for seed in self.scores]) for name in self.scores[0]}
            self.log_dict({name: values.float().nanmean() for name, values in scores.items()})

    def predict_step(self, batch: Any) -> Any:
        """`forward` on a batch of inputs, or on the first item of an `(inputs, labels)` batch."""
        predict = partial(self, batch[0] if isinstance(batch, list | tuple) else batch)
        return predict() if self.seed_count == 1 else map_members(self, predict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {self.CHECKPOINT_HYPER_PARAMS_KEY: self.serialize_arguments(), "seed_count": self.seed_count}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None and self.seed_count < checkpoint.get("seed_count", 1):
            self.stack([self] + [deepcopy(self) for _ in range(1, checkpoint["seed_count"])])

    # Training and testing

    def check_loader(self, overridden: str) -> None:
        """Refuse a loader's batch if the task generates its own data, as it does if it overrides `overridden`."""
        if self.generates_data or getattr(type(self), overridden) is not getattr(Task, overridden):
            raise ValueError(f"dataloaders: {type(self).__name__} generates its own data, and would ignore a loader.")

    def _map_losses(self, batch: Any) -> dict[str, Tensor]:
        if isinstance(batch, int):
            return self.map_seeds(self.losses, "losses")
        return self.map_seeds(partial(self.compute_losses, batch), "compute_losses")

    def record_curves(self, values: Mapping[str, Tensor]) -> None:
        """Add a point to each named curve, from values of shape `(seed_count,)`. Loggers get the cohort's mean."""
        for name, value in values.items():
            if value.dim() != 1:
                raise ValueError(f"{name} must be one number, and has the shape {list(value.shape[1:])}.")
            self.curves.setdefault(name, {})[self.get_curve_step()] = value.tolist()
        if self.logs:
            means = {name: value.detach().nanmean() for name, value in values.items()}
            self.log_dict(means, prog_bar=True, logger=False)  # a logger would get these again at every later step
            for logger in self.loggers:
                logger.log_metrics({name: float(mean) for name, mean in means.items()}, self.global_step)

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Evaluation mode without gradients. Each module's mode is restored afterwards."""
        with preserve_modes(self), torch.no_grad():
            self.eval()
            yield

    def evaluate(self) -> list[dict[str, float]]:
        """Test on fresh trials and return each seed's metrics. They stay in `trials` and `scores`."""
        if self.awaits_initial_weights:
            load_initial_weights(self)
        is_converted = self._trainer is not None and self.dtype != torch.float32  # as by `precision="64-true"`
        with (
            self.use_evaluation_mode(),
            self.trainer.precision_plugin.forward_context() if is_converted else nullcontext(),
        ):
            return self._score_seeds(self.map_test_trials())

    def map_test_trials(self) -> dict[str, Tensor]:
        """Every seed's `test_trials`, with a leading seed dimension."""
        return self.map_seeds(self.test_trials, "test_trials")

    def _score_seeds(self, trials: dict[str, Tensor]) -> list[dict[str, float]]:
        self.trials = {name: to_full_precision(column).cpu() for name, column in trials.items()}
        columns = {name: column.numpy() for name, column in self.trials.items()}
        self.scores = []
        for index, has_diverged in enumerate(self.find_diverged_seeds()):
            scores = self.score({name: column[index] for name, column in columns.items()})
            self.scores.append(dict.fromkeys(scores, DIVERGED) if has_diverged else scores)
        return self.scores

    def find_diverged_seeds(self) -> list[bool]:
        """For each seed, whether a weight or a wager is not finite. Any other trial column may hold NaN."""
        wagers = [column for name, column in self.trials.items() if name.endswith("log_odds")]
        finite = find_finite_seeds(self.parameters(), self.seed_count) & find_finite_seeds(wagers, self.seed_count)
        return (~finite).tolist()
