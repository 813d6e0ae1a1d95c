"""The wager's training labels: which trials deserve a high wager."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from .arguments import Fraction, checked


class WagerTarget(nn.Module):
    """Labels trials from a task's signals. A subclass lists their names in `needs` and overrides `forward`.

    Example:
        >>> class BeingWrong(WagerTarget):
        ...     needs = ("correct",)
        ...
        ...     def forward(self, signals):
        ...         return ~signals["correct"]
        >>> BeingWrong()({"correct": torch.tensor([True, False])})
        tensor([False,  True])
    """

    needs: ClassVar[tuple[str, ...]] = ()

    def forward(self, signals: Mapping[str, Tensor]) -> Tensor:
        """Booleans of shape `(row_count,)`: whether each trial deserves a high wager. Each signal has a row a trial."""
        raise NotImplementedError

    def check_signals(self, offered: Sequence[str], task: str) -> None:
        """Raise `ValueError` if a name in `needs` is not among the signals `offered` by `task`."""
        for name in self.needs:
            if name not in offered:
                raise ValueError(
                    f"target: {type(self).__name__} needs {name!r}, and {task} offers only {', '.join(offered)}."
                )


class BeingRight(WagerTarget):
    """The first-order network's answer was correct.

    Example:
        >>> BeingRight()({"correct": torch.tensor([True, False])})
        tensor([ True, False])
    """

    needs = ("correct",)

    def forward(self, signals: Mapping[str, Tensor]) -> Tensor:
        return signals["correct"]


class StrongStimulus(WagerTarget):
    """The stimulus was strong, whatever the response: the label of MAPS's blindsight task.

    Example:
        >>> StrongStimulus()({"strong": torch.tensor([True, False])})
        tensor([ True, False])
    """

    needs = ("strong",)

    def forward(self, signals: Mapping[str, Tensor]) -> Tensor:
        return signals["strong"]


class RewardAboveAverage(WagerTarget):
    """The reward exceeds the moving average of those before it: the label of MAPS's agents.

    With rewards of 0 or 1 this is "there was a reward", whatever the rate. The signal `recent_rewards` has the shape
    `(row_count, window_size)`, with the current reward last.

    Args:
        rate: The weight of each new reward in the average.

    Example:
        >>> RewardAboveAverage()({"recent_rewards": torch.tensor([[0.0, 0.0, 1.0], [1.0, 1.0, 0.0]])})
        tensor([ True, False])
    """

    needs = ("recent_rewards",)

    @checked
    def __init__(self, rate: Fraction = 0.45) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, signals: Mapping[str, Tensor]) -> Tensor:
        earlier, reward = signals["recent_rewards"][:, :-1], signals["recent_rewards"][:, -1]
        ages = torch.arange(earlier.shape[1], device=reward.device).flip(0)
        average = (earlier * self.rate * (1 - self.rate) ** ages).sum(1)
        return reward > average + 1e-5 * average.abs()  # a constant reward must not exceed its rounded average


class SmallValueError(WagerTarget):
    """The agent's error in an action's value is below the running median of such errors.

    Args:
        rate: The weight of each training batch's median in the running median.

    Example:
        >>> SmallValueError()({"value_error": torch.tensor([1.0, 2.0, 3.0])})
        tensor([ True, False, False])
    """

    needs = ("value_error",)

    @checked
    def __init__(self, rate: Fraction = 0.01) -> None:
        super().__init__()
        self.rate = rate
        self.usual = nn.Buffer(torch.zeros(()))  # the running median, under its key in stored runs

    def forward(self, signals: Mapping[str, Tensor]) -> Tensor:
        error = signals["value_error"]
        if self.training:
            median = error.flatten().median(0).values  # vmap would loop over seeds for `median()`
            self.usual.copy_(torch.where(self.usual > 0, self.usual.lerp(median, self.rate), median))
        return error < self.usual
