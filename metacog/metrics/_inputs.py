"""Converts the arguments of metrics to checked float64 vectors."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

type Values = ArrayLike | torch.Tensor
type Vector = NDArray[np.float64]


def to_array(name: str, values: Values) -> Vector:
    """`values` as float64, with NaN for each masked entry."""
    try:
        return np.array(_to_numpy(values), dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a sequence of numbers") from None


def to_vector(name: str, values: Values) -> Vector:
    """`to_array` for an argument that must be one-dimensional."""
    array = np.atleast_1d(to_array(name, values).squeeze())
    if array.ndim > 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {array.shape}")
    return array


def to_columns(**columns: Values) -> list[Vector]:
    """A vector for each argument, all of one length, without the rows that are masked in any of them."""
    arrays = {name: to_vector(name, values) for name, values in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise ValueError(f"lengths differ: {lengths}")
    masks = [get_mask(columns[name]).ravel() for name, array in arrays.items() if np.isnan(array).any()]
    return [array[~np.any(masks, axis=0)] if masks else array for array in arrays.values()]


def get_mask(values: Any) -> NDArray[np.bool_]:
    """Which entries of `values` are masked."""
    if isinstance(values, list | tuple):
        return np.array([get_mask(value) for value in values], dtype=bool)
    return np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else np.zeros(np.shape(values), bool)


def require_valid(name: str, values: Vector, is_valid: NDArray[np.bool_], rule: str) -> None:
    """Raise ValueError for an invalid value. Non-finite values pass, since a diverged network produces them."""
    invalid = values[~is_valid & np.isfinite(values)]
    if len(invalid):
        raise ValueError(f"{name} must be {rule}, got {invalid[0]:g}")


def require_binary(**columns: Vector) -> None:
    for name, values in columns.items():
        require_valid(name, values, (values == 0) | (values == 1), "0 or 1")


def require_count(name: str, count: int, minimum: int = 1) -> None:
    if not isinstance(count, Integral) or count < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {count!r}")


def explain_unusable_data(*arrays: Vector) -> str | None:
    """The reason why no metric of `arrays` is defined, or None."""
    if not all(len(array) for array in arrays):
        return "there are no data"
    if not all(np.isfinite(array).all() for array in arrays):
        return "the data are not all finite"
    return None


def _to_numpy(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    if isinstance(values, list | tuple):
        return [_to_numpy(value) for value in values]
    return np.ma.filled(values.astype(float), np.nan) if isinstance(values, np.ma.MaskedArray) else values
