"""Replaying a function as a CUDA graph, which launches all of its kernels at once."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .capture_check import Trace, active_trace

EAGER_CALL_COUNT = 4
TRACED_CALLS = 2, 3  # the first call creates state, and the last lets `torch.compile` recompile for that state

is_preparing_graph = ContextVar("is_preparing_graph", default=False)


def supports_graphs(device: torch.device) -> bool:
    """Whether `device` is a CUDA GPU, and the environment does not set `METACOG_CUDA_GRAPHS=0`."""
    return device.type == "cuda" and os.environ.get("METACOG_CUDA_GRAPHS") != "0"


def requires_static_code() -> bool:
    """Whether the caller runs inside a function that is being traced, warmed up or captured."""
    return is_preparing_graph.get() or active_trace.get() is not None


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since every stream has its own cached memory and cuBLAS workspace."""
    return torch.cuda.Stream(device)


@contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. Work on the side stream is ordered with the work before and after it."""
    current, side = torch.cuda.current_stream(device), get_side_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


def capture_graph(function: Callable[[], Any], generators: Sequence[torch.Generator]) -> tuple[Any, Any]:
    """Capture `function` on the current stream, which runs none of its kernels. Returns the graph and its outputs."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph has its own memory pool, and nothing can be freed during a capture
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings(action="ignore"))  # the eager calls have given them
        if gc.isenabled():  # destroying another graph would invalidate this capture
            gc.disable()
            cleanup.callback(gc.enable)
        with torch.inference_mode(False):  # generators allocate tensors here, which later graphs update
            for generator in generators:
                graph.register_generator_state(generator)
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        cleanup.callback(end_capture, graph, pool)
        cleanup.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")  # a synchronisation then raises before it invalidates the capture
        return graph, function()


def end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """If CUDA invalidated the capture, PyTorch leaves its allocator and generator in capture mode: reset both."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError):
            (empty_graph := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            empty_graph.capture_end()
        raise


class StepGraph:
    """Runs one function: eagerly for `EAGER_CALL_COUNT` calls, and then as a CUDA graph if it can be captured.

    The function must update its state in place, and must not depend on Python values that change between calls.
    If a tensor that it uses is freed, as by `load_state_dict` of an optimiser, it is captured again.

    Args:
        device: The device of all its tensors. On any but a CUDA GPU the function is simply called.

    Attributes:
        obstacle: Why the function cannot be captured and runs eagerly, or None.

    Example:
        >>> total = torch.zeros(2)
        >>> graph = StepGraph(total.device)
        >>> for _ in range(6):
        ...     result = graph.run(total.add_, torch.ones(2))
        >>> result, graph.obstacle
        (tensor([6., 6.]), None)
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.obstacle: str | None = None
        self.release_graph()

    def release_graph(self) -> None:
        """Free the graph and its memory. Later calls capture it again."""
        self.graph: Any = None
        self.outputs: Any = None
        self.inputs: list[Tensor] = []
        self.trace, self.call_count = Trace(self.device), 0

    def run(self, function: Callable[..., Any], *tensors: Tensor, module: nn.Module | None = None) -> Any:
        """Return `function(*tensors)`, a pytree of tensors. On a GPU they are detached copies.

        Args:
            function: Does the same at every call, and does not modify its arguments.
            *tensors: Inputs. A call whose shapes or dtypes differ from those of the first call runs eagerly.
            module: A module whose Python attributes `function` must not change.
        """
        if self.obstacle or not supports_graphs(self.device):
            return function(*tensors)
        if self.call_count >= TRACED_CALLS[-1] and any(storage.expired() for storage in self.trace.external):
            self.release_graph()
        if not self.call_count:
            self.inputs = [torch.empty_like(tensor, device=self.device) for tensor in tensors]
        if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in self.inputs]:
            return function(*tensors)
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor.detach())
        if self.graph is None:
            outputs = self._prepare_graph(partial(function, *self.inputs), module)
        if self.graph is not None:
            self.graph.replay()
            torch.clear_autocast_cache()  # the replay may have updated weights that eager code has cast
            outputs = self.outputs
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _prepare_graph(self, function: Callable[[], Any], module: nn.Module | None) -> Any:
        """Make the next eager call and return its outputs, or capture the graph."""

        def run_detached() -> Any:
            return tree_map_only(Tensor, Tensor.detach, function())

        self.call_count += 1
        with use_side_stream(self.device), ExitStack() as cleanup:
            cleanup.callback(is_preparing_graph.reset, is_preparing_graph.set(True))
            cleanup.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # a graph must repeat the casts of weights that have changed
            torch.clear_autocast_cache()
            if self.call_count in TRACED_CALLS:
                previous, self.trace = self.trace, Trace(self.device)
                outputs = self.trace.record_call(run_detached, module)
                self.obstacle = self.trace.find_obstacle(previous) if self.call_count == TRACED_CALLS[-1] else None
                return outputs
            if self.call_count > EAGER_CALL_COUNT:
                try:
                    self.graph, self.outputs = capture_graph(run_detached, self.trace.generators)
                    return None
                except RuntimeError as error:
                    self.obstacle = f"its capture failed with {str(error).partition('\n')[0]!r}"
            return run_detached()
