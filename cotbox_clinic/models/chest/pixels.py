"""The input of the chest networks: a grayscale square, standardized per image."""

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor


def resize_to_tensor(image: Image, size: int) -> Tensor:
    """Stretch `image` to a square, as ChestX-ray14 does. Returns (1, size, size) intensities in [0, 1]."""
    return torch.from_numpy(np.array(image.convert("L").resize((size, size), Resampling.BILINEAR)))[None] / 255.0


def standardize_pixels(pixels: Tensor) -> Tensor:
    """(batch, 1, size, size) -> (batch, 3, size, size), with zero mean and unit variance in each image."""
    std, mean = torch.std_mean(pixels, (1, 2, 3), keepdim=True)
    return ((pixels - mean) / (std + 1e-3)).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
