"""Several games as one vector environment, for joint training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metacog.rl.environments import Step, VectorEnvironment


class JointEnvironments(VectorEnvironment):
    """For a `Collector`, the copies of all `parts` in alternation. Their tensors become views of the joint ones."""

    def __init__(self, parts: Sequence[VectorEnvironment]) -> None:
        self.parts, self.copies = parts, [np.s_[:, index :: len(parts)] for index in range(len(parts))]
        self.action_count, self.draw_count = parts[0].action_count, max(part.draw_count for part in parts)
        self.is_tensor = all(part.is_tensor for part in parts)
        for name in ("states", "step_counts", "awaits_reset"):
            setattr(self, name, joint := self.interleave_copies([getattr(part, name) for part in parts]))
            for part, copies in zip(parts, self.copies, strict=True):
                setattr(part, name, joint[copies])

    def interleave_copies(self, tensors: Sequence[Tensor]) -> Tensor:
        joint = torch.cat(list(tensors), dim=1)
        for tensor, copies in zip(tensors, self.copies, strict=True):
            joint[copies] = tensor
        return joint

    def step(self, actions: Tensor, uniforms: Tensor) -> Step:
        steps = [
            part.step(actions[copies], uniforms[copies][..., : part.draw_count])
            for part, copies in zip(self.parts, self.copies, strict=True)
        ]
        return Step._make(map(self.interleave_copies, zip(*steps, strict=True)))

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        restored = [part.load_state_dict(saved) for part, saved in zip(self.parts, state["parts"], strict=True)]
        return all(restored)
