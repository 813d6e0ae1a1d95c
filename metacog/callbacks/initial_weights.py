"""`model.init_from`: starting from an earlier run's weights."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from metacog.components import SecondOrderWager, TeacherDistiller
from metacog.errors import RecipeError
from metacog.randomness import GeneratorFactory
from metacog.step import ComponentHost
from metacog.storage.weights import read_source_weights


def iter_transferable(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each group of tensors that is loaded as a whole, by its path: a wager, or a module's own weights.

    Teachers, generators, stored memories and the task's own buffers are not transferred.
    """
    if isinstance(module, SecondOrderWager):
        yield (
            "wager",
            {prefix + name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)},
        )
    elif not isinstance(module, TeacherDistiller | GeneratorFactory):
        buffers = module.named_buffers(recurse=False) if prefix else ()
        saved = [(name, value) for name, value in buffers if name not in module._non_persistent_buffers_set]
        yield "network", {prefix + name: value for name, value in [*module.named_parameters(recurse=False), *saved]}
        for name, child in module.named_children():
            yield from iter_transferable(child, f"{prefix}{name}.")


@torch.no_grad()
def load_initial_weights(task: Any) -> None:
    """Load `task.init_from` for `task.seeds`, and make the result the distillers' teacher.

    Raises:
        RecipeError: If the run lacks a seed, or its network has another architecture.
    """
    states = read_source_weights(task.init_from, task.seeds, task.seed_count, task.serialize_arguments())
    weights = {
        name: torch.stack([state[name] for state in states]) if task.seed_count > 1 else value
        for name, value in states[0].items()
        if isinstance(value, Tensor)
    }
    weights = task.select_initial_weights(weights)
    loaded: dict[str, Tensor] = {}
    skipped = []
    for kind, tensors in iter_transferable(task):
        mismatched = [name for name, value in tensors.items() if name in weights and weights[name].shape != value.shape]
        if mismatched and kind == "network":
            name, start = mismatched[0], int(task.seed_count > 1)
            raise RecipeError(
                f"model.init_from: {name} has the shape {list(weights[name].shape[start:])} in {task.init_from}, "
                f"and {list(tensors[name].shape[start:])} here."
            )
        loaded |= {name: value for name, value in tensors.items() if name in weights and not mismatched}
        skipped += [name for name in tensors if name not in loaded]
    if not any("wager" not in name for name in loaded):
        raise RecipeError(f"model.init_from: {task.init_from} has none of the weights of {type(task).__name__}.")
    for name, tensor in loaded.items():
        tensor.copy_(weights[name])
    if skipped:
        task.notes.append(f"init_from has no matching weights for {', '.join(skipped[:4])}, which start untrained.")
    task.awaits_initial_weights = False
    task.on_weights_loaded(weights)
    for path, host in task.named_modules():
        if isinstance(host, ComponentHost) and host.distillers:
            host.snapshot_teachers()
            if any(name.startswith(f"{path}.wager.".lstrip(".")) for name in skipped):
                host.distillers[1].has_teacher.fill_(False)


def cancel_initial_weights(task: Any, incompatible_keys: object) -> None:
    """A hook of `load_state_dict`: `init_from` must not replace weights that were trained since."""
    task.awaits_initial_weights = False


class InitialWeights(Callback):
    """Loads `init_from` before the task's first use. A checkpoint that is being resumed then replaces it."""

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        if task.awaits_initial_weights:
            load_initial_weights(task)
