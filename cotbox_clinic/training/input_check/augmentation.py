"""Random changes of framing, contrast and sharpness, applied to a whole batch on its device."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample, interpolate


def sample_uniform(like: Tensor, low: float, high: float, *shape: int) -> Tensor:
    """Return (batch, *shape) uniform values, for the batch size and device of `like`."""
    return torch.empty(len(like), *shape, device=like.device).uniform_(low, high)


def sample_mask(like: Tensor, probability: float, *shape: int) -> Tensor:
    return sample_uniform(like, 0, 1, *shape) < probability


def sample_smooth_noise(like: Tensor, cell_count: int) -> Tensor:
    """Return noise of the shape of `like` that varies over `cell_count` cells a side."""
    noise = torch.randn(*like.shape[:2], cell_count, cell_count, device=like.device)
    smooth: Tensor = interpolate(noise, like.shape[-2:], mode="bilinear")
    return smooth


def resize_pixels(pixels: Tensor, size: int) -> Tensor:
    resized: Tensor = interpolate(pixels, size, mode="bilinear", antialias=size < pixels.shape[-1])
    return resized


def crop_pixels(pixels: Tensor, windows: Tensor, angles: Tensor, size: int) -> Tensor:
    """Resample each image's window (x1, y1, x2, y2), rotated by its angle. x1 > x2 mirrors; outside is black."""
    sides, centers = windows[:, 2:] - windows[:, :2], windows[:, :2] + windows[:, 2:] - 1
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1).unflatten(1, (2, 2))
    matrices = torch.cat([rotations * sides[:, None], centers[..., None]], dim=2)
    return grid_sample(pixels, affine_grid(matrices, [len(pixels), 1, size, size], False), align_corners=False)


def randomize_intensities(pixels: Tensor) -> Tensor:
    """Vary what differs between detectors and vendors' processing: sharpness, local contrast, gamma, window, noise."""
    size = pixels.shape[-1]
    blurred = avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    pixels = pixels.lerp(blurred, sample_uniform(pixels, -0.8, 1.0, 1, 1, 1))
    background = resize_pixels(resize_pixels(pixels, 16), size)
    pixels = pixels + sample_uniform(pixels, -0.15, 0.7, 1, 1, 1) * sample_mask(pixels, 0.5, 1, 1, 1) * (
        pixels - background
    )
    pixels = pixels.clamp(1e-4, 1) ** sample_uniform(pixels, -0.45, 0.45, 1, 1, 1).exp()
    pixels = pixels * (1 + 0.05 * sample_smooth_noise(pixels, 3))
    pixels = (pixels - 0.5) * sample_uniform(pixels, 0.85, 1.25, 1, 1, 1) + sample_uniform(pixels, 0.44, 0.56, 1, 1, 1)
    noise = torch.randn_like(pixels) * sample_uniform(pixels, -0.008, 0.012, 1, 1, 1).clamp(min=0)
    return (pixels + noise).clamp(0, 1)
