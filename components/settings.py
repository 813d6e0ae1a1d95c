"""Table 1 of the MAPS paper: which components each of its six settings enables."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from .arguments import check_factory
from .cascade import Cascade
from .wager import SecondOrderWager

Setting = Annotated[int, Field(ge=1, le=6)]


class Switches(NamedTuple):
    second_order: bool
    first_cascade: bool
    second_cascade: bool


SETTINGS = {
    1: Switches(second_order=False, first_cascade=False, second_cascade=False),
    2: Switches(second_order=False, first_cascade=True, second_cascade=False),
    3: Switches(second_order=True, first_cascade=False, second_cascade=False),
    4: Switches(second_order=True, first_cascade=True, second_cascade=False),
    5: Switches(second_order=True, first_cascade=False, second_cascade=True),
    6: Switches(second_order=True, first_cascade=True, second_cascade=True),
}


def build_wager(factory: Callable[[int], SecondOrderWager], has_cascade: bool, features: int) -> SecondOrderWager:
    """With `has_cascade`, a wager gets a default cascade unless `factory` names one, or None, as `cascade`."""
    wager = factory(features)
    if not has_cascade:
        wager.cascade = None
    elif wager.cascade is None and "cascade" not in getattr(factory, "keywords", {}):
        wager.cascade = Cascade()
    return wager


def select_components(
    setting: int, cascade: Cascade, wager: Callable[[int], SecondOrderWager], untrained_wager: bool = False
) -> dict[str, Any]:
    """The arguments `cascade` and `wager` of `Task` under `setting`.

    With `untrained_wager`, settings 1 and 2 have a wager too, which the task tests without training it.
    """
    check_factory("wager", wager)
    switches = SETTINGS[setting]
    has_wager = switches.second_order or untrained_wager
    return {
        "cascade": cascade if switches.first_cascade else None,
        "wager": partial(build_wager, wager, switches.second_cascade) if has_wager else None,
    }
