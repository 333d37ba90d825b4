"""The grounder's image network. For a query, each cell outputs a score and a box proposal."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cotbox_clinic.models.compact.features import Trunk, compute_cell_centers

MEMBERS = 4
QUERY_WIDTH = 64
_TRUNK_WIDTH = 96
_MAX_PROPOSALS = 96


class LocalizerNetwork(nn.Module):
    def __init__(self, target_count: int) -> None:
        super().__init__()
        self.trunk = Trunk(_TRUNK_WIDTH, dilations=(1, 2, 4, 1), dropout=0.15)
        self.narrow = nn.Conv2d(_TRUNK_WIDTH, 40, 1)
        # Patches are too coarse for the edges of small things, so the pixels join in at twice their resolution.
        self.detail = nn.Sequential(nn.Conv2d(1, 8, 4, stride=2, padding=1), nn.ReLU())
        self.fine = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU())
        self.queries = nn.Parameter(torch.randn(target_count, QUERY_WIDTH) * 0.5)
        self.filters = nn.Linear(QUERY_WIDTH, 5 * 49)

    def forward(self, cells: Tensor, pixels: Tensor) -> Tensor:
        """Return (batch, fine cells, 49): the feature map against which queries are matched."""
        coarse = interpolate(self.narrow(self.trunk(cells)), scale_factor=2.0, mode="bilinear")
        fine = self.fine(torch.cat([coarse, self.detail(pixels).to(coarse.dtype)], dim=1)).flatten(2).mT
        return torch.cat([fine, torch.ones_like(fine[..., :1])], dim=-1)

    def score_cells(self, maps: Tensor, queries: Tensor) -> Tensor:
        """(batch, cells, 49), (queries, width) -> (batch, queries, cells)"""
        scores: Tensor = self.filters(queries)[:, :49] @ maps.mT
        return scores

    def propose_boxes(self, maps: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores (batch, cells) and corners (batch, cells, 4), for one query per map or many on one map."""
        output = maps @ self.filters(queries).unflatten(-1, (5, 49)).mT
        centers = compute_cell_centers(round(maps.shape[1] ** 0.5), maps.device)
        extents = 0.1 * (0.25 * output[..., 1:]).clamp(max=3).exp()
        return output[..., 0], torch.cat([centers - extents[..., :2], centers + extents[..., 2:]], dim=-1)


class Localizer(nn.Module):
    """An ensemble of independently trained networks, which reduces the variance caused by few training boxes."""

    def __init__(self, target_count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(LocalizerNetwork(target_count) for _ in range(MEMBERS))

    def __iter__(self) -> Iterator[LocalizerNetwork]:
        return cast(Iterator[LocalizerNetwork], iter(self.members))

    def forward(self, cells: Tensor, pixels: Tensor) -> Tensor:
        """One view -> (members, 1, fine cells, 49)"""
        return torch.stack([member(cells[None], pixels[None]) for member in self])

    def propose_boxes(self, maps: Tensor, weights: Tensor, offset: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Return scores (rows, cells) and corners (rows, cells, 4). Each row of `weights` mixes the queries."""
        outputs = [
            member.propose_boxes(member_maps, weights @ member.queries + offset)
            for member, member_maps in zip(self, maps, strict=True)
        ]
        scores, corners = (torch.stack(part).mean(0) for part in zip(*outputs, strict=True))
        return scores, corners


def compute_presence_logit(scores: Tensor) -> Tensor:
    """(..., cells) -> the logit that the target is anywhere in the view."""
    return scores.logsumexp(-1) - 8.0


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of (..., 4) corners."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    intersection = sides.clamp(min=0).prod(-1)
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return intersection / (areas - intersection)


def merge_proposals(scores: Tensor, corners: Tensor) -> Tensor:
    """Average the proposals weighted by their IoU with the most central one, so that distant modes are not mixed."""
    best, cells = scores.topk(min(_MAX_PROPOSALS, len(scores)))
    weights, boxes = best.softmax(0), corners[cells]
    overlaps = compute_iou(boxes[:, None], boxes)
    weights = weights * overlaps[(overlaps @ weights).argmax()]
    return (weights @ boxes / weights.sum()).clamp(0, 1)
