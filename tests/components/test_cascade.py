import math
import random
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from metacog.components import Cascade, Dropout, Linear, SecondOrderWager, kernels
from metacog.components.kernels.masks import draw_dropped_ticks
from metacog.components.linear_update import find_coefficients
from metacog.metrics import reaction_times
from metacog.randomness import use_seed

deterministic_settings = settings(max_examples=25, deadline=None, derandomize=True, database=None)
cascades = st.builds(
    Cascade,
    ticks=st.sampled_from([1, 2, 50, 64, 70]),
    rate=st.sampled_from([None, 0.3, 1.0]),
    start=st.sampled_from(["first", "rest"]),
)


def compute_masks(keys, ticks, units, p):
    """The kernels' masks, as [ticks, rows, units]."""
    words = [
        [
            [int(draw_dropped_ticks(key, unit, first, ticks, p)) for first in range(0, ticks, 64)]
            for unit in range(units)
        ]
        for key in keys.tolist()
    ]
    dropped = np.unpackbits(np.array(words, np.uint64).view(np.uint8), axis=-1, bitorder="little")[..., :ticks]
    return torch.tensor(1.0 - dropped, dtype=torch.float32).permute(2, 0, 1) / (1 - p)


def run_reference_loop(cascade, drives):
    activation = drives[0] if cascade.start == "first" else cascade.rate * drives[0]
    for drive in drives[1:]:
        activation = activation + cascade.rate * (drive - activation)
    return activation


def assert_same_values_and_gradients(actual, expected, leaves):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6)
    direction = torch.randn_like(expected)
    grads = (torch.autograd.grad(output, leaves, direction) for output in (actual, expected))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=5e-5)


@deterministic_settings
@given(cascades, st.sampled_from([0.1, 0.5, 0.93]), st.integers(1, 50), st.booleans(), st.sampled_from([1, 8]))
def test_the_fused_sigmoid_equals_the_loop_given_its_masks(cascade, p, width, bias, scale):
    torch.manual_seed(width)
    x, linear = scale * torch.randn(5, 9), Linear(9, width, bias)
    x[0] = -1  # no active unit
    x.requires_grad_()
    state = torch.get_rng_state()
    actual = cascade(nn.Sequential(nn.ReLU(), nn.Dropout(p), linear, nn.Sigmoid()), x)
    assert "sigmoid_cascade" in str([actual.grad_fn, actual.grad_fn.next_functions])
    torch.set_rng_state(state)
    expected = run_reference_loop(
        cascade, linear(x.relu() * compute_masks(kernels.draw_row_keys(x), cascade.ticks, 9, p)).sigmoid()
    )
    assert_same_values_and_gradients(actual, expected, [x, *linear.parameters()])


@deterministic_settings
@given(cascades, st.sampled_from([0.1, 0.5]), st.sampled_from([nn.Identity(), nn.ReLU()]))
def test_the_averaged_mask_equals_the_loop_given_its_masks(cascade, p, prefix):
    x = torch.randn(4, 7).round().requires_grad_()
    torch.manual_seed(0)
    actual = cascade(nn.Sequential(prefix, Dropout(p)), x)
    torch.manual_seed(0)
    expected = run_reference_loop(cascade, prefix(x) * compute_masks(kernels.draw_row_keys(x), cascade.ticks, 7, p))
    assert_same_values_and_gradients(actual, expected, [x])


@deterministic_settings
@given(cascades)
def test_the_batched_path_equals_the_loop_given_its_masks(cascade):
    x, linear = torch.randn(4, 7, dtype=torch.float64, requires_grad=True), Linear(7, 3).double()
    torch.manual_seed(0)
    actual = cascade(nn.Sequential(nn.ReLU(), Dropout(0.1), linear, nn.Sigmoid()), x)
    torch.manual_seed(0)
    masks = nn.functional.dropout(x.new_ones(cascade.ticks, 4, 7), 0.1)
    assert_same_values_and_gradients(
        actual, run_reference_loop(cascade, linear(x.relu() * masks).sigmoid()), [x, linear.weight]
    )


@pytest.mark.parametrize("p", [0.1, 0.5, 0.73])
def test_masks_are_independent_bernoulli_draws(p):
    torch.manual_seed(0)
    keys = kernels.draw_row_keys(torch.empty(1500, 1))
    dropped = (compute_masks(keys, 70, 4, p) == 0).permute(1, 0, 2).flatten(1).double()
    single = (kernels.draw_dropout_mask(keys, 280, p) == 0).double()
    for draws in (dropped, single):
        assert stats.binomtest(int(draws.sum()), draws.numel(), p).pvalue > 1e-3
        assert (draws.mean(0) - p).abs().max() < 4.5 * (p * (1 - p) / len(draws)) ** 0.5
        correlations = draws.T.corrcoef()[tuple(torch.triu_indices(280, 280, 1))] * len(draws) ** 0.5
        assert correlations.std() == pytest.approx(1, abs=0.02)
        assert correlations.abs().max() < 5.5
        assert draws.sum(1).var() == pytest.approx(280 * p * (1 - p), rel=0.12)


