"""Contracts for components and tasks. The shipped ones pass the same checks that users run on theirs."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any
from unittest import SkipTest

import torch
from torch import nn

from metacog import randomness
from metacog.capture_check import find_capture_obstacle

from .contracts import CONTRACTS, Check
from .harnesses import get_harness_class
from .task_harness import DEFAULT_MAX_STEPS, TaskFactory, TaskHarness

__all__ = ["check_component", "check_task", "find_capture_obstacle", "parametrize_with_checks"]

Subject = nn.Module | TaskFactory


def get_name(subject: Subject) -> str:
    """The name of a component's class, or of a factory."""
    return (
        get_name(subject.func) if isinstance(subject, partial) else getattr(subject, "__name__", type(subject).__name__)
    )


def run_check(check: Check, build_harness: Callable[[Any], Any], subject: Subject) -> None:
    """Run `check` with seeded generators, and restore the caller's afterwards."""
    with randomness.use_seed(0), torch.enable_grad():
        try:
            check(build_harness(subject))
        except SkipTest:
            raise
        except Exception as error:
            cause = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            raise AssertionError(f"{get_name(subject)} fails {check.__name__}: {cause}") from error


def bind_checks(harness_class: type, build_harness: Callable[[Any], Any]) -> list[Check]:
    return [update_wrapper(partial(run_check, check, build_harness), check) for check in CONTRACTS[harness_class]]


def get_component_checks(component: nn.Module) -> list[Check]:
    harness_class = get_harness_class(component)
    return bind_checks(harness_class, lambda subject: harness_class(deepcopy(subject)))


def get_task_checks(factory: TaskFactory, max_steps: int) -> list[Check]:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"factory: give a Task class or a function that builds a task, not a {type(factory).__name__}.")
    if max_steps < 2:
        raise ValueError(f"max_steps: {max_steps} is too few to interrupt. It must be at least 2.")
    return bind_checks(TaskHarness, partial(TaskHarness, max_steps=max_steps))


def run_checks(checks: list[Check], subject: Subject) -> dict[str, str]:
    skipped = {}
    for check in checks:
        try:
            check(subject)
        except SkipTest as reason:
            skipped[check.__name__] = str(reason)
    return skipped


def check_component(component: nn.Module) -> dict[str, str]:
    """Run the contract of the component's kind on copies of it. An `AssertionError` names the first failed check.

    Args:
        component: An instance of a class in `metacog.components`, or of a subclass.

    Returns:
        The reason for each check that was skipped, by the check's name.

    Example:
        >>> from metacog.components import DriftingContext
        >>> check_component(DriftingContext())
        {}
    """
    return run_checks(get_component_checks(component), component)


def check_task(factory: TaskFactory, max_steps: int = DEFAULT_MAX_STEPS) -> dict[str, str]:
    """Run the contract for tasks. An `AssertionError` names the first failed check.

    Args:
        factory: A `Task` subclass, or a function that builds a new task, called without arguments.
        max_steps: Each training run stops after this many calls of `training_step`, if the task has more.

    Returns:
        The reason for each check that was skipped, by the check's name.

    Example:
        >>> from metacog.tasks import NBack
        >>> list(check_task(partial(NBack, episodes=2, test_episodes=2), max_steps=2))
        ['check_seeds_are_independent']
    """
    return run_checks(get_task_checks(factory, max_steps), factory)


def parametrize_with_checks(components: Iterable[Subject], max_steps: int = DEFAULT_MAX_STEPS) -> Any:
    """A pytest decorator that gives a test the arguments `component` and `check`, once for each pair.

    Args:
        components: Component instances, as for `check_component`, and task classes or factories, as for `check_task`.
        max_steps: As for `check_task`.

    Example:
        >>> from metacog.components import Cascade
        >>> from metacog.tasks import Blindsight
        >>> @parametrize_with_checks([Cascade(ticks=5), partial(Blindsight, epochs=4)])
        ... def test_contract(component, check):
        ...     check(component)
    """
    import pytest

    cases = []
    for subject in components:
        checks = (
            get_component_checks(subject) if isinstance(subject, nn.Module) else get_task_checks(subject, max_steps)
        )
        cases += [pytest.param(subject, check, id=f"{get_name(subject)}-{check.__name__}") for check in checks]
    return pytest.mark.parametrize(("component", "check"), cases)
