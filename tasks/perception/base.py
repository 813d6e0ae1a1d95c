from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from metacog.components import Cascade, ContractiveLoss, SecondOrderWager
from metacog.components.settings import SETTINGS, select_components
from metacog.step import FirstOrderOutput
from metacog.task import Task

from .network import Autoencoder

ONE_UNIT_WAGER = partial(SecondOrderWager, dropout=0.5, units=1, cascade=Cascade())


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor


class Perception(Task):
    """What both perception tasks share: an autoencoder, and a wager on its reconstruction."""

    generates_data = requires_float32 = True
    wager_reduction = "sum"

    signal_names: ClassVar[tuple[str, ...]] = ("inputs", "outputs", "correct")
    """What a `WagerTarget` may read."""

    def __init__(
        self,
        setting: int,
        units: int,
        hidden: int,
        dropout: float,
        rates: tuple[float, float],
        cascade: Cascade,
        wager: Callable[[int], SecondOrderWager],
        loss: ContractiveLoss,
        /,
        **components: Any,
    ) -> None:
        super().__init__(**select_components(setting, cascade, wager, untrained_wager=True), **components)
        self.has_second_order, self.rates = SETTINGS[setting].second_order, rates
        if self.component_config.store and not self.has_second_order:
            raise ValueError(f"store: gives evidence to the wager, which setting {setting} does not train. Use 3 to 6.")
        self.first_order = Autoencoder(units, hidden, dropout, self.component_config.build_cascade())
        self.build_components(self.component_config, units, hidden, self.signal_names)
        self.task_loss = deepcopy(loss)

    @property
    def network(self) -> Autoencoder:
        return self.first_order

    @property
    def trains_wager(self) -> bool:
        return self.has_second_order

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction of `inputs`, which are `(row_count, units)`, and the log-odds of a high wager on it."""
        code = self.first_order.encoder(inputs)
        outputs = self.first_order.decode(code)
        return outputs, self.compute_log_odds(FirstOrderOutput(code, inputs, outputs))

    def reconstruct_batch(self, network: Autoencoder, batch: Batch) -> FirstOrderOutput:
        """The first-order output without its loss. Its features are the hidden units' net input."""
        code = network.encoder(batch.inputs)
        return self.build_output(batch, code, network.decode(code))

    def build_output(self, batch: Batch, code: Tensor, outputs: Tensor) -> FirstOrderOutput:
        signals: dict[str, Any] = {
            "inputs": batch.inputs,
            "outputs": outputs.detach,
            "correct": lambda: self.is_reconstructed(batch, outputs.detach()),
            "strong": lambda: batch.targets.sum(1) > 0,
        }
        return FirstOrderOutput(code, batch.inputs, outputs, signals=signals)

    def compute_first_order(self, network: Autoencoder, batch: Batch) -> FirstOrderOutput:
        output = self.reconstruct_batch(network, batch)
        hidden = network.activation(output.features)
        output.losses["task_loss"] = self.task_loss(output.outputs, batch.targets, hidden, network.encoder.weight)
        return output

    def is_reconstructed(self, batch: Batch, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def estimate_batch_memory(self, row_count: int) -> int:
        """Backpropagation keeps about eight float32 copies of each layer's activity."""
        return super().estimate_memory() + 8 * 4 * row_count * sum(self.first_order.encoder.weight.shape)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        assert self.wager is not None
        groups = [*self.first_order.parameters(), *self.task_loss.parameters()], list(self.wager.parameters())
        return [{"params": group, "lr": rate} for group, rate in zip(groups, self.rates, strict=True)]
