from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from . import fast_paths
from .arguments import Fraction, checked
from .fast_paths import Layer
from .layers import to_full_precision
from .linear_update import find_coefficients


class AllRowsStopped(Exception):
    """Exits `settle` early, including a subclass's override of it."""


class Cascade(nn.Module):
    """Activation that builds up over ticks (McClelland, 1979): aₜ = aₜ₋₁ + rate·(fₜ − aₜ₋₁).

    Each drive fₜ is a fresh pass through a module, with fresh dropout masks. Override `update` for other dynamics.

    Args:
        ticks: The number of forward passes.
        rate: The weight of each tick's drive; 1/ticks by default.
        start: "first" takes the first drive as it is; "rest" builds up from zero.

    Example:
        >>> cascade = Cascade(ticks=3, rate=0.5, start="rest")
        >>> cascade(nn.Identity(), torch.ones(1, 2))
        tensor([[0.8750, 0.8750]])
        >>> cascade.trace(nn.Identity(), torch.ones(1, 2)).shape
        torch.Size([3, 1, 2])
    """

    test_conditions: tuple[str, ...] = ("ticks", "rate", "start")

    @checked
    def __init__(
        self,
        ticks: Annotated[int, Field(ge=1, le=10_000)] = 50,
        rate: Fraction | None = None,
        start: Literal["first", "rest"] = "first",
    ) -> None:
        super().__init__()
        self.ticks, self.start = ticks, start
        self.rate = 1 / ticks if rate is None else rate

    def update(self, activation: Tensor, drive: Tensor) -> Tensor:
        """The activation one tick later, with the shape of `activation` and `drive`."""
        return torch.lerp(activation, drive, self.rate)

    def settle(self, step: Callable[[Any], Tensor], initial: Tensor | None = None) -> Tensor:
        """Run every tick, taking the drive from `step(activation)`.

        Without an `initial` activation, the first step is given None and `start` decides what follows.
        """
        drive = to_full_precision(step(initial))
        if initial is not None:
            activation = self.update(to_full_precision(initial), drive)
        else:
            activation = drive if self.start == "first" else self.update(torch.zeros_like(drive), drive)
        for _ in range(self.ticks - 1):
            activation = self.update(activation, to_full_precision(step(activation)))
        return activation

    def forward(self, module: Layer, x: Tensor) -> Tensor:
        """The settled activation of `module` on `x`, with the shape of `module(x)`."""
        prefix, suffix = fast_paths.split_deterministic_prefix(module)
        x = fast_paths.apply_prefix(prefix, x)
        if getattr(self.settle, "__func__", None) is STANDARD_SETTLE and (coefficients := find_coefficients(self)):
            gain, weights = fast_paths.compute_tick_weights(*coefficients, self.ticks, self.start)
            if (mean := fast_paths.compute_mean_drive(prefix, suffix, x, weights)) is not None:
                return mean if gain == 1 else mean * gain
        return self.settle(lambda _: fast_paths.apply_layers(suffix, x))

    def trace(self, module: Layer, x: Tensor, read: Layer = lambda activation: activation) -> Tensor:
        """The activation after every tick, or `read(activation)`, stacked with shape `(tick_count, ...)`."""
        prefix, suffix = fast_paths.split_deterministic_prefix(module)
        x, outputs = fast_paths.apply_prefix(prefix, x), []

        def compute_drive(activation: Tensor | None) -> Tensor:
            if activation is not None:
                outputs.append(read(activation))
            return fast_paths.apply_layers(suffix, x)

        settled = self.settle(compute_drive)
        return torch.stack([*outputs, read(settled)])

    def until(self, module: Layer, x: Tensor, should_stop: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Settle each row only until `should_stop(x, activation)` is true of it, after which it costs no more passes.

        Returns each row's activation when it stopped, and its tick count, with shape `(row_count,)`.
        """
        prefix, suffix = fast_paths.split_deterministic_prefix(module)
        prefix_output, active_rows = fast_paths.apply_prefix(prefix, x), torch.arange(len(x), device=x.device)
        tick_counts, result = torch.ones_like(active_rows), None

        def merge_active_rows(activation: Tensor) -> Tensor:
            return activation.clone() if result is None else result.index_copy(0, active_rows, activation[active_rows])

        def compute_drive(activation: Tensor | None) -> Tensor:
            nonlocal active_rows, result
            if activation is None:
                return fast_paths.apply_layers(suffix, prefix_output)
            is_done = torch.as_tensor(should_stop(x[active_rows], activation[active_rows]))
            if is_done.shape != active_rows.shape or is_done.dtype != torch.bool:
                raise ValueError(
                    f"`should_stop` must return a bool for each row, not {is_done.dtype} {list(is_done.shape)}."
                )
            result, active_rows = merge_active_rows(activation), active_rows[~is_done]
            if not len(active_rows):
                raise AllRowsStopped
            tick_counts[active_rows] += 1
            drive = to_full_precision(fast_paths.apply_layers(suffix, prefix_output[active_rows]))
            return activation.index_copy(0, active_rows, drive)

        with suppress(AllRowsStopped):
            result = merge_active_rows(self.settle(compute_drive))
        return cast(Tensor, result), tick_counts

    def extra_repr(self) -> str:
        return f"ticks={self.ticks}, rate={self.rate}, start={self.start!r}"


STANDARD_SETTLE = Cascade.settle
