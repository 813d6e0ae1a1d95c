"""A LightningModule whose updates can be replayed as CUDA graphs."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from . import graphs

UPDATE_HOOKS = "on_before_backward", "on_after_backward", "on_before_optimizer_step"
EAGER_NOTE = "A step runs eagerly and not as a CUDA graph, which affects only its speed"


class GraphCache(dict[Hashable, graphs.StepGraph]):
    """Graphs by key. A copy is empty, since a graph refers to the memory of the original's tensors."""

    def __reduce__(self) -> Any:
        return GraphCache, ()


def make_capturable(optimizer: Optimizer, device: torch.device) -> None:
    """Move the learning rates and step counts to `device`. `state_dict` still returns floats for the rates."""
    for group in optimizer.param_groups:
        if not (isinstance(group["lr"], Tensor) and group["lr"].device == device and group["capturable"]):
            group |= {"lr": torch.full((), float(group["lr"]), dtype=torch.float32, device=device), "capturable": True}
            for state in (optimizer.state.get(weight, {}) for weight in group["params"]):
                state |= {name: value.to(device) for name, value in state.items() if isinstance(value, Tensor)}
    if make_portable not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(make_portable)
        vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True  # the first calls are eager by design


def make_portable(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for group in state["param_groups"]:
        group |= {"lr": float(group["lr"]), "capturable": False}


class GraphModule(LightningModule):
    """Keeps a CUDA graph for each key of `run_captured`, and Lightning's step count in line with their replays."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        """What a reader of the results must know, such as that training stopped early. Reports show them."""
        self._graphs = GraphCache()
        self._update_counts: dict[Hashable, int] = {}
        self._needs_wrappers = True

    def run_captured(self, key: Hashable, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Return `function(*tensors)`, a pytree of tensors. On a CUDA GPU, a graph replaces the fifth call and later.

        A replay runs no Python, and its results are detached. If `function` cannot be captured, it runs eagerly and
        `notes` gives the cause.

        Args:
            key: Identifies `function` with every Python value that it depends on, such as the phase of training.
            function: Updates its state in place, and reads no tensor on the host. Under manual optimisation it may
                make several updates, each of which starts with `zero_grad`; a replay advances `global_step` by as
                many. Learning rates are set outside it, as by `StepSchedule.update_rates`.
            *tensors: Inputs, which are copied into static tensors.
        """
        if not graphs.supports_graphs(self.device):
            return function(*tensors)
        is_manual = self._trainer is not None and self.trainer.training and not self.automatic_optimization
        if (graph := self._graphs.get(key)) is None:
            graph = self._graphs[key] = graphs.StepGraph(self.device)
            graph.obstacle = self._find_setup_obstacle(is_manual)
        if is_manual and not graph.obstacle:
            result = self._run_updates(key, function, *tensors)
        else:
            result = graph.run(function, *tensors, module=self)
        if graph.obstacle:
            self.note_eager_step(graph.obstacle)
        return result

    def add_note(self, note: str) -> None:
        """Append `note` to `notes`, unless it is there."""
        if note not in self.notes:
            self.notes.append(note)

    def note_eager_step(self, cause: str) -> None:
        """Add `cause` to `notes`, unless they already say that a step is not captured."""
        if not any(note.startswith(EAGER_NOTE) for note in self.notes):
            self.notes.append(f"{EAGER_NOTE}: {cause}.")

    def release_graphs(self, key: Hashable = None) -> None:
        """Free the graph of `key`, or by default every graph."""
        for name in list(self._graphs) if key is None else [key]:
            self._graphs.pop(name, None)

    def update_weights(self, loss: Tensor) -> None:
        """One update by manual optimisation. Lightning's wrappers, which can take a sixth of it, run only if needed."""
        if self._needs_wrappers:
            self.optimizers().zero_grad()  # type: ignore[union-attr]
            self.manual_backward(loss)
            self.optimizers().step()  # type: ignore[union-attr]
            return
        (optimizer,) = self.trainer.optimizers
        optimizer.zero_grad()
        self.backward(loss)
        optimizer.step()
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(1)

    def on_train_start(self) -> None:
        self._needs_wrappers = self._find_setup_obstacle(is_manual=True) is not None

    def _run_updates(self, key: Hashable, function: Callable[..., Any], *tensors: Tensor) -> Any:
        progress = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        graph, start = self._graphs[key], progress.total.completed

        def run_counted(*inputs: Tensor) -> Any:
            if graph.obstacle:  # a capture has just failed, after steps that had no effect
                progress.increment_by(start - progress.total.completed)
                self.zero_grad()
            result = function(*inputs)
            self._update_counts[key] = progress.total.completed - start
            return result

        for optimizer in self.trainer.optimizers:
            make_capturable(optimizer, self.device)
        result = graph.run(run_counted, *tensors, module=self)
        progress.increment_by(start + self._update_counts[key] - progress.total.completed)
        return result

    def _find_setup_obstacle(self, is_manual: bool) -> str | None:
        if self._trainer is not None and self.trainer.training and self.trainer.world_size > 1:
            return "DDP shares it among several devices"
        if is_manual:
            for owner in (self, *vars(self.trainer)["callbacks"]):
                for hook in UPDATE_HOOKS:
                    if is_overridden(hook, owner, LightningModule if owner is self else Callback):
                        return f"{type(owner).__name__}.{hook} must run at every update"
            for optimizer in self.trainer.optimizers:
                if "capturable" not in optimizer.defaults:
                    return f"{type(optimizer).__name__} has no capturable mode"
        return None
