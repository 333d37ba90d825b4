"""Training the input check on transformed copies of upright frontal radiographs, and setting its thresholds."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import ResNetBackbone, ResNetConfig

from cotbox_clinic.models.chest.input_network import THUMBNAIL_SIZE, InputLogits, InputNetwork
from cotbox_clinic.training.input_check.augmentation import (
    randomize_intensities,
    resize_pixels,
)
from cotbox_clinic.training.input_check.copies import (
    frame_frontals,
    frame_others,
    randomize_orientation,
    synthesize_laterals,
)
from cotbox_clinic.training.trainer import Schedule, Trainer

FRONTAL_COUNT, LATERAL_COUNT, OTHER_COUNT = 36, 8, 4
"""The composition of a batch."""
REJECTED_FRACTIONS = (0.003, 0.003, 0.009)
"""Of the validation images, for the not_frontal logit, the novelty and the cut_off logit."""
_STAGE_COUNT = 3
_STEPS_PER_CHECKPOINT = 100


@dataclass(frozen=True)
class InputCheckData:
    """Pixels are (images, 1, SOURCE_SIZE, SOURCE_SIZE) uint8."""

    frontal_pixels: Tensor
    lung_corners: Tensor
    """(images, 2, 4): the lung on the image's left, then the other."""
    other_pixels: Tensor
    """Images that are not chest radiographs."""
    validation_pixels: Tensor


def train_input_check(encoder: str, data: InputCheckData, step_count: int, trainer: Trainer) -> InputNetwork:
    torch.manual_seed(trainer.seed)
    settings = ResNetConfig.from_pretrained(encoder).to_dict()
    truncated = {name: settings[name][:_STAGE_COUNT] for name in ("depths", "hidden_sizes")}
    config = ResNetConfig(layer_type=settings["layer_type"], embedding_size=settings["embedding_size"], **truncated)
    network = InputNetwork(ResNetBackbone.from_pretrained(encoder, config=config)).to(trainer.device)

    def sample_frontals(count: int) -> tuple[Tensor, Tensor]:
        indices = torch.randint(len(data.frontal_pixels), (count,), device=data.frontal_pixels.device)
        return data.frontal_pixels[indices].to(trainer.device) / 255.0, data.lung_corners[indices].to(trainer.device)

    def compute_losses(_step: int) -> Iterator[Tensor]:
        frontals, cut_off_targets = frame_frontals(*sample_frontals(FRONTAL_COUNT))
        indices = torch.randint(len(data.other_pixels), (OTHER_COUNT,), device=data.other_pixels.device)
        others = frame_others(data.other_pixels[indices].to(trainer.device) / 255.0, *sample_frontals(OTHER_COUNT))
        laterals = synthesize_laterals(*sample_frontals(LATERAL_COUNT))
        pixels = randomize_intensities(resize_pixels(torch.cat([frontals, laterals, others]), THUMBNAIL_SIZE))
        pixels, corrections, is_negative = randomize_orientation(pixels)
        with trainer.autocast():
            logits = network(pixels)
        is_not_frontal = torch.arange(len(pixels), device=trainer.device) >= FRONTAL_COUNT
        frontal = slice(FRONTAL_COUNT)
        yield (
            cross_entropy(logits.corrections[frontal], corrections[frontal], label_smoothing=0.002)
            + binary_cross_entropy_with_logits(logits.negative[frontal], is_negative[frontal].float())
            + binary_cross_entropy_with_logits(logits.not_frontal, is_not_frontal.float())
            + 2 * binary_cross_entropy_with_logits(logits.cut_off[frontal], cut_off_targets)
        )

    epoch_count = max(1, round(step_count / _STEPS_PER_CHECKPOINT))

    def list_steps(_rng: random.Random) -> range:
        return range(step_count // epoch_count)

    trainer.train_stage("input check", network, Schedule(epoch_count, 1e-3, 0.05), list_steps, compute_losses)
    _fit_thresholds(network, data, trainer)
    return network


@torch.no_grad()
def _fit_thresholds(network: InputNetwork, data: InputCheckData, trainer: Trainer) -> None:
    def predict(pixels: Tensor, is_augmented: bool) -> InputLogits:
        outputs = []
        for chunk in pixels.split(256):
            thumbnails = resize_pixels(chunk.to(trainer.device) / 255.0, THUMBNAIL_SIZE)
            outputs.append(network(randomize_intensities(thumbnails) if is_augmented else thumbnails))
        return InputLogits(*map(torch.cat, zip(*outputs, strict=True)))

    torch.manual_seed(trainer.seed)  # A resumed run skips the draws of the finished epochs.
    features = predict(data.frontal_pixels, is_augmented=True).features
    network.feature_mean = features.mean(0)
    variances, directions = torch.linalg.eigh(features.T.cov())
    network.whitening = directions / (variances + 0.01 * variances.mean()).sqrt()
    logits = predict(data.validation_pixels, is_augmented=False)
    scores = logits.not_frontal, network.compute_novelty(logits.features), logits.cut_off
    network.thresholds = torch.stack(
        [each.quantile(1 - fraction) for each, fraction in zip(scores, REJECTED_FRACTIONS, strict=True)]
    )
