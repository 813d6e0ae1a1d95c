"""Formatting numbers of any magnitude with significant digits."""

import math

UNDEFINED = "n/a"
FIXED_POINT_EXPONENTS = range(-3, 6)
MAX_SIGNIFICANT_DIGITS = 12


def format_number(value: float, mean: float | None = None, margin: float = 0.0, sign: str = "") -> str:
    """Format `value` to the precision of the estimate `mean ± margin`, of which it is a bound, the mean or the margin.

    That is three decimals from 0.01 to 100, three significant digits below and four above, and more if the margin would
    otherwise be rounded to 0.

    Example:
        >>> [format_number(value) for value in (0.62, 1.234e-5, 12345678)]
        ['0.620', '1.23e-05', '1.235e+07']
        >>> format_number(10_000_003, margin=2)
        '1.00000030e+07'
    """
    if not math.isfinite(value):
        return UNDEFINED if math.isnan(value) else f"{value:{sign}}"
    margin = margin if math.isfinite(margin) else 0.0
    exponent = compute_exponent(max(abs(value if mean is None else mean), margin))
    is_fixed_point = exponent in FIXED_POINT_EXPONENTS
    last_digit = exponent - 2 if exponent < -2 else -3 if exponent < 2 else exponent - 3  # as a power of ten
    if margin > 10.0 ** (exponent + 1 - MAX_SIGNIFICANT_DIGITS):  # a smaller one is rounding error
        last_digit = min(last_digit, compute_exponent(margin) - (0 if is_fixed_point else 1))
    if is_fixed_point:
        return f"{value:{sign}.{max(0, -last_digit)}f}"
    return f"{value:{sign}.{max(0, compute_exponent(value) - last_digit)}e}" if value else "0"


def compute_exponent(value: float) -> int:
    """The power of ten of the leading digit, or 0 for 0."""
    return math.floor(math.log10(abs(value))) if value else 0


def format_estimate(mean: float, low: float, high: float, sign: str = "") -> tuple[str, str, str]:
    """Format a mean, half its interval, and the interval as "low to high", all to one precision."""
    margin = (high - low) / 2
    mean_text, low_text, high_text = (format_number(value, mean, margin, sign) for value in (mean, low, high))
    bounds = UNDEFINED if math.isnan(low) else f"{low_text} to {high_text}"
    return mean_text, format_number(margin, mean, margin), bounds


def format_statistic(value: float, decimals: int) -> str:
    """Format a standardised statistic, such as z, whose small values need no more than `decimals`."""
    return f"{value:+.{decimals}f}" if abs(value) < 1000 else format_number(value, sign="+")


def format_compact(value: float, decimals: int) -> str:
    """Format a label inside a figure with `decimals`, or with two significant digits if it is very small or large."""
    if math.isnan(value):
        return UNDEFINED
    return f"{value:.{decimals}f}" if value == 0 or 10**-decimals <= abs(value) < 1e5 else f"{value:.2g}"


def format_p_value(p: float) -> str:
    return UNDEFINED if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def format_published(value: float) -> str:
    """Format a published value with the digits that it was given, and at least two decimals if it is small."""
    return f"{value:.2f}" if round(value, 2) == value and abs(value) < 1000 else f"{value:.{MAX_SIGNIFICANT_DIGITS}g}"
