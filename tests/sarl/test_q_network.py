import pytest
import torch
from torch.nn import functional as F

from metacog.components import Cascade, RewardAboveAverage, SmallValueError
from metacog.components.layers import WideProduct
from metacog.tasks.sarl.encoders import ConvEncoder, MixingEncoder
from metacog.tasks.sarl.network import CompactQNetwork


@pytest.mark.parametrize("encoder_class", [ConvEncoder, MixingEncoder])
@pytest.mark.parametrize(
    ("shape", "channels", "pooled"), [((10, 10, 4), 8, 32), ((3, 7, 10), 32, 0), ((5, 4, 2), 16, 5)]
)
def test_the_sparse_mapped_and_dense_convolutions_are_equal(encoder_class, shape, channels, pooled):
    torch.manual_seed(0)
    layer, states = encoder_class(shape[2], channels, 1, pooled), torch.rand(5, *shape) < 0.2
    for weight in layer.parameters():
        weight.data.normal_()
    planes = states.permute(0, 3, 1, 2).float()
    planes = F.conv2d(planes, layer.mix[..., None, None]) if encoder_class is MixingEncoder else planes
    maps = F.conv2d(planes, layer.weight, layer.bias).relu()
    expected = torch.cat([maps[:, :channels].permute(0, 2, 3, 1).flatten(1), 2 * maps[:, :pooled].amax((2, 3))], dim=1)
    stacked = {name: weight[None] for name, weight in layer.named_parameters()}
    mapped = torch.vmap(torch.func.functional_call, (None, 0, None))(layer, stacked, states)[0]
    sparse = layer(states)
    assert "Sparse" in sparse.grad_fn.next_functions[0][0].name()
    outputs = expected, sparse, mapped, layer(states.float())
    first, *others = ([y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))] for y in outputs)
    torch.testing.assert_close(others, [first] * 3, atol=1e-3, rtol=1e-3)


def test_a_grid_with_other_channels_is_refused():
    with pytest.raises(RuntimeError, match="shapes"):
        ConvEncoder(4, 16)(torch.ones(2, 10, 10, 5, dtype=torch.bool))


def test_a_gradient_transform_equals_autograd():
    layer, states = ConvEncoder(4, 16), torch.rand(2, 10, 10, 4) < 0.2
    weights = dict(layer.named_parameters())
    gradients = torch.func.grad(lambda values: torch.func.functional_call(layer, values, states).sum())(weights)
    torch.testing.assert_close(tuple(gradients.values()), torch.autograd.grad(layer(states).sum(), weights.values()))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("transposed", [False, True])
def test_the_wide_product_equals_the_plain_one(transposed):
    torch.manual_seed(0)
    x, weight, bias = leaves = [torch.randn(*shape, requires_grad=True) for shape in ((70, 256), (256, 256), (256,))]
    results = []
    for product in (WideProduct.apply, F.linear):
        y = product(x, weight.T if transposed else weight, bias)
        results.append([y, *torch.autograd.grad(y.sin().sum(), leaves)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


def test_the_compact_cascade_changes_the_values_with_every_tick():
    torch.manual_seed(0)
    network, states = CompactQNetwork((5,), 3, 16, 8, Cascade(ticks=1, rate=0.5), False), torch.rand(4, 5)
    network.lateral.data.normal_(0, 0.3)
    once, network.cascade = network(states), Cascade(ticks=2, rate=0.5)
    assert (network(states) - once).abs().max() > 0.01


def test_the_reward_label_follows_the_moving_average_in_time_order():
    rewards, average, expected = torch.tensor([0, 1, 1, 0, 10, 1, 0, 0, 0, 0, 1.0]), 0, []
    for reward in rewards.tolist():
        expected.append(reward > average)
        average += 0.45 * (reward - average)
    windows = F.pad(rewards, (20, 0)).unfold(0, 21, 1)
    assert RewardAboveAverage()({"recent_rewards": windows}).tolist() == expected
    assert expected.count(True) == 4  # the 1 that follows the 10 is below the average


def test_the_value_error_label_splits_at_the_running_median():
    torch.manual_seed(0)
    target = SmallValueError()
    for _ in range(20):
        labels = target({"value_error": 7 * torch.rand(500)})
    assert labels.float().mean() == pytest.approx(0.5, abs=0.1)
    assert not target.eval()({"value_error": torch.full((9,), 5.0)}).any()
