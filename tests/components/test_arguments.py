import sys

import pytest
from torch import nn
from torch.utils.data import DataLoader, Dataset

from metacog.components import Cascade, SecondOrderWager, checked


class Trainable:
    @checked
    def __init__(self, network: nn.Module, data: Dataset | None = None, *sizes: int, **rates: float):
        self.sizes, self.rates = sizes, rates


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Cascade(0), "^ticks: 0 is not valid: it should be greater than or equal to 1"),
        (lambda: Cascade(5, 1.5), "^rate: 1.5 "),
        (lambda: Cascade(rate=float("nan")), "^rate: nan "),
        (lambda: Cascade(start="last"), "^start: 'last' .*'first' or 'rest'"),
        (lambda: Cascade(tick=5), "^Cascade: .*'tick'"),
        (lambda: SecondOrderWager(), "^SecondOrderWager: .*'features'"),
        (lambda: Trainable(nn.ReLU(), DataLoader([1])), "^data: a DataLoader .* an instance of Dataset"),
        (lambda: Trainable(nn.ReLU(), None, 1, 2.5), "^sizes: 2.5 "),
        (lambda: Trainable(nn.ReLU(), decay="slow"), "^decay: 'slow' "),
        (lambda: Trainable(list(range(1000))), r"^network: \[0, 1, "),
    ],
)
def test_an_invalid_argument_is_named_in_one_short_line(construct, message):
    with pytest.raises(ValueError, match=message) as error:
        construct()
    assert len(str(error.value)) < 150
    assert "\n" not in str(error.value)


def test_variadic_arguments_are_converted():
    instance = Trainable(nn.ReLU(), None, "3", decay=1)
    assert (instance.sizes, repr(instance.rates)) == ((3,), "{'decay': 1.0}")


@pytest.mark.parametrize(
    "header",
    [
        "from __future__ import annotations",
        pytest.param("", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated")),
    ],
)
@pytest.mark.parametrize("annotation", ["Missing", "Missing | None", "list[Missing]", "missing.Type", "'Missing'"])
def test_an_unresolvable_annotation_accepts_any_value_and_the_others_are_checked(header, annotation):
    source = f"""{header}
from metacog.components.arguments import Count, checked
class Component:
    @checked
    def __init__(self, value: {annotation}, size: Count = 1):
        self.value = value
"""
    exec(source, namespace := {})
    assert namespace["Component"]("anything").value == "anything"
    with pytest.raises(ValueError, match=r"^size: 0"):
        namespace["Component"]([], 0)
