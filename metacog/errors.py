"""The package's exceptions, and a helper for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 20


class RecipeError(ValueError):
    """An invalid recipe, option, input file or run directory."""


class RunError(RuntimeError):
    """Some jobs failed. Those that finished are kept in the run directory."""


class SimulatorError(RuntimeError):
    """An environment failed between updates, so the learner's state is consistent and can be saved."""


def join_truncated(items: list[str], max_count: int) -> str:
    return ", ".join(items[:max_count]) + ", ..." * (len(items) > max_count)


def suggest_choice(value: object, choices: Iterable[object], cutoff: float = 0.6) -> str:
    """A sentence that names the choice nearest to `value`, or lists `choices` if none has a similarity of `cutoff`.

    Example:
        >>> suggest_choice("sedes", ["seeds", "cohort"])
        'Did you mean seeds?'
    """
    names = [str(choice) for choice in choices]
    if nearest := get_close_matches(str(value), names, n=1, cutoff=cutoff):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {join_truncated(names, MAX_LISTED_CHOICES)}." if names else "There are none."
