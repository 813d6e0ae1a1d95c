"""The checks. Each takes a new harness, and is named for the property that it tests."""

import io
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor

from metacog import cohort

from .harnesses import CascadeHarness, ContextHarness, DistillerHarness, Harness, TargetHarness, WagerHarness

ROW_COUNT, STEP_COUNT = 7, 3


def require_condition(condition: object, message: str) -> None:
    if not condition:  # not `assert`, which `python -O` removes
        raise AssertionError(message)


def are_close(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=tolerance, atol=tolerance)


def run_updates(harness: Harness, forward: Callable[[], Tensor]) -> Tensor:
    """Take `STEP_COUNT` SGD steps, and return the output of each."""
    outputs = []
    for _ in range(STEP_COUNT):
        outputs.append(output := forward())
        if output.requires_grad:
            harness.zero_grad()
            output.tanh().sum().backward()
            torch.optim.SGD(harness.parameters(), lr=0.01).step()
    return torch.stack(outputs).detach()


def copy_state_dict(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Through a file, as a run stores it."""
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=True))


def check_shapes(harness: Harness) -> None:
    for training in (True, False):
        for row_count in (1, ROW_COUNT):
            output, expected = (
                harness.train(training)(harness.sample_input(row_count)),
                harness.get_output_shape(row_count),
            )
            require_condition(
                output.shape == expected, f"{row_count} row(s) gave the shape {tuple(output.shape)}, not {expected}"
            )
            require_condition(output.isfinite().all(), "the output is not finite")


def check_inputs_are_left_alone(harness: Harness) -> None:
    x = harness.sample_input(ROW_COUNT)
    before = x.clone()
    harness.train()(x)
    require_condition(torch.equal(x, before), "an input was changed in place")


def check_rows_are_independent(harness: Harness) -> None:
    x = harness.eval().sample_input(ROW_COUNT)
    x[2:] *= 10  # similar rows would hide a shared mean
    require_condition(are_close(harness(x)[:2], harness(x[:2])), "a row's output depends on the other rows")


def check_gradients(harness: Harness) -> None:
    output = harness.train()(harness.sample_input(ROW_COUNT))
    require_condition(output.requires_grad, "the output has no gradient")
    output.sum().backward()
    for name, weight in harness.named_parameters():
        if weight.requires_grad:
            name = name.removeprefix("component.")
            require_condition(weight.grad is not None, f"no gradient reaches {name}")
            require_condition(
                weight.grad is not None and weight.grad.isfinite().all(), f"the gradient of {name} is not finite"
            )


def check_evaluation_is_deterministic(harness: Harness) -> None:
    x, before = harness.eval().sample_input(ROW_COUNT), deepcopy(harness.state_dict())
    require_condition(torch.equal(harness(x), harness(x)), "in evaluation mode, one input gave two outputs")
    for name, value in harness.state_dict().items():
        unchanged = not isinstance(value, Tensor) or torch.equal(value, before[name])
        require_condition(unchanged, f"evaluating changed {name.removeprefix('component.')}")


def check_seeding(harness: Harness) -> None:
    x, outputs = harness.train().sample_input(ROW_COUNT), []
    for copy in (deepcopy(harness), harness):
        torch.manual_seed(1)
        outputs.append(copy(x))
    require_condition(
        torch.equal(*outputs), "torch.manual_seed does not determine the output; draw from torch's generator"
    )


def check_state_dict_round_trip(harness: Harness) -> None:
    restored, x = deepcopy(harness), harness.train().sample_input(ROW_COUNT)
    run_updates(harness, lambda: harness(x))
    copy_state_dict(harness, restored)
    for training in (False, True):
        outputs = []
        for copy in (harness, restored):
            torch.manual_seed(1)
            outputs.append(copy.train(training)(x))
        require_condition(
            torch.equal(*outputs), "some state is missing from state_dict; keep it in a parameter or a buffer"
        )


def check_autocast(harness: Harness) -> None:
    x = harness.sample_input(ROW_COUNT)
    exact = harness.eval()(x)
    for training in (False, True):
        with torch.autocast("cpu", torch.bfloat16):
            output = harness.train(training)(x)
        require_condition(
            output.dtype == exact.dtype, f"under autocast the output is {output.dtype}, not {exact.dtype}"
        )
        require_condition(training or are_close(output, exact, 0.1), "under autocast the output is far from float32's")


def check_cohort_equals_separate_networks(harness: Harness) -> None:
    members = [deepcopy(harness.train()) for _ in range(3)]
    with torch.no_grad():
        for member in members:
            member.register_buffer("x", harness.sample_input(ROW_COUNT))
            for weight in member.parameters():
                weight.add_(0.05 * torch.randn_like(weight))
    stacked = cohort.stack_members(deepcopy(members))
    torch.manual_seed(1)
    outputs = run_updates(stacked, lambda: cohort.map_members(stacked, lambda: stacked(stacked.x), randomness="same"))
    for index, member in enumerate(members):
        torch.manual_seed(1)
        expected = run_updates(member, lambda: member(member.x))  # noqa: B023
        require_condition(
            are_close(outputs[:, index], expected, 1e-3), "a network learns differently in a cohort than alone"
        )


def check_trace_ends_at_settled_activation(harness: CascadeHarness) -> None:
    x = harness.eval().sample_input(ROW_COUNT)
    trace = harness.component.trace(harness.network, x)
    require_condition(are_close(trace[-1], harness(x)), "the last tick of `trace` is not the settled activation")


def check_settles_a_recurrent_step(harness: CascadeHarness) -> None:
    initial = harness.sample_input(ROW_COUNT)
    before = initial.clone()
    settled = harness.component.settle(torch.tanh, initial)
    require_condition(
        settled.shape == initial.shape and settled.isfinite().all(), "`settle` gave a wrong shape or a NaN"
    )
    require_condition(torch.equal(initial, before), "`settle` changed the initial activation in place")


def check_detach_controls_the_gradient(harness: WagerHarness) -> None:
    x = harness.sample_input(ROW_COUNT).requires_grad_()
    harness.train()(x).sum().backward()
    reaches = x.grad is not None and bool(x.grad.any())
    require_condition(
        reaches != harness.component.detach, f"a gradient {'reaches' if reaches else 'misses'} the first order"
    )


def check_labels_are_boolean(harness: TargetHarness) -> None:
    dtype = harness(harness.sample_input(ROW_COUNT)).dtype
    require_condition(dtype == torch.bool, f"labels are {dtype}, not torch.bool")


def check_penalty_grows_with_distance(harness: DistillerHarness) -> None:
    distiller, student = harness.eval().component, harness.student
    distiller.normalise = False  # which would cap each term at 1
    distiller.snapshot(student)
    penalties = []
    for _ in range(3):
        penalties.append(float(distiller(student, torch.zeros(()), lambda net: next(net.parameters())).detach()))
        harness.perturb_student(0.1)
    require_condition(abs(penalties[0]) < 1e-6, "a student that equals its teacher is penalised")
    require_condition(penalties == sorted(penalties), "the penalty falls as the student moves away")


def check_teacher_stays_frozen(harness: DistillerHarness) -> None:
    teacher, x = harness.train().component.teacher, harness.sample_input(ROW_COUNT)
    before = deepcopy(teacher.state_dict())
    run_updates(harness, lambda: harness(x))
    require_condition(not any(module.training for module in teacher.modules()), "the teacher is in training mode")
    require_condition(
        all(map(torch.equal, before.values(), teacher.state_dict().values())), "training changed the teacher"
    )


def check_context_drifts(harness: ContextHarness) -> None:
    contexts = harness(harness.sample_input(200))
    near, far = ((contexts[:, lag:] - contexts[:, :-lag]).norm(dim=2).mean() for lag in (1, 3))
    require_condition(near < far, "the context is no further from that of three trials ago than from the last")
