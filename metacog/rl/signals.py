"""The signals that an agent offers to a `WagerTarget`."""

from collections.abc import Callable

from torch import Tensor

from metacog.components import WagerTarget

Signal = Callable[[], Tensor]

SIGNAL_NAMES = ("value_error", "recent_rewards", "correct")


def find_small_errors(value_errors: Tensor) -> Tensor:
    """Whether each absolute error is below their median: the trial column `small_error`."""
    return value_errors < value_errors.median(0).values


def create_signals(get_errors: Signal, get_recent_rewards: Signal) -> dict[str, Signal]:
    """The `signals` of a `FirstOrderOutput`. An agent has no right response, so `BeingRight` reads a small error.

    Args:
        get_errors: Gives the absolute TD errors, with shape `(row_count,)`.
        get_recent_rewards: Gives the shape `(row_count, history_length)`, with each row's own reward last.

    Example:
        >>> create_signals(lambda: Tensor([3, 1, 2]), lambda: Tensor(3, 0))["correct"]()
        tensor([False,  True, False])
    """
    signals = get_errors, get_recent_rewards, lambda: find_small_errors(get_errors())
    return dict(zip(SIGNAL_NAMES, signals, strict=True))


def label_trials(target: WagerTarget, value_errors: Tensor, recent_rewards: Tensor) -> dict[str, Tensor]:
    """The trial columns `small_error` and `deserved`, computed over all rows together."""
    signals = create_signals(lambda: value_errors, lambda: recent_rewards)
    deserved = target({name: signals[name]() for name in target.needs})
    return {"small_error": find_small_errors(value_errors), "deserved": deserved}
