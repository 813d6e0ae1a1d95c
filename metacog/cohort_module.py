"""A LightningModule that trains one seed, or a cohort of independent seeds."""

from collections.abc import Callable, Sequence, Sized
from contextlib import nullcontext
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DistributedSampler

from .capture_check import report_obstacle
from .cohort import VmapError, clip_gradient_norms, forbid_global_rng, map_members, stack_members
from .components import EpisodicStore
from .graph_module import GraphModule
from .graphs import requires_static_code
from .loss_scaling import INITIAL_SCALE, compute_scaled_gradients, grow_scales


class CohortModule(GraphModule):
    """Keeps a cohort's seeds apart: each has its own weights, batches, gradient norm and loss scale."""

    cohort: ClassVar[int] = 1
    """How many seeds a job trains together, unless the recipe sets `cohort`."""

    supports_vmap: ClassVar[bool] = True
    """Whether seeds can be trained together."""

    supports_ddp: ClassVar[bool] = False
    """Whether several devices share the training of one seed. If not, each device takes jobs of its own."""

    requires_float32: ClassVar[bool] = False
    """Whether a Trainer's `precision` is refused if it converts the weights, as `64-true` does."""

    def __init__(self) -> None:
        super().__init__()
        self.seed_count = 1
        self.loss_scales: Tensor | None = None
        self.seed_losses: Tensor | None = None

    @classmethod
    def stack(cls, tasks: Sequence[Self]) -> Self:
        """Join tasks into one that trains them side by side. A single task is returned as it is.

        Example:
            >>> from metacog.tasks import Blindsight
            >>> Blindsight.stack([Blindsight(), Blindsight()]).first_order.encoder.weight.shape
            torch.Size([2, 40, 100])
        """
        if len(tasks) > 1 and not tasks[0].can_stack:
            raise VmapError(f"{tasks[0].describe_stacking_obstacle()}, so its seeds must be trained one at a time.")
        task = stack_members(tasks) if len(tasks) > 1 else tasks[0]
        task.seed_count = len(tasks)
        return task

    @property
    def can_stack(self) -> bool:
        """Whether this instance can join a cohort. By default one with an `EpisodicStore` cannot."""
        return self.supports_vmap and not self.has_store

    def describe_stacking_obstacle(self) -> str:
        """Why `can_stack` is false."""
        cause = "has an EpisodicStore" if self.supports_vmap and self.has_store else "does not support vmap"
        return f"{type(self).__name__} {cause}"

    @property
    def steps_on_host(self) -> bool:
        """Whether each seed needs its own work on the CPU at every step, so that a GPU does not choose a cohort."""
        return False

    @property
    def has_store(self) -> bool:
        """Whether the task has an `EpisodicStore`."""
        return any(isinstance(module, EpisodicStore) for module in self.modules())

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self._trainer else 1

    def map_seeds(self, function: Callable[..., dict[str, Tensor]], name: str, *inputs: Any) -> dict[str, Tensor]:
        """Run the method `name`, written for one network, on every seed. Its tensors gain a leading dimension.

        Each of `inputs` is a pytree of tensors with that dimension, of which `function` gets one seed's slice.
        """

        def run_checked(*seed_inputs: Any) -> dict[str, Tensor]:
            result = function(*seed_inputs)
            if not (isinstance(result, dict) and all(isinstance(value, Tensor) for value in result.values())):
                raise TypeError(f"`{name}` must return a dictionary of tensors by name.")
            return result

        if self.seed_count == 1:
            slices = [x[0] if isinstance(x, Tensor) else tree_map(lambda leaf: leaf[0], x) for x in inputs]
            return {key: value[None] for key, value in run_checked(*slices).items()}
        with forbid_global_rng() if self.global_step else nullcontext():  # the first step's imports may draw
            return map_members(self, run_checked, *inputs)

    def gather_test_batches(self, batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Concatenate all ranks' columns, of shape `(seed_count, row_count)`, without a sampler's padding rows."""
        shards = [{name: torch.cat([batch[name] for batch in batches], dim=1).cpu() for name in batches[0]}]
        row_counts: list[int | None] = [None] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(shards := shards * self.world_size, shards[0])
            if isinstance(sampler := getattr(self.trainer.test_dataloaders, "sampler", None), DistributedSampler):
                indices = range(len(cast(Sized, sampler.dataset)))
                row_counts = [len(indices[rank :: self.world_size]) for rank in range(self.world_size)]
        pairs = list(zip(shards, row_counts, strict=True))
        return {name: torch.cat([shard[name][:, :count] for shard, count in pairs], dim=1) for name in shards[0]}

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's `log`, which cannot keep a tensor from inside `map_seeds`."""
        if self.seed_count > 1 and isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value:
            raise VmapError(
                f"log: {name!r} has a value for each seed of the cohort. Return it as a loss term or a trial column, "
                "or train the seeds one at a time with --cohort 1."
            )
        report_obstacle(f"it logs {name!r}")
        super().log(name, value, *args, **kwargs)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Under `16-mixed`, scale each seed's loss separately."""
        seed_losses, self.seed_losses = self.seed_losses, None
        torch.clear_autocast_cache()  # the step may make another update, after which cached casts would be stale
        if self.trainer.precision != "16-mixed":
            return super().backward(loss, *args, **kwargs)
        if self.seed_count == 1:
            seed_losses = loss.reshape(1)
        elif seed_losses is None:
            raise TypeError("training_step: under 16-mixed, an override in a cohort must set `seed_losses`.")
        else:
            seed_losses = seed_losses / self.trainer.accumulate_grad_batches
        if self.loss_scales is not None:
            grow_scales(self.loss_scales, None if requires_static_code() else self.global_step)
        if gradients := self.compute_scaled_gradients(seed_losses):  # through autograd, for DDP's hooks
            torch.autograd.backward(list(gradients), list(gradients.values()))
        return None

    def compute_scaled_gradients(self, seed_losses: Tensor) -> dict[Tensor, Tensor]:
        """Gradients by parameter under `16-mixed`. The first update always repeats its backward pass on overflow."""
        can_repeat = self.loss_scales is None or not requires_static_code()
        if self.loss_scales is None:
            self.loss_scales = torch.full((self.seed_count,), INITIAL_SCALE)
        self.loss_scales = self.loss_scales.to(seed_losses.device)
        parameters = [weight for weight in self.parameters() if weight.requires_grad]
        return compute_scaled_gradients(seed_losses, parameters, self.loss_scales, can_repeat)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if not gradient_clip_val:
            return
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            clip_gradient_norms(self.parameters(), self.seed_count, gradient_clip_val)
