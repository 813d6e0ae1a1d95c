"""The replay buffer of off-policy agents."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .environments import Step
from .part import Part
from .streams import to_indices, to_weighted_indices

REWARD_HISTORY_LENGTH = 100
DRAWS_PER_SEGMENT = 3
MIN_ERROR, MAX_ERROR = 0.01, 1e6  # in a priority, so that every transition is sampled and their sum is finite
SCALAR_DTYPES = {"action": torch.int64, "reward": torch.float32, "terminated": torch.bool, "truncated": torch.bool}


class Segments(NamedTuple):
    """Consecutive transitions of one environment each, with the shape `(seed_count, length, segment_count, ...)`.

    Attributes:
        state: Has one step more than the others: the successor of the last transition.
        is_valid: False for the step that only resets an environment after a truncation.
    """

    state: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    is_valid: Tensor


def count_transition_bytes(template: np.ndarray) -> int:
    """The memory that one transition takes in a `ReplayBuffer`."""
    scalar_bytes = sum(dtype.itemsize for dtype in (*SCALAR_DTYPES.values(), torch.float32))  # with a priority
    return scalar_bytes + (math.ceil(template.size / 8) if template.dtype == bool else template.nbytes)


class ReplayBuffer(Part):
    """A preallocated ring buffer for each seed. A transition's index is `step × env_count + env`, from the first step.

    Each observation is stored once, a boolean one at one bit a cell. The newest successors replace the oldest states.

    Args:
        capacity: The most observations that are kept for each seed.
        states: The first observations, with shape `(seed_count, env_count, ...)`, on the buffer's device.
        priority_exponent: A transition is sampled in proportion to its absolute TD error to this power (Schaul et al.,
            2016, without importance weights). A new transition has the priority 1.

    Example:
        >>> states, never = torch.zeros(1, 1, 3), torch.zeros(1, 1, dtype=torch.bool)
        >>> replay = ReplayBuffer(capacity=9, states=states)
        >>> for reward in (1.0, 2.0):
        ...     replay.add_step(Step(never.long(), torch.tensor([[reward]]), states, never, never))
        >>> replay.read_segments(torch.tensor([[0]]), length=2).reward.flatten()
        tensor([1., 2.])
    """

    def __init__(self, *, capacity: int, states: Tensor, priority_exponent: float = 0.0) -> None:
        self.priority_exponent = priority_exponent
        (seed_count, self.env_count, *self.state_shape), device = states.shape, states.device
        self.is_packed, self.row_count = states.dtype == torch.bool, capacity // self.env_count
        self.slot_count = self.row_count * self.env_count
        self.bit_values = (2 ** torch.arange(7, -1, -1, device=device)).byte()
        self.bits_by_byte = ((torch.arange(256, device=device)[:, None] & self.bit_values) > 0).view(torch.int64)[:, 0]
        self.seed_indices = torch.arange(seed_count, device=device)
        self.env_indices = torch.arange(self.env_count, device=device)
        self.step_count = torch.zeros((), dtype=torch.int64, device=device)
        packed = self.pack_states(states)
        self.columns = {"state": packed.new_zeros(seed_count, self.slot_count, *packed.shape[2:])}
        for name, dtype in SCALAR_DTYPES.items():
            self.columns[name] = states.new_zeros(seed_count, self.slot_count, dtype=dtype)
        if priority_exponent:
            self.columns["priority"] = torch.zeros_like(self.columns["reward"])
        self.columns["state"][:, : self.env_count] = packed

    @property
    def first_index(self) -> Tensor:
        """The index of the oldest transition."""
        return (self.step_count - (self.row_count - 1)).clamp(min=0) * self.env_count

    def pack_states(self, states: Tensor) -> Tensor:
        """From observations with two leading dimensions."""
        if not self.is_packed:
            return states
        bits = F.pad(states.flatten(2), (0, -math.prod(self.state_shape) % 8)).view(torch.uint8)
        return (bits.unflatten(2, (-1, 8)) * self.bit_values).sum(3, dtype=torch.uint8)

    def unpack_states(self, packed: Tensor) -> Tensor:
        if not self.is_packed:
            return packed
        bits = self.bits_by_byte.index_select(0, packed.flatten().int()).view(packed.shape).view(torch.bool)
        return bits[..., : math.prod(self.state_shape)].unflatten(-1, self.state_shape)

    def find_slots(self, step_offset: int) -> Tensor:
        """The slot indices of the step that is `step_offset` after the next one to be added."""
        return (self.step_count + step_offset) % self.row_count * self.env_count + self.env_indices

    def add_step(self, step: Step) -> None:
        """Append one transition of each environment, which follows that environment's previous one."""
        slots, next_slots = self.find_slots(0), self.find_slots(1)
        for name in SCALAR_DTYPES:
            self.columns[name].index_copy_(1, slots, getattr(step, name))
        self.columns["state"].index_copy_(1, next_slots, self.pack_states(step.successor))
        if self.priority_exponent:
            self.columns["priority"].index_fill_(1, slots, 1).index_fill_(1, next_slots, 0)
        self.step_count += 1

    def truncate_episodes(self) -> None:
        """Mark the newest step as the end of its episodes, so that no return continues into the next step."""
        self.columns["truncated"][:, self.find_slots(-1)] = True

    def count_segments(self, length: int) -> Tensor:
        """How many transitions, from `first_index` on, begin a stored segment of `length` transitions."""
        return (self.step_count - (length - 1)) * self.env_count - self.first_index

    def sample_indices(self, uniforms: Tensor, length: int, trained_length: int = 1) -> Tensor:
        """Each segment's first transition, from `uniforms` of shape `(seed_count, segment_count, DRAWS_PER_SEGMENT)`.

        With priorities, a transition is drawn first, and then its position among the segment's first `trained_length`.
        """
        if not self.priority_exponent:
            return self.first_index + to_indices(uniforms[..., 0], self.count_segments(length))
        priorities = self.columns["priority"].unflatten(1, (self.row_count, self.env_count))
        rows = to_weighted_indices(uniforms[..., 0], priorities.sum(2))
        envs = to_weighted_indices(uniforms[..., 1:2], priorities[self.seed_indices[:, None], rows])[..., 0]
        first_step = self.first_index // self.env_count
        offsets = (rows - first_step) % self.row_count - to_indices(uniforms[..., 2], trained_length)
        return (first_step + offsets.clamp(min=0)).minimum(self.step_count - length) * self.env_count + envs

    def update_priorities(self, indices: Tensor, errors: Tensor) -> None:
        """Both have the leading dimension `seed_count`. A transition that occurs twice gets the larger priority."""
        if self.priority_exponent:
            priorities = (errors.flatten(1).nan_to_num().clamp(max=MAX_ERROR) + MIN_ERROR) ** self.priority_exponent
            slots = indices.flatten(1) % self.slot_count
            self.columns["priority"].scatter_reduce_(1, slots, priorities, "amax", include_self=False)

    def read_column(self, name: str, indices: Tensor) -> Tensor:
        """`indices` has the leading dimension `seed_count`."""
        return self.columns[name][self.seed_indices.view(-1, *[1] * (indices.dim() - 1)), indices % self.slot_count]

    def list_window(self, indices: Tensor, start: int, stop: int) -> Tensor:
        """Shape `(seed_count, stop - start, count)`: the same environments' transitions at these offsets in time."""
        return indices[:, None] + self.env_count * torch.arange(start, stop, device=indices.device)[:, None]

    def read_segments(self, indices: Tensor, length: int) -> Segments:
        """The `length` transitions from each of `indices` on, which have the shape `(seed_count, segment_count)`."""
        window = self.list_window(indices, -1, length + 1)
        states = self.unpack_states(self.read_column("state", window[:, 1:]))
        columns = (self.read_column(name, window[:, 1:-1]) for name in ("action", "reward", "terminated"))
        truncated = self.read_column("truncated", window[:, :-1])
        return Segments(states, *columns, truncated[:, 1:], ~truncated[:, :-1])  # type: ignore[call-arg]

    def read_recent_rewards(self, indices: Tensor) -> Tensor:
        """Shape `(*indices.shape, REWARD_HISTORY_LENGTH)`: each environment's rewards, the transition's own last."""
        window = indices[..., None] + self.env_count * torch.arange(1 - REWARD_HISTORY_LENGTH, 1, device=indices.device)
        return self.read_column("reward", window) * (window >= self.first_index)

    def state_dict(self) -> dict[str, Any]:
        """The filled slots, and the observations that follow those in `successor_slots`."""
        slot_count = int(self.step_count) * self.env_count
        return {
            "added": int(self.step_count),
            "columns": {name: column[:, :slot_count].to("cpu", copy=True) for name, column in self.columns.items()},
            "successor_slots": self.find_slots(-1),
            "successors": self.columns["state"][:, self.find_slots(0)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count.fill_(state["added"])
        for name, saved in state["columns"].items():
            self.columns[name][:, : saved.shape[1]] = saved
        states = self.columns["state"]
        states[:, (state["successor_slots"] + self.env_count) % self.slot_count] = state["successors"].to(states)
