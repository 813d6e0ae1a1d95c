"""The default network, and what the classifier needs to know about any other."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from metacog.components import Dropout, Linear, dropping
from metacog.components.layers import preserve_modes, to_full_precision


class Probabilities(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return to_full_precision(logits).softmax(1)  # half precision would round confident answers together


class SingleRowPadding(nn.Module):
    """Runs `network` on a single row together with `padding_rows`, since batch statistics need several rows."""

    def __init__(self, network: nn.Module, padding_rows: Tensor | None) -> None:
        super().__init__()
        self.network, self.padding_rows = network, padding_rows

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) > 1 or self.padding_rows is None or self.padding_rows.shape[1:] != inputs.shape[1:]:
            return self.network(inputs)
        return self.network(torch.cat([inputs, self.padding_rows.to(inputs)]))[:1]


def create_perceptron(input_size: int, class_count: int, hidden: int = 128, dropout: float = 0.5) -> nn.Module:
    layers = Linear(input_size, hidden), nn.ReLU(), Dropout(dropout), Linear(hidden, class_count)
    return nn.Sequential(nn.Flatten(), *layers)


def uses_batch_statistics(network: nn.Module) -> bool:
    """Whether a layer normalises by the batch's statistics in evaluation mode too."""
    batch_norm = nn.modules.batchnorm._BatchNorm
    return any(isinstance(module, batch_norm) and not module.track_running_stats for module in network.modules())


def cast_inputs(network: nn.Module, inputs: Tensor) -> Tensor:
    """`inputs` on the device of `network`, and in its dtype if they are floats."""
    weight = next((weight for weight in network.parameters() if weight.is_floating_point()), inputs)
    return inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None)


def enable_training(network: nn.Module) -> None:
    """Put a network that is in evaluation mode, as a loaded one is, in training mode, except its frozen modules."""
    if network.training:
        return
    network.train()
    for module in network.modules():
        if (weights := list(module.parameters())) and not any(weight.requires_grad for weight in weights):
            module.eval()


@torch.no_grad()
def extract_features(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the hidden features of one pass without dropout, each with a row for each input.

    The features are the last matrix that a layer with weights receives, such as the input of a final linear layer. If
    no layer receives a matrix, or the network is TorchScript, which accepts no hooks, they are the logits.
    """
    matrices: list[Tensor] = []

    def record_input(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        value = arguments[0] if arguments else None
        if isinstance(value, Tensor) and value.dim() == 2 and value.is_floating_point() and len(value) >= len(inputs):
            matrices[:] = [value[: len(inputs)]]

    modules = [module for module in network.modules() if not isinstance(module, torch.jit.ScriptModule)]
    with ExitStack() as cleanup:
        if network.training or any(module.training for module in modules):
            cleanup.enter_context(preserve_modes(network))
            network.eval()
        if any(module._compiled_call_impl or "_orig_mod" in module._modules for module in modules):
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code ignores new hooks
        for module in modules:
            if module._parameters:
                cleanup.enter_context(module.register_forward_pre_hook(record_input))
        logits = to_full_precision(network(inputs))
    return logits, matrices[0] if matrices else logits


def count_logits(network: nn.Module, inputs: Tensor, class_count: int) -> int:
    """The width of the network's output. Raises `ValueError` unless it has logits for `class_count` classes."""
    try:
        with dropping(network), torch.no_grad():
            logits = network(inputs)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise ValueError(f"network: cannot take inputs of {inputs.dtype} {list(inputs.shape)}: {error}") from None
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(inputs):
        raise ValueError("network: must return a tensor of logits, as [rows, classes].")
    if (count := logits.shape[1]) < class_count:
        raise ValueError(f"network: gives {count} logit(s), and the labels need {class_count}: from 0.")
    if (logits >= 0).all() and (logits.sum(1) - 1).abs().max() < 1e-5:
        raise ValueError("network: gives probabilities, and must give logits. Leave out its softmax.")
    return count
