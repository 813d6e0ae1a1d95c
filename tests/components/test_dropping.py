from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from metacog import cohort
from metacog.components import dropping

WIDTH = 32


class ConstantBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(WIDTH)), nn.Buffer(torch.ones(WIDTH))

    def forward(self, x):
        return F.dropout(x - self.mean, 0.5) if self.training else x - self.mean


class InPlaceMean(ConstantBuffer):
    def forward(self, x):
        if self.training:
            self.mean.copy_(x.mean(0))
        return x - self.mean


class ReassignedMean(ConstantBuffer):
    def __init__(self):
        super().__init__()
        self.call_count = 0

    def forward(self, x):
        if self.training:
            self.mean, self.call_count = x.mean(0), self.call_count + 1
        return x - self.mean + self.call_count


class FunctionalBatchNorm(ConstantBuffer):
    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=self.training)


class FrozenParameterMean(InPlaceMean):
    def __init__(self):
        nn.Module.__init__(self)
        self.mean = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)


class MovingAverageCodebook(ConstantBuffer):
    def __init__(self):
        super().__init__()
        self.codebook = nn.Embedding(1, WIDTH)

    def forward(self, x):
        if self.training:
            self.codebook.weight.data.lerp_(x.mean(0), 0.1)
        return x - self.codebook.weight


class RecurrentWithBuffer(ConstantBuffer):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = InPlaceMean(), nn.LSTM(WIDTH, 4)

    def forward(self, x):
        return self.lstm(super().forward(self.norm(x)))[0]


class MeanWithDropout(InPlaceMean):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def assert_same_state(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not any(submodule.training or submodule._forward_hooks for submodule in module.modules())


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.LSTM(WIDTH, 4, 2, dropout=0.5),
        nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.5, batch_first=True),
        ConstantBuffer(),
        MeanWithDropout(),
        RecurrentWithBuffer(),
    ],
    ids=lambda layer: type(layer).__name__,
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_is_active_and_state_is_unchanged(layer, grad_mode):
    network, x = nn.Sequential(nn.BatchNorm1d(WIDTH), layer).eval(), torch.randn(5, WIDTH)
    original = deepcopy(network)
    with grad_mode(), dropping(network):
        assert not torch.equal(network(x)[0], network(x)[0])
        assert torch.equal(F.dropout(x, training=False), x)
    assert_same_state(network, original)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(WIDTH),
        InPlaceMean(),
        ReassignedMean(),
        FunctionalBatchNorm(),
        FrozenParameterMean(),
        MovingAverageCodebook(),
        nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ],
    ids=lambda layer: type(layer).__name__,
)
@pytest.mark.parametrize("row_count", [1, 5])
def test_a_layer_with_running_statistics_is_evaluated(layer, row_count):
    x = torch.randn(row_count, WIDTH)
    with torch.no_grad():
        expected, original = layer.eval()(x), deepcopy(layer)
        with dropping(layer):
            assert all(torch.equal(layer(x), expected) for _ in range(2))
    assert_same_state(layer, original)


def test_gradients_reach_the_parameters_of_a_module_with_buffers():
    network = RecurrentWithBuffer()
    with dropping(network):
        network(torch.randn(5, WIDTH)).sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())


def test_a_constant_buffer_changes_no_random_draw():
    x, outputs = torch.randn(5, WIDTH), []
    for layer in (ConstantBuffer(), nn.Dropout(0.5)):
        torch.manual_seed(0)
        with dropping(layer):
            outputs.append(layer(x))
    assert torch.equal(*outputs)


def test_an_update_outside_forward_is_reverted_after_an_exception_too():
    def update_and_raise():
        with dropping(layer):
            layer.mean.add_(1)
            raise KeyError

    layer = ConstantBuffer().eval()
    with pytest.raises(KeyError):
        update_and_raise()
    assert_same_state(layer, ConstantBuffer())


@pytest.mark.parametrize("layer_class", [ConstantBuffer, MeanWithDropout, ReassignedMean])
@pytest.mark.parametrize("is_cohort", [True, False])
def test_dropping_works_under_vmap(layer_class, is_cohort):
    def sample_twice(x):
        with dropping(layer):
            return torch.stack([layer(x), layer(x)])

    layer, x = layer_class().eval(), torch.rand(5, WIDTH) + 1
    layer = cohort.stack_members([layer, deepcopy(layer)]) if is_cohort else layer
    original = deepcopy(layer)
    if is_cohort:
        outputs = cohort.map_members(layer, lambda: sample_twice(x))
    else:
        outputs = torch.vmap(sample_twice, randomness="different")(x.expand(2, -1, -1))
    has_dropout = layer_class is not ReassignedMean
    assert torch.equal(outputs[:, 0], outputs[:, 1]) != has_dropout
    assert ((outputs == 0) | (outputs == (1 + has_dropout) * x)).all()
    assert_same_state(layer, original)
