"""The properties that a vector environment in a CUDA graph relies on."""

import minatar
import pytest
import torch
from minatar_reference import select_states
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from metacog.tasks.minatar import TENSOR_GAMES

pytestmark = pytest.mark.parametrize("name", TENSOR_GAMES)


class OperatorRecorder(TorchDispatchMode):
    """Records each operator other than a view, and the device types of all outputs."""

    def __init__(self):
        super().__init__()
        self.operators, self.device_types = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.operators.append(operator)
        self.device_types |= {tensor.device.type for tensor in tree_leaves(result)}
        return result


def run_step(game, state, action, uniforms):
    state, reward, terminated = game.advance_state(state, action, uniforms)
    state = select_states(terminated, game.create_state(uniforms), state)
    return state, game.render_state(state), reward, terminated


def test_the_channel_count_equals_the_package(name):
    game, environment = TENSOR_GAMES[name], minatar.Environment(name)
    assert game.channel_count == environment.n_channels


def test_step_runs_on_the_meta_device_without_host_tensors(name):
    game = TENSOR_GAMES[name]
    uniforms, action = torch.empty(50_000, game.draw_count, device="meta"), torch.empty(50_000, device="meta").long()
    with OperatorRecorder() as recorder:
        _, observation, reward, terminated = run_step(game, game.create_state(uniforms), action, uniforms)
    assert recorder.device_types == {"meta"}
    assert (observation.shape, observation.dtype) == ((50_000, 10, 10, game.channel_count), torch.bool)
    assert (reward.shape, reward.dtype) == ((50_000,), torch.float32)
    assert (terminated.shape, terminated.dtype) == ((50_000,), torch.bool)
    assert observation.is_contiguous()


def test_operator_count_does_not_regress(name):
    """In a CUDA graph the cost of a small step is proportional to its operator count."""
    game = TENSOR_GAMES[name]
    uniforms, action = torch.zeros(3, game.draw_count), torch.zeros(3, dtype=torch.int64)
    with OperatorRecorder() as recorder:
        game.render_state(game.advance_state(game.create_state(uniforms), action, uniforms)[0])
    assert 0 < len(recorder.operators) <= (200 if name == "seaquest" else 100)


def test_compiled_step_is_one_graph_and_equals_the_eager_step(name):
    game, generator = TENSOR_GAMES[name], torch.Generator().manual_seed(0)
    compiled_step = torch.compile(run_step, backend="eager", fullgraph=True, dynamic=False)
    state = game.create_state(torch.rand(3, game.draw_count, generator=generator))
    for _ in range(40):
        inputs = torch.randint(6, (3,), generator=generator), torch.rand(3, game.draw_count, generator=generator)
        expected = run_step(game, state, *inputs)
        torch.testing.assert_close(compiled_step(game, state, *inputs), expected, rtol=0, atol=0)
        state = expected[0]


def test_state_can_be_updated_in_place_past_termination(name):
    """Fields keep their shapes and dtypes, no two share storage, and inputs are not modified."""
    game, generator = TENSOR_GAMES[name], torch.Generator().manual_seed(0)
    state = game.create_state(torch.rand(16, game.draw_count, generator=generator))
    if name == "freeway":
        state.step_count.fill_(2400)
    has_terminated = torch.zeros(16, dtype=torch.bool)
    for _ in range(400):
        uniforms = torch.rand(16, game.draw_count, generator=generator)
        uniforms[0], uniforms[1] = 0, 1 - 2**-24
        snapshot = [field.clone() for field in state]
        advanced, _, terminated = game.advance_state(state, torch.randint(6, (16,), generator=generator), uniforms)
        game.render_state(advanced)
        has_terminated |= terminated
        assert all(map(torch.equal, state, snapshot))
        assert len({field.untyped_storage().data_ptr() for field in (*state, *advanced)}) == 2 * len(state)
        for field, value in zip(state, advanced, strict=True):
            assert (field.shape, field.dtype) == (value.shape, value.dtype)
            field.copy_(value)
    assert has_terminated.sum() >= 8
