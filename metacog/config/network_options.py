"""The options with which a command selects one trained network of a run."""

import argparse
from typing import Any

from ..errors import RecipeError
from . import files

CELL_EXAMPLE = "'{model.setting: 6}'"


def add_network_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="which network (default: the run's first)")
    parser.add_argument("--cell", help=f"in a sweep, which cell, as in {CELL_EXAMPLE}")


def parse_cell(text: str | None) -> dict[str, Any]:
    """The value of `--cell`."""
    cell = files.parse_yaml(text or "{}", "--cell")
    if not isinstance(cell, dict):
        raise RecipeError(f"--cell: must map swept keys to values, as in {CELL_EXAMPLE}.")
    return cell
