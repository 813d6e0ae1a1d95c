from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from metacog import RecipeError, randomness
from metacog.cohort import map_members, stack_members
from metacog.components import Cascade, Dropout, Linear
from metacog.lesion import Lesion


def find_silenced_units(share, seed, unit_count):
    network = nn.Sequential(nn.Identity())
    Lesion("0", silence=share).attach_hook(network, [seed])
    return network(torch.ones(1, unit_count))[0] == 0


@settings(max_examples=25, deadline=None)
@given(st.lists(st.floats(0.1, 1), min_size=2, max_size=2).map(sorted), st.integers(0, 2**31), st.integers(10, 200))
def test_a_larger_share_includes_the_units_of_a_smaller_one(shares, seed, unit_count):
    smaller, larger = (find_silenced_units(share, seed, unit_count) for share in shares)
    assert [smaller.sum(), larger.sum()] == [round(share * unit_count) for share in shares]
    assert larger[smaller].all()


def test_each_seed_of_a_cohort_has_its_own_units_and_noise():
    cohort = stack_members([nn.Sequential(nn.Identity(), nn.Linear(1, 1)) for _ in range(3)])
    Lesion("0", silence=0.5, noise=0.3).attach_hook(cohort, range(3, 6))
    state = torch.get_rng_state()
    outputs = map_members(cohort, partial(cohort[0], torch.ones(500, 40)))
    assert torch.equal(torch.get_rng_state(), state)
    masks = torch.stack([find_silenced_units(0.5, seed, 40) for seed in range(3, 6)])
    assert torch.equal((outputs == 0).all(1), masks)
    assert not torch.equal(masks[0], masks[1])
    first, second = outputs[:2, :, ~(masks[0] | masks[1])]
    assert float((first - second).std()) == pytest.approx(0.3 * 2**0.5, rel=0.05)


@pytest.mark.parametrize(("layer", "expected"), [("0", 0.5), ("0.0", 0.5), ("0.1", 0.5), ("1", 0.5), ("2", 0.0)])
def test_the_fused_cascade_does_not_bypass_a_lesion(layer, expected):
    with randomness.use_seed(0):
        network = nn.Sequential(nn.Sequential(nn.ReLU(), Dropout(0.1)), Linear(8, 8, bias=False), nn.Sigmoid())
        Lesion(layer, silence=1).attach_hook(network, [0])
        assert (Cascade(ticks=5)(network, torch.rand(4, 8)) == expected).all()


def test_the_units_of_a_convolution_are_its_channels():
    network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Sigmoid())
    Lesion("1", silence=0.25).attach_hook(network, [0])
    is_zero = network(torch.ones(2, 1, 6, 6)) == 0
    assert is_zero.all((0, 2, 3)).sum() == is_zero.any((0, 2, 3)).sum() == 2


def test_a_recurrent_layer_is_lesioned_in_its_outputs():
    network = nn.ModuleDict({"lstm": nn.LSTM(2, 8)})
    Lesion("lstm", silence=0.5).attach_hook(network, [0])
    outputs, (state, _) = network["lstm"](torch.ones(3, 5, 2))
    assert ((outputs == 0).all((0, 1)).sum(), state.shape) == (4, (1, 5, 8))


def test_a_layer_that_is_only_used_functionally_is_refused():
    attention, inputs = nn.MultiheadAttention(4, 1), torch.ones(2, 4)
    check_called = Lesion("out_proj", noise=1).attach_hook(attention, [0])
    attention(inputs, inputs, inputs)
    with pytest.raises(RecipeError, match="never calls out_proj"):
        check_called()


def test_a_share_that_rounds_to_no_unit_is_refused():
    with pytest.raises(RecipeError, match=r"0\.01 is none of 0's 10 unit"):
        find_silenced_units(0.01, 0, 10)
