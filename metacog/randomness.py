"""The global generators that a task or a user's component may draw from, and private ones for environments."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

CPU = torch.device("cpu")


class GeneratorFactory(nn.Module):
    """Creates independent NumPy generators, each identified by integers. A loaded task creates the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self.entropy = nn.Buffer(torch.randint(2**62, ()))

    def forward(self, *stream: int) -> np.random.Generator:
        (generator,) = self.create_generators(*stream)
        return generator

    def create_generators(self, *stream: int) -> list[np.random.Generator]:
        """One for each seed of a cohort."""
        return [np.random.default_rng([entropy, *stream]) for entropy in self.entropy.reshape(-1).tolist()]


def seed_all(seed: int) -> None:
    # Not Lightning's `seed_everything`, after which every `fit` and `test` starts the same stream again.
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_state(device: torch.device) -> dict[str, Any]:
    """The global generators' states, in types that load with `weights_only=True`."""
    numpy = [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()]
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": tuple(numpy), "torch": torch.get_rng_state(), "cuda": cuda}


def set_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states afterwards."""
    state = get_state(device)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    try:
        yield
    finally:
        set_state(state, device)
