"""The heads' shared input: the principal components of the tower's patches, and a grayscale thumbnail."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn

LAYERS = 4
COMPONENTS = 128
CHANNELS = LAYERS * COMPONENTS
PIXELS_PER_CELL = 4


class Projection(nn.Module):
    mean: Tensor
    basis: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(LAYERS, 1, width))
        self.register_buffer("basis", torch.zeros(LAYERS, width, COMPONENTS))

    def forward(self, features: Tensor) -> Tensor:
        """(layers, patches, width) -> (channels, rows, columns)"""
        side = math.isqrt(features.shape[1])
        cells = ((features.float() - self.mean) @ self.basis).clamp(-6, 6)
        return cells.transpose(1, 2).reshape(CHANNELS, side, side)

    def fit_whitening(self, features: Iterable[Tensor]) -> None:
        """Fit PCA whitening. If the tower has fewer than `COMPONENTS` channels, the remaining components are zero."""
        patches = torch.cat([tensor[:, ::7].float() for tensor in features], dim=1)
        self.mean = patches.mean(1, keepdim=True)
        std = patches.std(1, keepdim=True) + 1e-6
        standardized = (patches - self.mean) / std
        variances, directions = torch.linalg.eigh(standardized.mT @ standardized / standardized.shape[1])
        basis = (directions / variances.clamp(min=1e-3).sqrt()[:, None] / std.mT)[..., -COMPONENTS:]
        self.basis[..., : basis.shape[-1]] = basis


def compute_gray_pixels(view: Image, side: int) -> Tensor:
    """Return (1, rows, columns) pixels in the range -2 to 2, for a grid of `side` cells."""
    thumbnail = view.convert("L").resize((side * PIXELS_PER_CELL,) * 2, Resampling.BOX)
    return torch.from_numpy(np.array(thumbnail))[None] / 64.0 - 2.0


def compute_cell_centers(side: int, device: torch.device) -> Tensor:
    """Return (side * side, 2): each cell's x and y as fractions of the image, in row-major order."""
    steps = (torch.arange(side, device=device) + 0.5) / side
    return torch.cartesian_prod(steps, steps).flip(1)


class Trunk(nn.Module):
    """Combines each cell with its neighbors, a position embedding and global context."""

    def __init__(self, width: int, dilations: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.entry = nn.Conv2d(CHANNELS, width, 1)
        self.place = nn.Linear(2, width)
        self.context = nn.Linear(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=step, dilation=step), nn.BatchNorm2d(width), nn.ReLU())
            for step in dilations
        )

    def forward(self, cells: Tensor) -> Tensor:
        """(batch, channels, rows, columns) -> (batch, width, rows, columns)"""
        side = cells.shape[-1]
        positions = self.place(compute_cell_centers(side, cells.device) * 4 - 2).T.reshape(-1, side, side)
        local = (self.entry(self.dropout(cells)) + positions).relu()
        hidden: Tensor = local + self.context(local.mean((2, 3)))[..., None, None]
        for block in self.blocks:
            hidden = hidden.add(block(hidden))
        return hidden
