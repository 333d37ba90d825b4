"""From data sets to an input check's weight file. An interrupted run resumes from its checkpoints."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.training.data.datasets import read_dataset
from cotbox_clinic.training.input_check.classifier import InputCheckData, train_input_check
from cotbox_clinic.training.input_check.copies import SOURCE_SIZE
from cotbox_clinic.training.input_check.lung_localizer import train_lung_localizer
from cotbox_clinic.training.input_check.radiographs import FULL_SIZE, decode_images, list_radiographs
from cotbox_clinic.training.trainer import ProgressCallback, Trainer

LOCALIZER_STEP_COUNT, CLASSIFIER_STEP_COUNT = 150, 900
TRAINING_STRIDE, VALIDATION_STRIDE = 5, 2
"""Every n-th radiograph is used. The classifier learns from the transforms, and needs few patients."""


@dataclass(frozen=True)
class InputCheckJob:
    chest_directory: Path
    lungs_directory: Path
    slake_directory: Path
    encoder: str
    """The hub id or directory of a pretrained ResNet."""
    seed: int
    step_scale: float


def tune_input_check(
    job: InputCheckJob, output_path: Path, work_directory: Path, on_progress: ProgressCallback
) -> None:
    """Train on the training splits, set the thresholds on the validation split, and write `output_path`.

    Raises:
        InvalidInputError: A data set has no images of the kind that it should supply.
    """
    lung_boxes = read_dataset("chest-lungs", job.lungs_directory, "train").boxes
    slake = read_dataset("slake", job.slake_directory, "train")
    paths = {
        "training radiographs": list_radiographs(job.chest_directory, "train")[::TRAINING_STRIDE],
        "validation radiographs": list_radiographs(job.chest_directory, "validate", FULL_SIZE)[::VALIDATION_STRIDE],
        "images with lung boxes": list(lung_boxes),
        "CT or MR slices": [path for path in slake.images if path not in slake.radiographs],
    }
    if missing := [name for name, found in paths.items() if not found]:
        raise InvalidInputError(f"The data sets have no {' and no '.join(missing)}.")
    training, validation, boxed, others = (decode_images(each, SOURCE_SIZE) for each in paths.values())

    key = hashlib.sha256(repr((job, paths)).encode()).hexdigest()[:12]
    checkpoint_directory = work_directory / f"input-check-{key}"
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    trainer = Trainer(checkpoint_directory, job.seed, on_progress, torch.device("cpu"), torch.float32)
    localizer_steps, classifier_steps = (
        max(1, round(count * job.step_scale)) for count in (LOCALIZER_STEP_COUNT, CLASSIFIER_STEP_COUNT)
    )
    corners = torch.tensor(
        [[each[f"{side} lung"][0].corners for side in ("right", "left")] for each in lung_boxes.values()]
    )
    localizer = train_lung_localizer(job.encoder, boxed, corners, localizer_steps, trainer)
    frontal_pixels = torch.cat([training, boxed])
    data = InputCheckData(frontal_pixels, localizer.predict_corners(frontal_pixels), others, validation)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    train_input_check(job.encoder, data, classifier_steps, trainer).save_weights(output_path)
