"""A CPU substitute for a CUDA graph: capturing has no effect on tensors, and a replay runs operators but no Python."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from metacog import graphs


def get_alias(tensor):
    """Shares the tensor's memory, but not its version counter or later changes of its shape."""
    return tensor.data


class FakeGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls, self.backups = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, tree_map_only(Tensor, get_alias, (args, kwargs or {}))
        if operator._schema.is_mutable:
            self.backups += [
                (x, x.clone()) for x in tree_leaves(inputs) if isinstance(x, Tensor) and 0 not in x.stride()
            ]
        result = operator(*args, **kwargs)
        if operator.namespace != "profiler" and not operator.is_view:
            self.calls.append((operator, inputs, tree_map_only(Tensor, get_alias, result)))
        return result

    def replay(self):
        FakeGraph.replay_count += 1
        for operator, (args, kwargs), outputs in self.calls:
            with torch.autocast("cpu", enabled=False), torch._C._AutoDispatchBelowAutograd():
                results = operator(*args, **kwargs)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(output, Tensor) and output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def capture_fake_graph(function, generators):
    graph = FakeGraph()
    try:
        with torch.random.fork_rng([]), graph:
            return graph, function()
    finally:
        for tensor, backup in reversed(graph.backups):
            tensor.copy_(backup)


def install_fake_graphs(monkeypatch):
    """Make `run_captured` treat the CPU as a GPU."""
    monkeypatch.setattr(FakeGraph, "replay_count", 0)
    monkeypatch.setattr(graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "use_side_stream", lambda device: nullcontext())
    monkeypatch.setattr(graphs, "capture_graph", capture_fake_graph)
