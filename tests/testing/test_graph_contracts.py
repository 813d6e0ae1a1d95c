from functools import partial
from unittest import SkipTest

import pytest
import torch
from torch import nn

from metacog import components, tasks
from metacog.capture_check import Trace
from metacog.components import Cascade, SecondOrderWager
from metacog.testing import check_component, graph_checks
from metacog.testing.harnesses import get_harness_class
from metacog.testing.task_harness import TaskHarness


def fail_if_skipped(check, harness):
    """Also refuses an operator for which vmap would loop over the seeds."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        check(harness)
    except SkipTest as reason:
        pytest.fail(str(reason))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.mark.parametrize(
    "component",
    [
        Cascade(),
        SecondOrderWager(6, cascade=Cascade()),
        components.BeingRight(),
        components.StrongStimulus(),
        components.RewardAboveAverage(),
        components.SmallValueError(),
        components.ContractiveLoss(),
        components.TeacherDistiller(nn.Linear(3, 2)),
    ],
    ids=lambda component: type(component).__name__,
)
def test_shipped_components_can_be_captured(component):
    fail_if_skipped(graph_checks.check_component_can_be_captured, get_harness_class(component)(component))


@pytest.mark.parametrize(
    "factory",
    [
        tasks.Blindsight,
        tasks.ArtificialGrammar,
        tasks.Discrimination,
        partial(tasks.ArtificialGrammar, setting=1),
        partial(tasks.NBack, cascade=Cascade(ticks=2)),
        partial(tasks.SelfModel, agents=2, wager=SecondOrderWager),
    ],
)
def test_shipped_tasks_can_be_captured(factory):
    fail_if_skipped(graph_checks.check_step_can_be_captured, TaskHarness(factory, 2))


def test_a_component_that_cannot_be_captured_passes_its_contract_with_a_reason():
    class AboveHalf(components.WagerTarget):
        needs = ("value_error",)

        def forward(self, signals):
            return signals["value_error"] > torch.tensor([0.5])

    assert "cannot be captured" in check_component(AboveHalf())["check_component_can_be_captured"]


def test_a_cascade_over_dropout_takes_a_few_operators_on_a_gpu():
    x, layer, cascade = torch.ones(128, 1024, device="meta"), components.Dropout(0.1), Cascade()
    cascade(layer, x)
    (trace := Trace(x.device)).record_call(lambda: cascade(layer, x))
    assert len(trace.operators) <= 4
