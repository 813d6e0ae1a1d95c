"""Reducing images for which the dense layer after a stride-1 convolution would be too large."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from metacog.rl.spaces import ObservationConverter

MAX_PIXEL_COUNT = 128 * 128
DOWNSAMPLED_PIXEL_COUNT = 64 * 64


class DownsamplingConverter(ObservationConverter):
    """Also averages square blocks of an image larger than `MAX_PIXEL_COUNT`, unless `preprocess` is False.

    Example:
        >>> from gymnasium.spaces import Box
        >>> DownsamplingConverter(Box(0, 255, (210, 160, 3), np.uint8)).template.shape
        (70, 54, 3)
    """

    def __init__(self, space: Any, preprocess: bool | None = None) -> None:
        super().__init__(space, preprocess)
        pixel_count = math.prod(self.template.shape[:2])
        is_large = preprocess is not False and self.template.ndim == 3 and pixel_count > MAX_PIXEL_COUNT
        self.factor = math.ceil(math.sqrt(pixel_count / DOWNSAMPLED_PIXEL_COUNT)) if is_large else 1
        self.template = self.downsample_image(self.template)

    def __call__(self, observation: Any) -> np.ndarray:
        return self.downsample_image(super().__call__(observation))

    def downsample_image(self, image: np.ndarray) -> np.ndarray:
        if self.factor == 1:
            return image
        maps = torch.from_numpy(image.astype(np.float32, order="C")).permute(2, 0, 1)[None]
        means = F.avg_pool2d(maps, self.factor, ceil_mode=True)[0].permute(1, 2, 0).numpy()
        return means.round().astype(np.uint8) if image.dtype == np.uint8 else means
