"""Fast paths to a linear cascade's final activation, for layer types whose behaviour is known."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn

from . import kernels
from .layers import Dropout, Linear, get_constant, is_autocast_enabled, to_full_precision
from .quantile_masks import draw_settled_mask

Layer = Callable[[Tensor], Tensor]

# Exact types, since a subclass may do anything.
DROPOUTS = {Dropout, nn.Dropout}
LINEARS = {Linear, nn.Linear}
ROW_WISE = LINEARS | {nn.ELU, nn.GELU, nn.Identity, nn.LayerNorm, nn.LeakyReLU, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh}
DETERMINISTIC = ROW_WISE | {nn.Conv1d, nn.Conv2d, nn.Flatten}


def get_exact_type(layer: Layer) -> type | None:
    """A layer's type, or None if a hook, a patched `forward` or `inplace` changes its behaviour."""
    if not isinstance(layer, nn.Module) or "forward" in vars(layer) or getattr(layer, "inplace", False):
        return None
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return None if any(hooks) else type(layer)


def flatten_layers(module: Layer) -> list[Layer]:
    if isinstance(module, nn.Sequential) and get_exact_type(module) is nn.Sequential:
        return [layer for child in module for layer in flatten_layers(child)]
    return [module]


def is_deterministic(layer: Layer) -> bool:
    if isinstance(layer, nn.Dropout) and get_exact_type(layer) in DROPOUTS:
        return not layer.training or layer.p == 0
    return get_exact_type(layer) in DETERMINISTIC


def split_deterministic_prefix(module: Layer) -> tuple[list[Layer], list[Layer]]:
    """The leading layers, which give the same output at every tick, and the remaining ones."""
    layers = flatten_layers(module)
    count = next((i for i, layer in enumerate(layers) if not is_deterministic(layer)), len(layers))
    prefix, suffix = layers[:count], layers[count:]
    if suffix and get_exact_type(suffix[0]) not in DROPOUTS:
        suffix.insert(0, torch.clone)  # an unknown layer may overwrite its input, which every tick reads
    return prefix, suffix


def apply_layers(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def apply_prefix(prefix: list[Layer], x: Tensor) -> Tensor:
    """The input of the remaining layers. It keeps a network's own half precision, and not that of autocast."""
    x = apply_layers(prefix, x)
    return to_full_precision(x) if is_autocast_enabled(x.device) else x


@lru_cache(64)
def compute_tick_weights(decay: float, rate: float, tick_count: int, start: str) -> tuple[float, tuple[float, ...]]:
    """A gain and each tick's weight. The settled activation is the gain times the weighted mean of the drives."""
    rates = [1.0 if start == "first" else rate] + [rate] * (tick_count - 1)
    weights = [tick_rate * decay ** (tick_count - tick) for tick, tick_rate in enumerate(rates, start=1)]
    gain = math.fsum(weights)
    return 1.0 if math.isclose(gain, 1, rel_tol=1e-11) else gain, tuple(weight / gain for weight in weights)


def compute_mean_drive(
    prefix: list[Layer], suffix: list[Layer], x: Tensor, weights: tuple[float, ...]
) -> Tensor | None:
    """The weighted mean of the ticks' drives, given the output `x` of `prefix`, or None if no fast path applies."""
    if not suffix:
        return to_full_precision(x).clone()
    if not {get_exact_type(layer) for layer in suffix} <= ROW_WISE | DROPOUTS:
        return None
    if kernels.supports_tensor(x):
        tick_weights = get_constant(weights, x.dtype, x.device)
        follows_relu = bool(prefix) and isinstance(prefix[-1], nn.ReLU)  # units at zero then need no gradient
        match suffix:
            case [nn.Dropout(p=p)] if p < 1:
                needed = x.detach() if follows_relu else x.new_ones(()).expand_as(x)
                return x * kernels.draw_mean_mask(needed, kernels.draw_row_keys(x), p, tick_weights)
            case [nn.Dropout(p=p), nn.Linear(weight=weight, bias=bias) as linear, nn.Sigmoid()] if (
                p < 1 and follows_relu and linear.in_features == x.shape[-1] and kernels.supports_tensor(weight)
            ):
                bias = x.new_zeros(linear.out_features) if bias is None else bias
                keys, needs_grad = kernels.draw_row_keys(x), torch.is_grad_enabled()
                return kernels.run_sigmoid_cascade(x, weight, bias, keys, p, tick_weights, needs_grad)[0]
    elif not x.is_cpu and len(suffix) == 1 and isinstance(suffix[0], nn.Dropout) and suffix[0].p < 1:
        return x * draw_settled_mask(x, suffix[0].p, weights)
    # All ticks as one batch. Summing differences from the first keeps a saturated sigmoid within [0, 1].
    drives = to_full_precision(apply_layers(suffix, x.expand(len(weights), *x.shape)))
    first, tick_weights = drives[0].detach(), get_constant(weights, drives.dtype, drives.device)
    return first + ((drives - first) * tick_weights.view(-1, *[1] * first.dim())).sum(0)
