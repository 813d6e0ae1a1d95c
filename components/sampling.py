"""Monte Carlo dropout: forward passes with dropout active, which leave a module's statistics unchanged."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .fast_paths import is_deterministic
from .layers import preserve_modes

DROPOUT_FUNCTIONS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout

Tensors = dict[str, Tensor | None]


class ForcedDropout(TorchFunctionMode):
    """Calls every function in `DROPOUT_FUNCTIONS` with `training=True`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}) | ({"training": True} if function in DROPOUT_FUNCTIONS else {}))


@contextmanager
def isolate_tensors(tensors: Tensors) -> Iterator[Tensors]:
    """Replace a module's own buffers or parameters with clones, and restore them on exit. Yields the originals."""
    originals = dict(tensors)
    tensors.update(tree_map_only(Tensor, Tensor.clone, originals))
    try:
        yield originals
    finally:
        tensors.update(originals)


def are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    """Compares the underlying tensors, since a tensor that `vmap` has batched cannot be converted to a bool."""
    if first is None or second is None:
        return first is second
    first, second = torch.func.debug_unwrap(first), torch.func.debug_unwrap(second)
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())  # NaN equals NaN


def has_statistics(module: nn.Module) -> bool:
    """Whether the module has tensors of its own that no optimiser trains: buffers or frozen parameters."""
    weights = module.parameters(recurse=False)
    has_frozen_weight = any(isinstance(weight, nn.Parameter) and not weight.requires_grad for weight in weights)
    return bool(module._buffers) or (has_frozen_weight and not is_deterministic(module))


def updates_state(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether the call changes a buffer or parameter. These, the arguments, attributes and generators are preserved."""
    attributes, gpus = (
        dict(vars(module)),
        {tensor.device for tensor in (*module.buffers(), *module.parameters()) if tensor.is_cuda},
    )
    submodules = [submodule for submodule in module.modules() if not isinstance(submodule, torch.jit.ScriptModule)]
    states: list[Any] = [state for submodule in submodules for state in (submodule._buffers, submodule._parameters)]
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.no_grad(), ExitStack() as cleanup:
        cleanup.callback(vars(module).update, attributes)
        originals = [cleanup.enter_context(isolate_tensors(state)) for state in states]
        try:
            module(*args, **kwargs)
        except (RuntimeError, ValueError):  # statistics of one row, or a batched update of an unbatched buffer
            return True
        return not all(
            are_equal(before[name], after[name])
            for before, after in zip(originals, states, strict=True)
            for name in before
        )


def guard_statistics(module: nn.Module, cleanup: ExitStack) -> None:
    """If the module's first call would update its state, run it in evaluation mode and under `ForcedDropout`."""
    is_probed, modes = False, []

    def enter_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal is_probed
        if not is_probed:
            is_probed = True
            module.training = not updates_state(module, args, kwargs)
        if not module.training:
            modes.append(ForcedDropout().__enter__())

    def exit_call(*_: Any) -> None:
        if modes:
            modes.pop().__exit__(None, None, None)

    cleanup.enter_context(isolate_tensors(module._buffers))  # for updates in any other call, or in another method
    cleanup.enter_context(module.register_forward_pre_hook(enter_call, prepend=True, with_kwargs=True))
    cleanup.enter_context(module.register_forward_hook(exit_call, always_call=True))


@contextmanager
def dropping(module: nn.Module) -> Iterator[None]:
    """A context in which dropout and noise are active, as in training, so that each tick of a cascade differs.

    A layer that would update its statistics, such as BatchNorm, runs in evaluation mode instead, though any `F.dropout`
    in it stays active. No buffer changes, and every submodule's mode is restored on exit.

    Args:
        module: The network to sample from.

    Example:
        >>> network, x = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout()).eval(), torch.randn(4, 64)
        >>> with dropping(network):
        ...     torch.equal(network(x), network(x))
        False
        >>> int(network[0].num_batches_tracked)
        0
    """
    with preserve_modes(module), ExitStack() as cleanup:
        for submodule in module.train().modules():
            if not (submodule.training and has_statistics(submodule)):
                continue
            if isinstance(submodule, _NormBase | torch.jit.ScriptModule):  # TorchScript accepts no hooks
                submodule.training = False
            else:
                guard_statistics(submodule, cleanup)
        yield
