"""Classifies the chest findings on a radiograph."""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from cotbox_clinic.models.compact.features import CHANNELS, Trunk

MEMBERS = 5
_WIDTH = 48
_REGIONS = 3


class FindingNetwork(nn.Module):
    def __init__(self, finding_count: int) -> None:
        super().__init__()
        self.trunk = Trunk(_WIDTH, dilations=(1, 2), dropout=0.3)
        self.maps = nn.Conv2d(_WIDTH, 2 * finding_count, 1)

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """-> logits (batch, findings), and the log of each finding's attention (batch, findings, cells)"""
        attention, evidence = self.maps(self.trunk(cells)).float().flatten(2).chunk(2, dim=1)
        attention = attention.log_softmax(-1)
        return (attention.exp() * evidence).sum(-1), attention


class FindingClassifier(nn.Module):
    """An ensemble of small networks and a linear model, because the labels are few and noisy."""

    def __init__(self, finding_count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(FindingNetwork(finding_count) for _ in range(MEMBERS))
        self.linear = nn.Linear(CHANNELS * _REGIONS**2, finding_count)
        self.radiograph = nn.Linear(CHANNELS, 1)

    def forward(self, cells: Tensor) -> Tensor:
        """(batch, channels, rows, columns) -> (batch, findings) logits, zero at even odds"""
        networks = torch.stack([member(cells)[0] for member in self.members]).mean(0)
        logits: Tensor = (networks + self.linear(pool_regions(cells))) / 2
        return logits


def pool_regions(cells: Tensor) -> Tensor:
    return adaptive_avg_pool2d(cells.float(), _REGIONS).flatten(1)
