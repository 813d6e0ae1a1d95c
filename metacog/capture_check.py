"""Whether a function can be replayed as a CUDA graph, decided from the operators that it runs on any device.

A graph repeats the same operators with the same constants on the same memory, and runs no Python.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .cohort import serialize_global_generators

DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPYING_OPERATORS = INDEXING_OPERATORS | {"_to_copy", "copy_", "to"}
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

active_trace: ContextVar["Trace | None"] = ContextVar("active_trace", default=None)


def report_obstacle(cause: str) -> None:
    """Mark the call that is being traced, if there is one, as impossible to capture."""
    if trace := active_trace.get():
        trace.obstacles.append(cause)


def describe_attributes(module: nn.Module) -> dict[str, Any]:
    """The Python state that a graph would freeze: each submodule's scalar attributes and its containers' lengths."""
    state: dict[str, Any] = {name: weight.requires_grad for name, weight in module.named_parameters()}
    for path, submodule in module.named_modules():
        for name, value in vars(submodule).items():
            if isinstance(value, int | float | str):
                state[f"{path}.{name}"] = repr(value)  # NaN equals NaN
            elif isinstance(value, list | dict | set) and value:
                state[f"{path}.{name}"] = len(value)
    return state


class Trace(TorchDispatchMode):
    """The operators of one call, with their constants, their shapes and the storages that predate the call."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operators: list[tuple[str, list[Any]]] = []
        self.obstacles: list[str] = []
        self.generators: list[torch.Generator] = []
        self.created: set[StorageWeakRef] = set()  # a weak reference keeps an identity unique, and holds no data
        self.external: set[StorageWeakRef] = set()

    def record_call(self, function: Callable[[], Any], module: nn.Module | None = None) -> Any:
        """Return `function()`. Hooks of `module`, and changes to its Python attributes, are obstacles."""
        generator_states, before = serialize_global_generators(), {} if module is None else describe_attributes(module)
        token = active_trace.set(self)
        try:
            with torch.compiler.set_stance("force_eager"), self:
                result = function()
        finally:
            active_trace.reset(token)
        if serialize_global_generators() != generator_states:
            self.obstacles.append("it draws from NumPy's or Python's generator")
        after = {} if module is None else describe_attributes(module)
        changed = [name.lstrip(".") for name in before | after if before.get(name) != after.get(name)]
        self.obstacles += [f"it changes the Python attribute {name}" for name in changed]
        for submodule in () if module is None else module.modules():
            if any(getattr(submodule, hooks, None) for hooks in MODULE_HOOKS):
                self.obstacles.append(f"{type(submodule).__name__} has a forward or backward hook")
        self.created.clear()
        return result

    def find_obstacle(self, previous: "Trace") -> str | None:
        """Why a graph could not replace this call and the `previous` one, or None if it could."""
        if obstacles := previous.obstacles + self.obstacles:
            return obstacles[0]
        if [name for name, _ in previous.operators] != [name for name, _ in self.operators]:
            return "its sequence of operators changes between calls"
        changed = (
            before[0] for before, after in zip(previous.operators, self.operators, strict=True) if before != after
        )
        name = next(changed, None)
        return name and f"{name} gets another constant or shape at each call, or state that is not updated in place"

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = operator.overloadpacket.__name__, tree_leaves((args, kwargs))
        if name == "lift_fresh" and isinstance(args[0], Tensor):  # `torch.tensor(data)`
            self.created.add(StorageWeakRef(args[0].untyped_storage()))
        self.operators.append((name, [self._describe_argument(value) for value in inputs]))
        result = operator(*args, **(kwargs or {}))
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        storages = {StorageWeakRef(value.untyped_storage()) for value in outputs if torch._C._has_storage(value)}
        self.created |= storages - self.external
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if cause := self._check_operator(name, set(operator.tags), args, tensors, outputs):
            self.obstacles.append(f"{name} {cause}")
        return result

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and self.device.type != "cpu"

    def _describe_argument(self, value: Any) -> Any:
        if isinstance(value, torch.Generator) and value.device.type == "cuda":
            self.generators.append(value)
        if not (isinstance(value, Tensor) and torch._C._has_storage(value)):
            return repr(value) if isinstance(value, int | float | str | torch.dtype) else None
        if self._is_on_host(value):
            return None if value.dim() else repr(value.item())  # a kernel takes a CPU scalar as a constant
        if (storage := StorageWeakRef(value.untyped_storage())) in self.created:
            return value.shape, value.storage_offset()
        self.external.add(storage)
        return value.shape, value.storage_offset(), storage

    def _check_operator(
        self, name: str, tags: set[Any], args: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> str | None:
        on_host = [tensor for tensor in inputs + outputs if self._is_on_host(tensor)]
        if on_host and len(on_host) < len(inputs + outputs) and name in COPYING_OPERATORS:
            return "copies between the CPU and the device"
        if any(tensor.numel() > 1 or torch.Tag.nondeterministic_seeded in tags for tensor in on_host):
            return "uses a tensor on the CPU"
        if name == "lift_fresh" and (args[0].dim() or not args[0].is_cpu):
            return "copies Python data to the device, as torch.tensor does"
        if name in INDEXING_OPERATORS:
            has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            return "takes a boolean mask, whose result has a shape that depends on data" if has_mask else None
        if tags & DATA_DEPENDENT_TAGS and not on_host and name != "one_hot":
            return "reads a tensor's values on the host, as .item() or `if tensor:` does"
        return None


def find_capture_obstacle(
    step: Callable[[], object], device: torch.device | str = "cpu", module: nn.Module | None = None
) -> str | None:
    """Call `step` three times, and return why a CUDA graph could not replay it, or None if one could.

    Args:
        step: A function whose state is all on `device`. Its first call may create state, as an optimiser's does.
        device: Only a device other than the CPU, such as "meta", reveals tensors that were left on the CPU.
        module: A module whose Python attributes `step` must not change.

    Example:
        >>> total = torch.zeros(3)
        >>> find_capture_obstacle(lambda: total.add_(1))
        >>> find_capture_obstacle(lambda: total.sum().item())
        "_local_scalar_dense reads a tensor's values on the host, as .item() or `if tensor:` does"
    """
    step()
    first, second = Trace(torch.device(device)), Trace(torch.device(device))
    first.record_call(step, module)
    second.record_call(step, module)
    return second.find_obstacle(first)
