"""A paper's values, and the cells to which they apply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from metacog.errors import RecipeError

from .sweep import Sweep
from .trees import MISSING, Tree, flatten_tree, get_value, split_key

IDENTITY_KEYS = ("model.class_path", "model.init_from")


def is_condition(key: str) -> bool:
    """Whether `key`, in a published row, selects cells. Any other key is a metric."""
    return split_key(key)[0] == "model"


def matches_row(row: Tree, labels: Tree, settings: Tree) -> bool:
    """Whether the cell with `labels` and `settings` meets every condition of `row`."""
    return all(row[key] in (labels.get(key), get_value(settings, key)) for key in row if is_condition(key))


def list_classes(settings: Tree) -> set[tuple[str, str]]:
    """The key and the value of every class path in a cell's resolved model, and of its `init_from`."""
    leaves = flatten_tree(settings["model"], "model.").items()
    return {(key, str(value)) for key, value in leaves if value and key.endswith((".class_path", *IDENTITY_KEYS))}


def parse_published(content: Any) -> tuple[str, list[Tree]]:
    """The source and the rows in a recipe's `published`."""
    if not isinstance(content, dict):
        raise RecipeError("published: must hold `source` and `values`, as in {source: MAPS, values: [{loss: 0.6}]}.")
    if unknown := [key for key in content if key not in ("source", "values")]:
        raise RecipeError(f"published.{unknown[0]}: unknown key. Choose from: source, values.")
    source, rows = content.get("source"), content.get("values")
    if not isinstance(source, str):
        raise RecipeError(f"published.source: must be a string that cites the values, not {source!r:.80}.")
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise RecipeError(f"published.values: must be a list of rows, such as [{{accuracy: 0.6}}], not {rows!r:.80}.")
    for key, value in (item for row in rows for item in row.items()):
        if not isinstance(key, str):
            raise RecipeError(f"published.values: {key!r:.80} is neither a key under model nor a metric's name.")
        if not (is_condition(key) or (type(value) in (int, float) and abs(value) < math.inf)):
            raise RecipeError(f"published.values: the value of {key}, {value!r:.80}, is not a number.")
        if isinstance(value, dict):
            raise RecipeError(f"published.values: the condition {key} must be one value. Use keys like model.setting.")
    return source, rows


@dataclass(frozen=True)
class Publication:
    """One recipe's `published`, with the `settings` and `sweep` of that recipe, which define the published model."""

    source: str
    rows: list[Tree]
    settings: Tree
    sweep: Sweep


@dataclass
class Published:
    """The published values of a resolved recipe.

    Attributes:
        source: The citations, joined by semicolons.
        entries: Each row, with the result of `list_classes` on the cells of the recipe that published it.
    """

    source: str
    entries: list[tuple[Tree, set[tuple[str, str]]]] = field(default_factory=list)

    def add_rows(self, rows: list[Tree], published_cells: Sequence[Tree], cells: Sequence[Tree]) -> None:
        """Add the `rows` of a recipe that has the settings `published_cells`, for a run that has `cells`."""
        for key in dict.fromkeys(key for row in rows for key in row if is_condition(key)):
            if all(get_value(settings, key) is MISSING for settings in (*published_cells, *cells)):
                raise RecipeError(f"published.values: {key} is not a setting of the model.")
        classes = set().union(*map(list_classes, published_cells))
        self.entries += [(row, classes) for row in rows]

    def select_rows(self, settings: Tree) -> list[Tree]:
        """The rows whose published model is the model in `settings`.

        It must have the same task and `init_from`, no further component, and no class of the user's that the
        publishing recipe lacks. One of metacog's classes may replace another, as in `sarl_paper`.
        """
        classes = list_classes(settings)
        return [
            row
            for row, published in self.entries
            if all(
                key not in IDENTITY_KEYS and path.startswith("metacog.") and key in dict(published)
                for key, path in classes - published
            )
        ]

    def get_values(self, labels: Tree, settings: Tree) -> dict[str, float]:
        """The published value of each metric, for the cell with `labels` and resolved `settings`."""
        rows = [row for row in self.select_rows(settings) if matches_row(row, labels, settings)]
        return {key: float(value) for row in rows for key, value in row.items() if not is_condition(key)}

    def to_tree(self, cells: Sequence[tuple[Tree, Tree]]) -> Tree | None:
        """The `published` of a recipe that has these labels and settings as its own, and gives them the same values."""
        rows = [row for row, _ in self.entries]
        applied = [
            row | {key: label for key, label in labels.items() if is_condition(key)}
            for labels, settings in cells
            for row in self.select_rows(settings)
            if matches_row(row, labels, settings)
        ]
        if len(applied) < sum(matches_row(row, *cell) for cell in cells for row in rows):
            rows = applied  # the labels exclude the cells that are not the published model
        return {"source": self.source, "values": rows} if rows else None
