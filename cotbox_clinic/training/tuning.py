"""Tunes an adapter on data sets. Each stage saves checkpoints in the work directory, from which a rerun resumes."""

import hashlib
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from safetensors.torch import save_file

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import UsageError
from cotbox_clinic.models.adapter import (
    CALIBRATION_FILENAME,
    HEADS_FILENAME,
    LORA_FILENAME,
    MANIFEST_FILENAME,
    OOD_FILENAME,
    Adapter,
    find_adapter,
)
from cotbox_clinic.models.loading import load_adapter_weights, load_predictor
from cotbox_clinic.models.vlm.answerer import LanguageAnswerer
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.families.smolvlm import SmolVLM
from cotbox_clinic.training.calibration import calibrate_model, check_question_counts
from cotbox_clinic.training.compact.heads import StageEpochs, train_heads
from cotbox_clinic.training.compact.lora import train_lora
from cotbox_clinic.training.data.datasets import LabeledDataset, merge_datasets, read_dataset
from cotbox_clinic.training.data.examples import (
    create_augmented_examples,
    create_crop_examples,
    create_whole_image_examples,
)
from cotbox_clinic.training.data.synthetic_questions import generate_synthetic_questions
from cotbox_clinic.training.data.targets import GroundingTargets
from cotbox_clinic.training.trainer import ProgressCallback, Trainer


@dataclass(frozen=True)
class TuningJob:
    datasets: list[tuple[str, Path]]
    choice: ModelSettings
    output_directory: Path
    work_directory: Path
    seed: int
    epochs: StageEpochs
    calibrate_only: bool
    on_progress: ProgressCallback


def tune_adapter(job: TuningJob) -> None:
    if job.output_directory.exists() and any(job.output_directory.iterdir()):
        raise UsageError(f"{job.output_directory} is not empty. Choose a new output directory.")
    train, validate = (
        merge_datasets(read_dataset(*source, split) for source in job.datasets) for split in ("train", "validate")
    )
    check_question_counts(train, validate)
    base = find_adapter(job.choice.name)

    # The adapter is assembled in the work directory, so that an incomplete one is never loaded as a model.
    staging_directory = job.work_directory / "adapter"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    manifest = base.manifest.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if (local := base.directory / base.manifest.weights).is_dir():
        manifest["weights"] = str(local.resolve())
    (staging_directory / MANIFEST_FILENAME).write_text(tomli_w.dumps(manifest), encoding="utf-8")
    if job.calibrate_only:
        for path in filter(None, map(base.find_file, (LORA_FILENAME, HEADS_FILENAME))):
            shutil.copyfile(path, staging_directory / path.name)
    else:
        train.questions += generate_synthetic_questions(train, random.Random(job.seed))
        _train_weights(job, train, staging_directory)

    predictor = load_predictor(job.choice.model_copy(update={"name": str(staging_directory)}))
    assert isinstance(predictor.answerer, LanguageAnswerer)
    calibration, ood_detector = calibrate_model(
        predictor, train, validate, _create_trainer(job, predictor.answerer.backbone, train)
    )
    ood_detector.save_tensors(staging_directory / OOD_FILENAME)
    (staging_directory / CALIBRATION_FILENAME).write_text(
        calibration.model_dump_json(indent=2, exclude_defaults=True) + "\n", encoding="utf-8"
    )
    shutil.copytree(staging_directory, job.output_directory, dirs_exist_ok=True)


def _train_weights(job: TuningJob, train: LabeledDataset, staging_directory: Path) -> None:
    backbone = load_adapter_weights(Adapter.from_directory(staging_directory), job.choice).backbone
    if not isinstance(backbone, SmolVLM):
        raise UsageError(
            "Only SmolVLM models can be tuned. Any other can be calibrated: set calibrate_only (--calibrate-only)."
        )
    trainer = _create_trainer(job, backbone, train)
    targets, rng = GroundingTargets(train), random.Random(job.seed)
    whole_examples = create_whole_image_examples(train)
    examples = (
        whole_examples
        + create_crop_examples(whole_examples, targets, rng)
        + create_augmented_examples(whole_examples, rng)
    )
    for example in trainer.track_progress("features", examples):
        backbone.get_features(example.load_view())
    train_heads(backbone, examples, targets, job.epochs, trainer).save_weights(staging_directory / HEADS_FILENAME)
    lora = train_lora(backbone, examples, job.epochs.answerer, trainer)
    save_file({name: weights.half().contiguous() for name, weights in lora.items()}, staging_directory / LORA_FILENAME)


def _create_trainer(job: TuningJob, backbone: VlmBackbone, train: LabeledDataset) -> Trainer:
    """Key the caches and checkpoints by all of their inputs, so that other data or settings never resume from them."""
    manifest = backbone.manifest
    tower = (manifest.weights, manifest.revision, manifest.tile, backbone.model.dtype)
    if isinstance(backbone, SmolVLM):
        backbone.feature_cache_directory = _create_keyed_directory(job.work_directory, "features", tower)
    labels = train.questions, train.boxes, {image: sorted(findings) for image, findings in train.findings.items()}
    directory = _create_keyed_directory(
        job.work_directory, "checkpoints", (tower, manifest.prompts, labels, job.seed, job.epochs)
    )
    return Trainer(directory, job.seed, job.on_progress, backbone.device, backbone.model.dtype)


def _create_keyed_directory(work_directory: Path, name: str, key: object) -> Path:
    directory = work_directory / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    directory.mkdir(exist_ok=True)
    return directory
