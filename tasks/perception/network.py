from copy import copy

from torch import Tensor, nn

from metacog.components import Cascade, Dropout, Linear, dropping
from metacog.components.fast_paths import get_exact_type
from metacog.step import apply_cascade

STOCK_LAYERS = [Linear, nn.Sequential, nn.ReLU, Dropout, nn.Sequential, Linear, nn.Sigmoid]


class Autoencoder(nn.Module):
    """The first-order network: y = sigmoid(W₂ dropout(ReLU(W₁x))), settled by a cascade if it has one."""

    def __init__(self, units: int, hidden: int, dropout: float, cascade: Cascade | None) -> None:
        super().__init__()
        self.encoder, readout = Linear(units, hidden, bias=False), Linear(hidden, units, bias=False)
        self.activation = nn.Sequential(nn.ReLU(), Dropout(dropout))
        self.decoder = nn.Sequential(self.activation, readout, nn.Sigmoid())
        self.cascade = cascade
        for layer in (self.encoder, readout):
            nn.init.uniform_(layer.weight, -1, 1)

    def maps_zero_to_half(self) -> bool:
        """Whether this is the stock network, whose output for a row of zeros is ½ and has no gradient."""
        layers = [get_exact_type(module) for module in self.modules() if module is not self.cascade]
        has_unit_gain = self.cascade is None or (
            get_exact_type(self.cascade) is Cascade
            and self.cascade.start == "first"
            and "update" not in vars(self.cascade)
        )
        return has_unit_gain and layers == [Autoencoder, *STOCK_LAYERS] and len(list(self.parameters())) == 2

    def decode(self, code: Tensor) -> Tensor:
        return apply_cascade(self.cascade, self.decoder, code)

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encoder(x))

    def trace_strongest_output(self, x: Tensor) -> Tensor:
        """The strongest output at each tick, as `(tick_count, row_count)`, from rest and with dropout on."""
        assert self.cascade is not None
        with dropping(self):
            cascade = copy(self.cascade)
            cascade.start = "rest"
            return cascade.trace(self.decoder, self.encoder(x), lambda outputs: outputs.amax(1))
