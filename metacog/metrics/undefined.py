"""The value of a quantity that the data do not define."""

import math
from typing import Self


class Undefined(float):
    """A NaN with a `reason`. Arithmetic on it gives an ordinary NaN.

    Example:
        >>> value = Undefined("there are no data")
        >>> math.isnan(value), value.reason
        (True, 'there are no data')
    """

    reason: str

    def __new__(cls, reason: str) -> Self:
        value = super().__new__(cls, math.nan)
        value.reason = reason
        return value

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.reason,)

    def __repr__(self) -> str:
        return f"Undefined({self.reason!r})"

    def __str__(self) -> str:
        return "nan"  # so that a file written from it reads back as a float
