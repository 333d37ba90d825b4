"""The input check's classifier: a truncated ResNet on a thumbnail."""

from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from transformers import PreTrainedModel

from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.chest.pixels import standardize_pixels
from cotbox_clinic.models.chest.weights import (
    describe_backbone,
    load_weights,
    pop_prefix,
    restore_backbone,
    save_weights,
)

THUMBNAIL_SIZE = 128
_POOLED_SIZE = 4
_HIDDEN_WIDTH = 256


class InputLogits(NamedTuple):
    corrections: Tensor
    """(batch, 8): for each `Orientation`, that it makes the image upright with the heart on the image's right."""
    negative: Tensor
    not_frontal: Tensor
    cut_off: Tensor
    features: Tensor
    """(batch, channels): the backbone's mean features, from which the novelty is computed."""


class InputNetwork(nn.Module):
    feature_mean: Tensor
    whitening: Tensor
    thresholds: Tensor
    """The largest accepted not_frontal logit, novelty and cut_off logit, set on validation data."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__()
        self.backbone = backbone
        (channel_count,) = cast(list[int], backbone.channels)
        self.classifier = nn.Sequential(
            nn.Linear(channel_count * _POOLED_SIZE**2, _HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(_HIDDEN_WIDTH, len(Orientation) + 3),
        )
        self.register_buffer("feature_mean", torch.zeros(channel_count))
        self.register_buffer("whitening", torch.eye(channel_count))
        self.register_buffer("thresholds", torch.zeros(3))

    def forward(self, pixels: Tensor) -> InputLogits:
        """`pixels` is (batch, 1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)."""
        (feature_map,) = self.backbone(standardize_pixels(pixels)).feature_maps
        logits = self.classifier(adaptive_avg_pool2d(feature_map, _POOLED_SIZE).flatten(1)).float()
        negative, not_frontal, cut_off = logits[:, -3:].T
        return InputLogits(logits[:, :-3], negative, not_frontal, cut_off, feature_map.float().mean((2, 3)))

    def compute_novelty(self, features: Tensor) -> Tensor:
        """Return the Mahalanobis distance of each row from the upright frontal training images."""
        distances: Tensor = ((features - self.feature_mean) @ self.whitening).norm(dim=-1)
        return distances

    def save_weights(self, path: Path) -> None:
        save_weights(path, self.state_dict(), {"backbone": describe_backbone(self.backbone)})

    @classmethod
    def from_file(cls, path: Path) -> "InputNetwork":
        state, description = load_weights(path)
        network = cls(restore_backbone(description["backbone"], pop_prefix(state, "backbone.")))
        network.load_state_dict(state | network.backbone.state_dict(prefix="backbone."))
        return network.eval().requires_grad_(False)
