"""Lung boxes for every training image, from a network trained on the few images that have them.

The input check needs them only in training, to know where a crop cuts into the lungs.
"""

import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers import ResNetBackbone

from cotbox_clinic.models.chest.pixels import standardize_pixels
from cotbox_clinic.models.compact.features import compute_cell_centers
from cotbox_clinic.models.compact.localizer import compute_iou, merge_proposals
from cotbox_clinic.training.input_check.augmentation import (
    crop_pixels,
    randomize_intensities,
    resize_pixels,
    sample_mask,
    sample_uniform,
)
from cotbox_clinic.training.trainer import Schedule, Trainer

IMAGE_SIZE, GRID_SIZE, BATCH_SIZE = 160, 32, 16
_WIDTH = 128
_MAP_LOSS_WEIGHT, _BOX_LOSS_WEIGHT = 0.15, 0.5


class LungLocalizer(nn.Module):
    """For each lung, a heat map and a box proposal in each cell. The lung on the image's left comes first."""

    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.backbone = ResNetBackbone.from_pretrained(encoder, out_indices=[-2, -1])
        self.projections = nn.ModuleList(nn.Conv2d(count, _WIDTH, 1) for count in self.backbone.channels)
        self.position_projection = nn.Linear(2, _WIDTH)
        self.context_projection = nn.Linear(_WIDTH, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=step, dilation=step), nn.BatchNorm2d(_WIDTH), nn.GELU())
            for step in (1, 3)
        )
        output_projection = nn.Linear(_WIDTH, 2 * 5)
        nn.init.normal_(output_projection.weight, std=0.01)
        self.output = nn.Sequential(nn.LayerNorm(_WIDTH), output_projection)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, 1, size, size) -> heat (batch, 2, cells) and the proposals' corners (batch, 2, cells, 4)."""
        pairs = zip(self.projections, self.backbone(standardize_pixels(pixels)).feature_maps, strict=True)
        hidden = torch.stack([interpolate(layer(each), GRID_SIZE, mode="bilinear") for layer, each in pairs]).sum(0)
        cell_centers = compute_cell_centers(GRID_SIZE, pixels.device)
        hidden = hidden + self.position_projection(cell_centers * 2 - 1).T.unflatten(1, (GRID_SIZE, GRID_SIZE))
        hidden = hidden + self.context_projection(hidden.mean((2, 3)))[..., None, None]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        outputs = self.output(hidden.flatten(2).mT).unflatten(-1, (2, 5)).transpose(1, 2)
        centers = cell_centers + 0.05 * outputs[..., 1:3]
        half_sizes = 0.1 * (0.5 * outputs[..., 3:]).clamp(-4, 2).exp()
        return outputs[..., 0], torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    @torch.no_grad()
    def predict_corners(self, pixels: Tensor) -> Tensor:
        """(images, 1, size, size) uint8 -> (images, 2, 4)"""
        corners: list[Tensor] = []
        for chunk in pixels.split(64):
            heat_maps, proposals = self(resize_pixels(chunk.to(self.backbone.device) / 255.0, IMAGE_SIZE))
            corners += map(merge_proposals, heat_maps.flatten(0, 1), proposals.flatten(0, 1))
        return torch.stack(corners).reshape(-1, 2, 4).cpu()


def train_lung_localizer(
    encoder: str, pixels: Tensor, corners: Tensor, step_count: int, trainer: Trainer
) -> LungLocalizer:
    """Train on `pixels`, (images, 1, size, size) uint8, whose lungs have the (images, 2, 4) `corners`."""
    torch.manual_seed(trainer.seed)
    network = LungLocalizer(encoder).to(trainer.device)

    def sample_batches(rng: random.Random) -> list[list[int]]:
        return [rng.choices(range(len(pixels)), k=BATCH_SIZE) for _ in range(step_count)]

    def compute_losses(indices: list[int]) -> Iterator[Tensor]:
        batch, boxes = _randomize_framing(
            pixels[indices].to(trainer.device) / 255.0, corners[indices].to(trainer.device)
        )
        heat_maps, proposals = network(randomize_intensities(batch))
        boxes = boxes[:, :, None]  # (batch, 2, 1, 4)
        centers, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        offsets = (compute_cell_centers(GRID_SIZE, trainer.device) - centers) / (0.25 * sides).clamp(min=0.01)
        cell_weights = (-0.5 * offsets.square().sum(-1)).softmax(-1)
        distances = (proposals - boxes).abs().sum(-1) / (sides.sum(-1) + 0.05)
        box_losses = 1 - compute_iou(proposals, boxes) + 0.5 * distances
        cell_losses = _BOX_LOSS_WEIGHT * box_losses - _MAP_LOSS_WEIGHT * heat_maps.log_softmax(-1)
        yield (cell_weights * cell_losses).sum() / len(indices)

    schedule = Schedule(1, 1e-3, 0.05, lambda name: 0.5 if name.startswith("backbone.") else 1.0)
    trainer.train_stage("lung localizer", network, schedule, sample_batches, compute_losses)
    return network


def _randomize_framing(pixels: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """Scale, shift, rotate and mirror the images with their boxes."""
    sides = sample_uniform(pixels, 0.78, 1.15, 1) * sample_uniform(pixels, 0.92, 1.08, 2)
    centers = 0.5 + sample_uniform(pixels, -0.06, 0.06, 2)
    is_mirrored = sample_mask(pixels, 0.5)
    sides[:, 0] *= 1 - 2 * is_mirrored
    angles = sample_uniform(pixels, -1, 1) * math.radians(9)
    pixels = crop_pixels(pixels, torch.cat([centers - sides / 2, centers + sides / 2], dim=1), angles, pixels.shape[-1])

    x, y = ((corners[..., :2] + corners[..., 2:]) / 2 - centers[:, None]).unbind(-1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    box_centers = 0.5 + torch.stack([cos * x + sin * y, cos * y - sin * x], dim=-1) / sides[:, None]
    half_sizes = (corners[..., 2:] - corners[..., :2]) / 2 / sides.abs()[:, None]
    corners = torch.cat([box_centers - half_sizes, box_centers + half_sizes], dim=-1).clamp(0, 1)
    return resize_pixels(pixels, IMAGE_SIZE), torch.where(is_mirrored[:, None, None], corners.flip(1), corners)
