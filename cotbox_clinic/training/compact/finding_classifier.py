"""Trains the finding classifier on labeled radiographs. The available boxes supervise its attention."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from cotbox_clinic.models.compact.finding_classifier import FindingClassifier, pool_regions
from cotbox_clinic.training.compact.localizer import EncodedExample, augment_batch, compute_center_heatmap
from cotbox_clinic.training.data.targets import TUNED_FINDINGS
from cotbox_clinic.training.trainer import Schedule, Trainer, create_shuffled_batches


def train_finding_classifier(
    classifier: FindingClassifier, encoded: list[EncodedExample], epochs: int, trainer: Trainer
) -> None:
    labeled = [item for item in encoded if item.example.findings]
    if not labeled:
        # No image is then classified as a radiograph, so the finding classifier is never used.
        nn.init.zeros_(classifier.radiograph.weight)
        nn.init.constant_(classifier.radiograph.bias, -1)
        return
    present, known = _build_labels(labeled, trainer.device)
    positives = present.sum(0).clamp(min=1)
    odds = (known.sum(0) - positives).clamp(min=1) / positives

    def compute_losses(batch: list[EncodedExample]) -> Iterator[Tensor]:
        cells, _, zoom, shift = augment_batch(batch)
        batch_present, batch_known = _build_labels(batch, trainer.device)
        boxed = [
            (row, column, compute_center_heatmap(boxes, cells.shape[-1], zoom[row], shift[row]))
            for row, item in enumerate(batch)
            for column, finding in enumerate(TUNED_FINDINGS)
            if (boxes := item.example.boxes.get(finding.name)) and item.example.findings.get(finding.name)
        ]
        cells = cells.to(trainer.dtype)
        for member in classifier.members:
            with trainer.autocast():
                logits, attention = member(cells)
            # The offset makes a logit of zero mean even odds. It is more stable than class weighting.
            label_loss = binary_cross_entropy_with_logits(
                logits - odds.log(), batch_present, batch_known, reduction="sum"
            )
            attention_loss = sum(-(heatmap * attention[row, column]).sum() for row, column, heatmap in boxed)
            yield (label_loss + 0.3 * attention_loss) / len(batch)

    def create_batches(rng: random.Random) -> list[list[EncodedExample]]:
        return create_shuffled_batches(labeled, 16, rng)

    trainer.train_stage(
        "scorer", classifier.members, Schedule(epochs, 3e-3, weight_decay=0.1), create_batches, compute_losses
    )
    whole = [item for item in labeled if not item.example.crop_to]
    pooled = torch.cat([pool_regions(item.cells[None]) for item in whole])
    _fit_ridge(classifier.linear, pooled, _build_labels(whole, trainer.device)[0], strength=3.0)
    typed_examples = [item for item in encoded if item.example.radiograph is not None]
    radiograph_labels = torch.tensor(
        [[float(bool(item.example.radiograph))] for item in typed_examples], device=trainer.device
    )
    _fit_ridge(
        classifier.radiograph,
        torch.stack([item.cells.float().mean((1, 2)) for item in typed_examples]),
        radiograph_labels,
        strength=1.0,
    )
    if radiograph_labels.all():
        nn.init.ones_(classifier.radiograph.bias)


def _build_labels(encoded: list[EncodedExample], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return two (examples, findings) masks: whether each finding is present, and whether its label is known."""
    codes = torch.tensor(
        [[item.example.findings.get(finding.name, -1) for finding in TUNED_FINDINGS] for item in encoded], device=device
    )
    return (codes == 1).float(), (codes != -1).float()


@torch.no_grad()
def _fit_ridge(layer: nn.Linear, inputs: Tensor, labels: Tensor, strength: float) -> None:
    """Fit ridge regression, scaled to log-odds by the class separation of its leave-one-out predictions."""
    mean, prevalence = inputs.mean(0), labels.mean(0)
    centered = (inputs - mean).cpu().double()
    gram = centered @ centered.T
    inverse = torch.linalg.inv(gram + (strength * gram.diagonal().mean() + 1e-6) * torch.eye(len(gram)))
    dual = inverse @ (labels - prevalence).cpu().double()
    held_out = labels - prevalence - (dual / inverse.diagonal()[:, None]).to(labels)
    high, low = ((held_out * side).sum(0) / side.sum(0).clamp(min=1) for side in (labels, 1 - labels))
    within = (held_out - torch.where(labels.bool(), high, low)).square().mean(0)
    slope = (high - low).clamp(min=0) / (within + 1e-9)
    layer.weight.copy_(slope[:, None] * (dual.T @ centered).to(labels))
    layer.bias.copy_(-layer.weight @ mean - slope * (high + low) / 2)
