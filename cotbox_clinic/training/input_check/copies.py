"""Transformed copies of upright frontal radiographs: the input check's training examples."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from cotbox_clinic.training.input_check.augmentation import (
    crop_pixels,
    sample_mask,
    sample_smooth_noise,
    sample_uniform,
)

SOURCE_SIZE = 192
"""The side of the images from which the copies are made."""


def frame_frontals(pixels: Tensor, lungs: Tensor) -> tuple[Tensor, Tensor]:
    """Crop or collimate at random. The target rises from 0 to 1 with the fraction of a lung that is lost."""
    starts, ends = lungs[..., :2].amin(1), lungs[..., 2:].amax(1)
    extent = torch.cat([starts, ends], dim=1)
    # Each edge moves outward from the lungs by a margin. A negative margin cuts into them.
    units = torch.stack([lungs[:, 0, 2] - lungs[:, 0, 0], ends[:, 1] - starts[:, 1]], dim=1).repeat(1, 2).clamp(min=0.1)
    directions = pixels.new_tensor([-1, -1, 1, 1])
    to_frame = (pixels.new_tensor([0, 0, 1, 1]) - extent) * directions / units
    margins = to_frame * sample_uniform(pixels, -0.1, 2.0, 4).clamp(max=1)
    cut_edges = torch.multinomial(pixels.new_tensor([1, 1, 1, 5]).expand(len(pixels), -1), 1)
    is_cut = (cut_edges == torch.arange(4, device=pixels.device)) & sample_mask(pixels, 0.4, 1)
    depths = sample_uniform(pixels, 0, 1, 1) ** 1.5 * pixels.new_tensor([1.1, 0.6, 1.1, 0.6])
    margins = torch.where(is_cut, -depths, margins)
    tolerated = pixels.new_tensor([0.12, 0.06, 0.12, 0.04])
    targets = (-margins / tolerated - 1).clamp(0, 1).amax(1)
    visible = extent + directions * margins * units

    # A collimator or padding leaves a uniform border instead of a smaller image.
    border = sample_uniform(pixels, -0.6, 0.3, 4).clamp(min=0) * sample_mask(pixels, 0.6, 1)
    windows = torch.where(sample_mask(pixels, 0.15, 1), pixels.new_tensor([0, 0, 1, 1]), visible) + directions * border
    pixels = crop_pixels(pixels, windows, sample_uniform(pixels, -1, 1) ** 3 * math.radians(14), SOURCE_SIZE)
    steps = torch.linspace(0, 1, SOURCE_SIZE, device=pixels.device)
    x, y = (windows[:, axis, None].lerp(windows[:, axis + 2, None], steps) for axis in (0, 1))
    is_visible = ((x >= visible[:, :1]) & (x <= visible[:, 2:3]))[:, None] & (
        (y >= visible[:, 1:2]) & (y <= visible[:, 3:])
    )[..., None]
    fill = sample_uniform(pixels, 0, 1, 1, 1, 1) * sample_mask(pixels, 0.3, 1, 1, 1)
    return torch.where(is_visible[:, None], pixels, fill), targets


def synthesize_laterals(pixels: Tensor, lungs: Tensor) -> Tensor:
    """Imitate a lateral view, of which there are no training images: two superimposed hemithoraces in one outline."""
    angles = sample_uniform(pixels, -0.3, 0.3)
    middle = (lungs[:, 0, 2] + lungs[:, 1, 0]) / 2
    top, bottom = sample_uniform(pixels, -0.1, 0.1), sample_uniform(pixels, 0.85, 1.1)
    halves = []
    for outer, direction in ((lungs[:, 0, 0], -1), (lungs[:, 1, 2], 1)):
        outer = outer + direction * sample_uniform(pixels, 0.03, 0.3)
        inner = middle - direction * sample_uniform(pixels, -0.03, 0.16)
        halves.append(crop_pixels(pixels, torch.stack([outer, top, inner, bottom], dim=1), angles / 3, SOURCE_SIZE))
    second = torch.where(sample_mask(pixels, 0.6, 1, 1, 1), halves[1].flip(-1), halves[1])
    blend = halves[0].lerp(second, sample_uniform(pixels, -0.2, 1.2, 1, 1, 1).clamp(0, 1))

    steps = torch.linspace(-1, 1, SOURCE_SIZE, device=pixels.device)
    x, y = steps, steps[:, None]
    shoulders = (-(y + 1) * sample_uniform(pixels, 1.5, 4, 1, 1, 1)).exp() * sample_uniform(pixels, 0, 1, 1, 1, 1)
    blend = blend + shoulders * (1 - blend)
    half_width = sample_uniform(pixels, 0.8, 1.2, 1, 1, 1) + sample_uniform(pixels, 0, 0.3, 1, 1, 1) * y
    outline = x.abs() + 0.08 * sample_smooth_noise(pixels, 4)
    blend = blend * ((half_width - outline) / sample_uniform(pixels, 0.02, 0.15, 1, 1, 1)).sigmoid()
    sides = torch.stack([sample_uniform(pixels, -0.35, 0.08), sample_uniform(pixels, -0.05, 0.05)], dim=1)
    windows = torch.cat([sides, 1 - sides], dim=1) + sample_uniform(pixels, -0.08, 0.08, 4)
    return _warp_pixels(crop_pixels(blend, windows, angles, SOURCE_SIZE))


def frame_others(pixels: Tensor, frontals: Tensor, lungs: Tensor) -> Tensor:
    """Other anatomy: CT and MR slices, and the abdomen or a shoulder of a radiograph."""
    starts = sample_uniform(pixels, -0.1, 0.3, 2)
    windows = torch.cat([starts, sample_uniform(pixels, 0.7, 1.1, 2)], dim=1)
    slices = crop_pixels(pixels, windows, sample_uniform(pixels, -0.5, 0.5), SOURCE_SIZE)
    abdomen_top = (lungs[..., 3].amin(1) - 0.08).clamp(max=0.75)
    abdomen = torch.stack([starts[:, 0] / 2, abdomen_top, windows[:, 2], torch.ones_like(abdomen_top)], dim=1)
    shoulder = torch.cat([starts / 10, sample_uniform(pixels, 0.25, 0.45, 2)], dim=1)
    parts = torch.where(sample_mask(pixels, 0.5, 1), abdomen, shoulder)
    cropped = crop_pixels(frontals, parts, sample_uniform(pixels, -0.1, 0.1), SOURCE_SIZE)
    return torch.where(sample_mask(pixels, 0.6, 1, 1, 1), slices, cropped)


def _warp_pixels(pixels: Tensor) -> Tensor:
    identity = torch.eye(2, 3, device=pixels.device).expand(len(pixels), -1, -1)
    displacement = 0.05 * sample_smooth_noise(pixels.expand(-1, 2, -1, -1), 4).movedim(1, -1)
    return grid_sample(pixels, affine_grid(identity, list(pixels.shape), False) + displacement, align_corners=False)


def randomize_orientation(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the transformed images, the index of the `Orientation` that undoes each, and whether it is negative."""
    is_transformed = sample_mask(pixels, 0.6, 1)
    swap_axes, flip_x, flip_y = (sample_mask(pixels, 0.5, 3) & is_transformed).T[..., None, None, None]
    # The inverse of `Orientation.from_steps`: its steps in reverse order.
    pixels = torch.where(flip_x, pixels.flip(-1), pixels)
    pixels = torch.where(flip_y, pixels.flip(-2), pixels)
    pixels = torch.where(swap_axes, pixels.mT, pixels)
    is_negative = sample_mask(pixels, 0.25)
    corrections = (4 * swap_axes + 2 * flip_y + flip_x).flatten()
    return torch.where(is_negative[:, None, None, None], 1 - pixels, pixels), corrections, is_negative
