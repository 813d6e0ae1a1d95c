"""The learner's arguments whose defaults depend on its `network`."""

from typing import Any, NamedTuple


class Design(NamedTuple):
    """`Learner` describes each field."""

    channels: int
    pooled_channels: int = 0
    dueling: bool = False
    double: bool = True
    sequence: int = 1
    trace_decay: float = 1.0
    target_epsilon: float = 0.0
    priority_exponent: float = 0.0
    weight_decay: float = 0.0
    wager_share: float = 1.0


DESIGNS = {
    "paper": Design(channels=16),
    "compact": Design(
        channels=8,
        pooled_channels=32,
        dueling=True,
        double=False,
        sequence=8,
        trace_decay=0.6,
        target_epsilon=0.1,
        priority_exponent=0.5,
        weight_decay=0.05,
        wager_share=0.25,
    ),
}


def resolve_design(network: str, *values: Any) -> Design:
    """`values`, in the order of the fields, with the default of `network` for each None."""
    return Design._make(
        default if value is None else value for value, default in zip(values, DESIGNS[network], strict=True)
    )
