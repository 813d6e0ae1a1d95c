"""Grouping a report's cells into families, within which they are compared and drawn."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from metacog.storage.results import CellResults

RUN_KEY = "run"
"""The label that cells gain when several runs are compared."""


def group_items[Item, Key: Hashable](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def describe_units(cells: Sequence[CellResults], suffix: str = "s") -> str:
    """The units of replication: "seeds", "subjects", or both. An empty `suffix` gives the singular."""
    return " or ".join(sorted({("subject" if cell.subjects else "seed") + suffix for cell in cells}, reverse=True))


def list_keys(cells: Sequence[CellResults]) -> list[str]:
    """The keys of the cells' labels, in the order of the sweep."""
    return list(dict.fromkeys(key for cell in cells for key in cell.labels))


def list_varying_keys(cells: Sequence[CellResults]) -> list[str]:
    return [key for key in list_keys(cells) if len({cell.labels.get(key) for cell in cells}) > 1]


def find_compared_key(cells: Sequence[CellResults]) -> str | None:
    """`RUN_KEY` if there are several runs, and otherwise the last swept key that varies."""
    keys = list_varying_keys(cells)
    return RUN_KEY if RUN_KEY in keys else keys[-1] if keys else None


def group_families(cells: Sequence[CellResults]) -> list[list[CellResults]]:
    """Group cells that differ only in the compared key. The first cell of each family is its reference.

    Runs may sweep different keys, so a cell joins the first family whose reference agrees on the keys that both have.
    If that reference is a condition of people, it also joins the other conditions that agree.
    """
    compared_key = find_compared_key(cells)
    families: list[list[CellResults]] = []
    for cell in cells:
        labels = [(key, value) for key, value in cell.labels.items() if key != compared_key]
        matches = [each for each in families if all(each[0].labels.get(key, value) == value for key, value in labels)]
        if not matches:
            families.append([cell])
        for family in matches if matches and matches[0][0].subjects else matches[:1]:
            family.append(cell)
    return families
