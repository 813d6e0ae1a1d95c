"""MinAtar's five games (Young and Tian, 2019) as pure functions of batched tensors.

They have the rules of the `minatar` package with its defaults: sticky actions with probability 0.1, and difficulty
ramping. No function reads a tensor from the host or branches on data, so all of them can run in a CUDA graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from . import asterix, breakout, freeway, seaquest, space_invaders

__all__ = ["TENSOR_GAMES", "TensorGame"]


class TensorGame(NamedTuple):
    """The rules of one game, for `N` environments at once.

    A state is a NamedTuple of tensors with leading dimension `N` and fixed dtypes. `uniforms` is float32
    `(N, draw_count)` in [0, 1). A step and the reset that follows it may be given the same `uniforms`. The actions are
    0 no-op, 1 left, 2 up, 3 right, 4 down and 5 fire.

    Args:
        channel_count: The size of an observation's last dimension.
        draw_count: The number of uniform draws per environment and step.
        create_state: Maps `uniforms` to the initial state.
        advance_state: Maps `(state, action, uniforms)` to `(state, reward, terminated)`. `action` is int64, `reward`
            float32 and `terminated` bool, each `(N,)`. It does not reset: the results of advancing a terminated state
            have the same shapes and dtypes, and unspecified values.
        render_state: Maps a state to its observation, bool `(N, 10, 10, channel_count)`.

    >>> import torch
    >>> game = TENSOR_GAMES["breakout"]
    >>> uniforms = torch.rand(3, game.draw_count)
    >>> state, reward, terminated = game.advance_state(game.create_state(uniforms), torch.tensor([0, 1, 3]), uniforms)
    >>> game.render_state(state).shape
    torch.Size([3, 10, 10, 4])
    """

    channel_count: int
    draw_count: int
    create_state: Callable[[Tensor], Any]
    advance_state: Callable[[Any, Tensor, Tensor], tuple[Any, Tensor, Tensor]]
    render_state: Callable[[Any], Tensor]


TENSOR_GAMES: dict[str, TensorGame] = {
    module.__name__.rpartition(".")[2]: TensorGame(
        module.CHANNEL_COUNT,
        module.DRAW_COUNT,
        module.create_state,
        module.advance_state,
        module.render_state,
    )
    for module in (asterix, breakout, freeway, seaquest, space_invaders)
}
