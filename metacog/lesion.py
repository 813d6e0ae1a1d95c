"""Damage to one layer of a trained task: silenced units, or added noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from .components.arguments import Probability, Weight
from .config.object_spec import resolve_arguments
from .config.trees import is_null
from .errors import RecipeError, suggest_choice

CHANNELS_FIRST_LAYERS = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)


@dataclass(frozen=True)
class Lesion:
    """A change of one layer's output. It is a forward hook, so the fast paths of `Cascade` do not bypass it.

    Args:
        layer: A submodule's dotted name, as in the task's `named_modules`.
        silence: The share of its units that output zero. Each seed has its own, and a larger share includes them.
        noise: The standard deviation of Gaussian noise, drawn at every call and added to the other units.

    Example:
        >>> network = nn.Sequential(nn.Linear(2, 8))
        >>> _ = Lesion("0", silence=0.25).attach_hook(network, seeds=[0])
        >>> (network(torch.ones(3, 2)) == 0).sum(1)
        tensor([2, 2, 2])
    """

    layer: str
    silence: Probability = 0.0
    noise: Weight = 0.0

    @property
    def is_active(self) -> bool:
        return bool(self.silence or self.noise)

    def find_layer(self, task: nn.Module) -> nn.Module:
        try:
            layer = task.get_submodule(self.layer)
        except AttributeError:
            layer = task
        if layer is task:
            hint = suggest_choice(self.layer, [name for name, _ in task.named_modules() if name], cutoff=0.8)
            raise RecipeError(f"lesion.layer: {type(task).__name__} has no layer {self.layer!r}. {hint}")
        return layer

    def attach_hook(self, task: nn.Module, seeds: Sequence[int]) -> Callable[[], None]:
        """Apply the lesion to `task`, which is one network or a cohort of `seeds`.

        The lesion has generators of its own, so the task draws the same trials as without it.

        Returns:
            A function that raises `RecipeError` unless the layer has been called since.
        """
        layer, layer_hash, is_called = self.find_layer(task), crc32(self.layer.encode()), False
        is_channels_first = has_channels_first(task, layer)
        generator = torch.Generator().manual_seed(layer_hash + 1 + seeds[0])
        task.register_buffer("lesion_index", torch.arange(len(seeds)).squeeze(0), persistent=False)  # mapped by vmap

        @cache
        def draw_masks(unit_count: int) -> np.ndarray:
            if not (silenced_count := round(self.silence * unit_count)):
                raise RecipeError(f"lesion.silence: {self.silence} is none of {self.layer}'s {unit_count} unit(s).")
            ranks = [np.random.default_rng([layer_hash, seed]).permutation(unit_count) for seed in seeds]
            return np.stack(ranks) < silenced_count

        def apply_lesion(module: nn.Module, inputs: Any, output: Any) -> Any:
            nonlocal is_called
            is_called = True
            if type(output) is tuple and output:  # of a recurrent or an attention layer
                return apply_lesion(module, inputs, output[0]), *output[1:]
            if not (isinstance(output, Tensor) and output.is_floating_point()):
                raise RecipeError(f"lesion.layer: {self.layer} does not return floats. Name one of its own layers.")
            if self.noise:
                output = output + self.noise * torch.randn(output.shape, generator=generator).to(output)
            if not self.silence:
                return output
            if output.dim() < 2:
                raise RecipeError(f"lesion.silence: {self.layer} returns one value a row. Name one of its own layers.")
            axis = 1 if is_channels_first else -1
            masks = torch.as_tensor(draw_masks(output.shape[axis]), device=output.device)
            mask = masks.index_select(0, task.get_buffer("lesion_index")[None])[0]
            return output.masked_fill(mask.view(-1, *[1] * (output.dim() - 2) * is_channels_first), 0)

        def check_called() -> None:
            if not is_called:
                raise RecipeError(
                    f"lesion.layer: the test never calls {self.layer} as a module, so a lesion would have no effect. "
                    "Name a layer inside it, or one after it."
                )

        layer.register_forward_hook(apply_lesion, prepend=True)
        return check_called


def has_channels_first(task: nn.Module, layer: nn.Module) -> bool:
    """Whether the units of `layer` are channels, judging by the last layer with weights that is in it or before it."""
    modules = list(task.modules())
    candidates = [*modules[: modules.index(layer)], *layer.modules()]
    weighted = [module for module in candidates if list(module.parameters(recurse=False))]
    return bool(weighted) and isinstance(weighted[-1], CHANNELS_FIRST_LAYERS)


def resolve_lesion(given: Any) -> Lesion | None:
    """The lesion that the key `lesion` describes. A string names the layer, and merges as a `class_path` does."""
    if is_null(given):
        return None
    tree = dict(given) if isinstance(given, dict) else {"layer": given}
    if "class_path" in tree:
        tree["layer"] = tree.pop("class_path")
    return resolve_arguments(Lesion, tree, "lesion").build()