def test_the_settled_mask_is_distributed_as_with_pytorchs_dropout():
    torch.manual_seed(0)
    ones = torch.ones(200, 50)
    expected = Cascade()(lambda x: nn.functional.dropout(x, 0.5), ones)
    assert stats.ks_2samp(Cascade()(Dropout(0.5), ones).flatten(), expected.flatten()).pvalue > 0.01


def test_the_fused_sigmoid_is_accurate_in_both_tails_and_keeps_nan():
    linear = Linear(1, 400)
    linear.bias.data = torch.linspace(-60, 60, 400)
    module = nn.Sequential(nn.ReLU(), Dropout(0.1), linear, nn.Sigmoid())
    settled = Cascade()(module, torch.tensor([[0.0], [torch.nan]]))
    torch.testing.assert_close(settled[0], linear.bias.sigmoid(), rtol=1e-5, atol=0)
    assert settled[0].max() == 1
    assert settled[1].isnan().all()


def test_a_deterministic_module_settles_to_a_multiple_of_one_pass():
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5)).eval(), torch.randn(4, 3)
    assert torch.equal(Cascade()(module, x), module(x))
    torch.testing.assert_close(Cascade(start="rest")(module, x), (1 - 0.98**50) * module(x))


def test_trace_and_settle_follow_the_definition():
    cascade, x = Cascade(ticks=3, rate=0.5, start="rest"), torch.ones(1)
    assert cascade.trace(lambda x: x, x).flatten().tolist() == [0.5, 0.75, 0.875]
    assert cascade.settle(lambda activation: activation + 2, x).item() == 4


def test_no_fast_path_ignores_an_override():
    class Summing(Cascade):
        def update(self, activation, drive):
            return activation + drive

    class Negating(Cascade):
        def settle(self, step, initial=None):
            return -step(initial)

    patched, x = Cascade(4), torch.ones(2, 2)
    patched.update = lambda activation, drive: activation + drive
    assert torch.equal(Summing(4)(nn.ReLU(), x), 4 * x)
    assert torch.equal(patched(nn.ReLU(), x), 4 * x)
    assert torch.equal(Negating(4)(nn.ReLU(), x), -x)


LEAK = 0.9
LINEAR_UPDATES = [
    lambda self, activation, drive: activation + self.rate * (drive - activation),
    lambda self, activation, drive: LEAK * activation - -drive / self.ticks,
    lambda self, activation, drive: activation.lerp(drive, 1 - math.exp(-self.rate)),
    lambda self, activation, drive: drive if self.training else activation,
]


def add_in_place(self, activation, drive):
    activation += drive
    return activation


def count_ticks(self, activation, drive):
    self.rate = self.rate / 2
    return torch.lerp(activation, drive, self.rate)


OTHER_UPDATES = [
    add_in_place,
    count_ticks,
    torch.no_grad()(LINEAR_UPDATES[0]),
    lambda self, activation, drive: activation + drive + 1,
    lambda self, activation, drive: activation * drive,
    lambda self, activation, drive: activation + drive * (drive != 0),
    lambda self, activation, drive: (activation + drive).clamp(max=100),
    lambda self, activation, drive: activation.detach() + drive,
    lambda self, activation, drive: activation + drive / len(drive),
    lambda self, activation, drive: activation + drive * random.random(),
    lambda self, activation, drive: activation + drive * self.gamma,
    lambda self, activation, drive: activation + drive * self.tau,
    lambda self, activation, drive: self.history.append(drive) or activation + drive,
    lambda self, activation, drive: drive - activation,
]


def build_subclass(update, **arguments):
    members = {"update": update, "tau": property(lambda _: random.random())}
    cascade = type("Own", (Cascade,), members)(**arguments)
    cascade.gamma, cascade.history = nn.Parameter(torch.ones(())), []
    return cascade


@pytest.mark.parametrize("start", ["first", "rest"])
@pytest.mark.parametrize("update", LINEAR_UPDATES)
def test_a_linear_update_takes_the_fused_path_and_equals_its_own_loop(update, start):
    cascade, x, linear = (
        build_subclass(update, ticks=9, start=start),
        torch.randn(5, 6, requires_grad=True),
        Linear(6, 3),
    )
    torch.manual_seed(0)
    actual = cascade(nn.Sequential(nn.ReLU(), Dropout(0.3), linear, nn.Sigmoid()), x)
    torch.manual_seed(0)
    drives = iter(linear(x.relu() * compute_masks(kernels.draw_row_keys(x), 9, 6, 0.3)).sigmoid())
    assert_same_values_and_gradients(actual, cascade.settle(lambda _: next(drives)), [x, *linear.parameters()])


