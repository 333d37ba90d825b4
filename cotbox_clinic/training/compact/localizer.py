"""Trains the localizer on every box in the data."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, binary_cross_entropy_with_logits, grid_sample

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.models.compact.features import compute_cell_centers
from cotbox_clinic.models.compact.localizer import Localizer, LocalizerNetwork, compute_iou, compute_presence_logit
from cotbox_clinic.training.data.datasets import compute_enclosing_box
from cotbox_clinic.training.data.examples import Example
from cotbox_clinic.training.trainer import Schedule, Trainer, create_shuffled_batches


@dataclass(frozen=True)
class EncodedExample:
    """An example with the heads' inputs."""

    example: Example
    cells: Tensor
    pixels: Tensor


def train_localizer(
    localizer: Localizer, encoded: list[EncodedExample], targets: list[str], epochs: int, trainer: Trainer
) -> None:
    radiograph_targets = {target for item in encoded if item.example.radiograph for target in item.example.boxes}

    def is_known(example: Example, target: str) -> bool:
        """Return whether a missing box means absence. A radiograph may have unannotated lungs and findings."""
        return example.fully_boxed and not (example.radiograph and target in radiograph_targets)

    def create_batches(rng: random.Random) -> list[list[EncodedExample]]:
        # The fully boxed images carry most of the targets, and are seen every epoch.
        boxed = [item for item in encoded if item.example.fully_boxed or (item.example.boxes and rng.random() < 0.3)]
        return create_shuffled_batches(boxed, 8, rng)

    def compute_losses(member: LocalizerNetwork, batch: list[EncodedExample]) -> Iterator[Tensor]:
        cells, pixels, zoom, shift = augment_batch(batch)
        with trainer.autocast():
            maps = member(cells, pixels).float()
        is_present = torch.tensor(
            [[target in item.example.boxes for target in targets] for item in batch], device=maps.device
        )
        known = is_present | is_present.new_tensor(
            [[is_known(item.example, target) for target in targets] for item in batch]
        )
        presence_loss = binary_cross_entropy_with_logits(
            compute_presence_logit(member.score_cells(maps, member.queries)),
            is_present.float(),
            known.float(),
            reduction="sum",
        )
        rows, columns = is_present.nonzero().T
        target_boxes = [batch[row].example.boxes[targets[column]] for row, column in is_present.nonzero().tolist()]
        if not target_boxes:
            yield presence_loss / len(batch)
            return
        scores, corners = member.propose_boxes(maps[rows], member.queries[columns])
        side = pixels.shape[-1] // 2
        heatmaps = torch.stack(
            [
                compute_center_heatmap(boxes, side, zoom[row], shift[row])
                for boxes, row in zip(target_boxes, rows, strict=True)
            ]
        )
        true_corners = torch.tensor(
            [compute_enclosing_box(boxes).corners for boxes in target_boxes], device=maps.device
        )
        true_corners = _transform_corners(true_corners, zoom[rows, None], shift[rows]).clamp(0, 1)
        heatmap_loss = -(heatmaps * scores.log_softmax(-1)).sum(-1)
        weights, cell_indices = heatmaps.topk(min(128, heatmaps.shape[-1]))
        proposed = corners.gather(1, cell_indices[..., None].expand(-1, -1, 4))
        errors = 1 - compute_iou(proposed, true_corners[:, None]) + (proposed - true_corners[:, None]).abs().sum(-1)
        box_loss = (weights * errors).sum(-1) / weights.sum(-1)
        yield (heatmap_loss.sum() + 5 * box_loss.sum() + 0.5 * presence_loss) / len(batch)

    schedule = Schedule(epochs, 3e-3, weight_decay=0.05)
    for number, member in enumerate(localizer, 1):
        trainer.train_stage(f"locator {number}", member, schedule, create_batches, partial(compute_losses, member))


def augment_batch(batch: list[EncodedExample]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return randomly zoomed and shifted cells and pixels, with the zoom and shift. This needs no tower pass."""
    cells, pixels = torch.stack([item.cells for item in batch]), torch.stack([item.pixels for item in batch])
    is_augmented = (torch.rand(len(batch), device=cells.device) < 0.7).float()
    zoom = 1.3 ** (is_augmented * (2 * torch.rand_like(is_augmented) - 1))
    shift = 0.08 * is_augmented[:, None] * (2 * torch.rand(len(batch), 2, device=cells.device) - 1)
    theta = torch.cat([torch.eye(2, device=cells.device).expand(len(batch), 2, 2), -2 * shift[..., None]], dim=2)
    theta = theta / zoom[:, None, None]
    cells, pixels = (
        grid_sample(maps.float(), affine_grid(theta, list(maps.shape), False), "bilinear", "border", False)
        for maps in (cells, pixels)
    )
    pixels = pixels * (0.7 + 0.6 * torch.rand_like(zoom))[:, None, None, None]
    return cells.contiguous(memory_format=torch.channels_last), pixels, zoom, shift


def compute_center_heatmap(boxes: list[NormalizedBox], side: int, zoom: Tensor, shift: Tensor) -> Tensor:
    """Return a distribution over cells with a Gaussian at each box's center. Larger boxes have more mass."""
    corners = _transform_corners(torch.tensor([box.corners for box in boxes], device=zoom.device), zoom, shift)
    centers, std = (corners[:, :2] + corners[:, 2:]) / 2, (corners[:, 2:] - corners[:, :2]) / 5 + 0.25 / side
    distances = ((compute_cell_centers(side, zoom.device)[:, None] - centers) / std).square().sum(-1)  # (cells, boxes)
    return (-distances / 2).logsumexp(1).softmax(0)


def _transform_corners(corners: Tensor, zoom: Tensor, shift: Tensor) -> Tensor:
    return (corners - 0.5) * zoom + 0.5 + torch.cat([shift, shift], dim=-1)
