"""Changes of the inputs: shifts, which only a test applies, and perturbations, which only the wager's training does."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from metacog import randomness
from metacog.components import checked
from metacog.components.arguments import Probability, Weight


class Shift(nn.Module):
    """A test condition. Override `forward`, which maps a batch of inputs to one of the same shape.

    Args:
        name: The prefix of the condition's metrics and trial columns.

    Example:
        >>> class Inversion(Shift):
        ...     def forward(self, inputs):
        ...         return 1 - inputs
        >>> Inversion("inverted")(torch.zeros(1, 2))
        tensor([[1., 1.]])
    """

    @checked
    def __init__(self, name: Annotated[str, Field(pattern=r"^\w+$")]) -> None:
        super().__init__()
        self.name = name


class GaussianNoise(Shift):
    """Adds independent noise with the standard deviation `std` to every value."""

    @checked
    def __init__(self, std: Weight = 0.5, name: str = "noisy") -> None:
        super().__init__(name)
        self.std = std

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.std * torch.randn_like(inputs)


class Masking(Shift):
    """Sets each value to zero with the probability `share`."""

    @checked
    def __init__(self, share: Probability = 0.3, name: str = "masked") -> None:
        super().__init__(name)
        self.share = share

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * (torch.rand_like(inputs, dtype=torch.float32) >= self.share)


class Occlusion(Shift):
    """Sets a random rectangle of each image to zero. `size` is its share of the height, and of the width."""

    @checked
    def __init__(self, size: Probability = 0.4, name: str = "occluded") -> None:
        super().__init__(name)
        self.size = size

    def forward(self, inputs: Tensor) -> Tensor:
        row_count, _, height, width = inputs.shape
        masks = []
        for side in (height, width):
            length, positions = round(self.size * side), torch.arange(side, device=inputs.device)
            offsets = positions - torch.randint(side - length + 1, (row_count, 1, 1), device=inputs.device)
            masks.append((offsets >= 0) & (offsets < length))
        return inputs * ~(masks[0][..., None] & masks[1][..., None, :])


class Rotation(Shift):
    """Rotates each image about its centre by `degrees`, clockwise or anticlockwise at random."""

    @checked
    def __init__(self, degrees: float = 30.0, name: str = "rotated") -> None:
        super().__init__(name)
        self.degrees = degrees

    def forward(self, inputs: Tensor) -> Tensor:
        row_count, _, height, width = inputs.shape
        angles = math.radians(self.degrees) * torch.tensor([-1.0, 1.0], device=inputs.device)
        cosines, sines, zeros = angles.cos(), angles.sin(), 0 * angles
        matrices = torch.stack([cosines, -sines * height / width, zeros, sines * width / height, cosines, zeros], dim=1)
        grids = F.affine_grid(matrices.view(2, 2, 3), [2, 1, height, width], align_corners=False).to(inputs)
        return F.grid_sample(inputs, grids[torch.randint(2, (row_count,), device=inputs.device)], align_corners=False)


def check_shift(shift: Shift, inputs: Tensor) -> None:
    """Raise `ValueError` unless `shift` maps `inputs` to a batch of the same shape."""
    message = f"shifts: {type(shift).__name__} cannot take inputs of {inputs.dtype} {list(inputs.shape)}"
    try:
        with randomness.use_seed(0, inputs.device):
            shape = shift(inputs).shape
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"{message}: {error}") from None
    if shape != inputs.shape:
        raise ValueError(f"{message}: it returns the shape {list(shape)}.")


def sample_uniform(inputs: Tensor) -> Tensor:
    """A number between 0 and 1 for each row of `inputs`, in a shape that broadcasts against it."""
    return torch.rand(len(inputs), *[1] * (inputs.dim() - 1), device=inputs.device)


def roll_examples(inputs: Tensor) -> Tensor:
    """Roll each example along every dimension, by a random offset."""
    for dim, size in enumerate(inputs.shape[1:], 1):
        positions = torch.arange(size, device=inputs.device).view(-1, *[1] * (inputs.dim() - dim - 1))
        offsets = (sample_uniform(inputs) * size).long()
        inputs = inputs.gather(dim, ((positions + offsets) % size).expand_as(inputs))
    return inputs


def perturb_inputs(inputs: Tensor, share: float) -> Tensor:
    """Perturb each example with the probability `share`, so that the wager sees the network fail.

    Another example of the batch is added to it, rolled by a random offset and with a weight between −1 and 1. Integers,
    which may be tokens, cannot be added: a random share of them is replaced by the other example's.
    """
    others, weights = roll_examples(inputs.roll(1, 0)), 2 * sample_uniform(inputs) - 1
    if inputs.is_floating_point():
        perturbed = inputs + weights.to(inputs) * others
    else:
        perturbed = others.where(torch.rand_like(inputs, dtype=torch.float32) < weights.abs(), inputs)
    return perturbed.where(sample_uniform(inputs) < share, inputs)