@pytest.mark.parametrize("update", OTHER_UPDATES)
def test_any_other_update_runs_as_written_and_only_once_a_tick(update):
    cascade, x = build_subclass(update, ticks=4), torch.randn(5, 6)
    reference, dropout = deepcopy(cascade), Dropout(0.3)
    assert find_coefficients(cascade) is None
    with use_seed(0):
        actual = cascade(dropout, x)
    with use_seed(0):
        assert torch.equal(actual, reference.settle(lambda _: dropout(x)))
    assert len(cascade.history) == len(reference.history)


def test_the_proof_of_linearity_covers_inherited_updates():
    def subclass(parent):
        class Halved(parent):
            def update(self, activation, drive):
                return super().update(activation, drive) / 2

        return Halved(rate=0.5)

    assert find_coefficients(subclass(Cascade)) == (0.25, 0.25)
    assert find_coefficients(subclass(type(build_subclass(count_ticks)))) is None


@pytest.mark.parametrize("max_size", [kernels.MAX_JACOBIAN_SIZE, 200])
def test_a_cohorts_fused_gradients_equal_each_networks_whether_or_not_the_jacobian_is_kept(monkeypatch, max_size):
    def run_cascade(hidden, weight, bias, keys):
        return kernels.run_sigmoid_cascade(hidden, weight, bias, keys, 0.2, torch.full((70,), 1 / 70), True)[0]

    leaves = [torch.rand(shape, requires_grad=True) for shape in [(2, 5, 6), (2, 3, 6), (2, 3)]]
    operands = *leaves, kernels.draw_row_keys(leaves[0])
    expected = torch.stack([run_cascade(*network) for network in zip(*operands, strict=True)])
    monkeypatch.setattr(kernels, "MAX_JACOBIAN_SIZE", max_size)
    assert_same_values_and_gradients(torch.vmap(run_cascade)(*operands), expected, leaves)


def test_a_hooked_or_unknown_layer_runs_at_every_tick():
    class Noisy(nn.Linear):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    calls, hooked = [], nn.Linear(2, 2)
    hooked.register_forward_hook(lambda *_: calls.append(1))
    for layer in (hooked, Noisy(2, 2)):
        Cascade(6)(nn.Sequential(layer, nn.ReLU()), torch.ones(1, 2))
    assert len(calls) == 12


def test_two_units_wager_high_minus_low():
    wager, x, y = SecondOrderWager(4).eval(), torch.rand(3, 4), torch.rand(3, 4)
    high, low = wager.bet(wager.comparator[0](x - y).relu()).T
    assert torch.equal(wager(x, y), high - low)


class Halving(Cascade):
    def update(self, activation, drive):
        return (activation + drive) / 2


@pytest.mark.parametrize("cascade", [Cascade(8, 0.3, "rest"), Cascade(1), Halving(8, start="rest")], ids=repr)
@pytest.mark.parametrize("criterion", [-1, 0.4, 2])
def test_until_stops_each_row_at_its_reaction_time_and_runs_no_further_passes(cascade, criterion):
    x, row_counts = torch.linspace(0, 1, 11)[:, None], []

    def record_rows(rows):
        row_counts.append(len(rows))
        return rows

    stopped, ticks = cascade.until(record_rows, x, lambda _, activation: activation[:, 0] > criterion)
    assert sum(row_counts) == ticks.sum()
    trace = cascade.trace(record_rows, x, lambda activation: activation[:, 0])
    assert torch.equal(ticks, reaction_times(trace, criterion))
    assert torch.equal(stopped[:, 0], trace[ticks - 1, torch.arange(11)])


@pytest.mark.parametrize("layer_class", [nn.ReLU, nn.SiLU, nn.Dropout])
@pytest.mark.parametrize("has_prefix", [True, False])
def test_an_in_place_layer_gives_the_result_of_an_ordinary_one(layer_class, has_prefix):
    results = []
    for inplace in (False, True):
        with use_seed(0):
            layers = [nn.Linear(4, 4), layer_class(inplace=inplace), nn.Linear(4, 2)][not has_prefix :]
            network, x, cascade = nn.Sequential(*layers), torch.randn(5, 4, requires_grad=True), Cascade(ticks=4)
            trace = cascade.trace(network, x)
            stopped, _ = cascade.until(network, x, lambda _, activation: activation[:, 0] > 0)
            settled = cascade(network.eval(), x)
        results.append((trace, stopped, settled, *torch.autograd.grad(trace.sum() + settled.sum(), x)))
    torch.testing.assert_close(*results)


def test_a_network_with_half_precision_weights_settles_in_float32():
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)).bfloat16()
    cascade, x = Cascade(ticks=3), torch.randn(5, 4, dtype=torch.bfloat16)
    stopped, _ = cascade.until(network, x, lambda x, _: torch.zeros(len(x), dtype=torch.bool))
    outputs = cascade(network, x), cascade.trace(network, x), stopped, cascade(network.eval(), x)
    assert {output.dtype for output in outputs} == {torch.float32}
