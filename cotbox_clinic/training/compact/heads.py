"""Trains an adapter's small networks in sequence, on the frozen tower's features."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cotbox_clinic.models.compact.features import compute_gray_pixels
from cotbox_clinic.models.compact.heads import Heads
from cotbox_clinic.models.compact.text_features import hash_terms, hash_wording
from cotbox_clinic.models.vlm.families.smolvlm import SmolVLM
from cotbox_clinic.training.compact.finding_classifier import train_finding_classifier
from cotbox_clinic.training.compact.localizer import EncodedExample, train_localizer
from cotbox_clinic.training.data.examples import Example
from cotbox_clinic.training.data.targets import GroundingTargets
from cotbox_clinic.training.trainer import Schedule, Trainer, create_shuffled_batches

_IMAGES_FOR_PROJECTION = 400


@dataclass(frozen=True)
class StageEpochs:
    """The number of epochs of each training stage. The field names are the stage names."""

    answerer: int = 5
    reader: int = 8
    locator: int = 50
    scorer: int = 14
    chooser: int = 24


def train_heads(
    backbone: SmolVLM, examples: list[Example], targets: GroundingTargets, epochs: StageEpochs, trainer: Trainer
) -> Heads:
    heads = create_heads(backbone, examples, targets, trainer)
    encoded = [encode_example(heads, backbone, example, trainer) for example in examples]
    questions = {question for example in examples for question, _ in example.questions}
    train_target_classifier(
        heads,
        {question: targets.find_target(question) for question in sorted({*questions, *targets.generate_questions()})},
        epochs.reader,
        trainer,
    )
    train_localizer(heads.locator, encoded, targets.names, epochs.locator, trainer)
    train_finding_classifier(heads.scorer, encoded, epochs.scorer, trainer)
    train_answer_classifiers(heads.eval(), encoded, epochs.chooser, trainer)
    return heads


def create_heads(backbone: SmolVLM, examples: list[Example], targets: GroundingTargets, trainer: Trainer) -> Heads:
    torch.manual_seed(trainer.seed)
    answers = sorted({"yes", "no", *(answer for example in examples for _, answer in example.questions)})
    whole_examples = [example for example in examples if not example.crop_to and not example.window]
    question_counts = Counter(hash_wording(question) for example in whole_examples for question, _ in example.questions)
    heads = Heads(backbone.model.config.vision_config.hidden_size, targets.names, answers, question_counts).to(
        trainer.device
    )
    sample = random.Random(trainer.seed).sample(whole_examples, min(_IMAGES_FOR_PROJECTION, len(whole_examples)))
    heads.projection.fit_whitening(backbone.get_features(example.load_view()) for example in sample)
    return heads


def encode_example(heads: Heads, backbone: SmolVLM, example: Example, trainer: Trainer) -> EncodedExample:
    view = example.load_view()
    cells = heads.projection(backbone.get_features(view))
    return EncodedExample(
        example, cells.to(trainer.dtype), compute_gray_pixels(view, cells.shape[-1]).to(trainer.device)
    )


def train_target_classifier(heads: Heads, labeled: dict[str, str], epochs: int, trainer: Trainer) -> None:
    rows = [(hash_terms(question), heads.targets.index(target)) for question, target in labeled.items()]

    def compute_losses(batch: list[tuple[Tensor, int]]) -> Iterator[Tensor]:
        questions, labels = zip(*batch, strict=True)
        yield cross_entropy(heads.reader(questions), torch.tensor(labels, device=trainer.device))

    trainer.train_stage(
        "reader",
        heads.reader,
        Schedule(epochs, 2e-2, 0.01),
        lambda rng: create_shuffled_batches(rows, 64, rng),
        compute_losses,
    )


def train_answer_classifiers(heads: Heads, encoded: list[EncodedExample], epochs: int, trainer: Trainer) -> None:
    answer_indices = {answer: index for index, answer in enumerate(heads.answers)}
    rows: list[tuple[Tensor, ...]] = []
    for item in encoded:
        if item.example.questions:
            features = heads.encode_image(item.cells.float(), item.pixels)
            rows += [
                (
                    hash_terms(question),
                    torch.tensor(answer_indices[answer], device=trainer.device),
                    *heads.build_classifier_inputs(features, question),
                )
                for question, answer in item.example.questions
            ]

    def compute_losses(batch: list[tuple[Tensor, ...]]) -> Iterator[Tensor]:
        questions, *columns = zip(*batch, strict=True)
        labels, *inputs = (torch.stack(column) for column in columns)
        for member in heads.choosers:
            with trainer.autocast():
                logits = member(questions, *inputs)
            yield cross_entropy(logits.float(), labels, label_smoothing=0.02)

    trainer.train_stage(
        "chooser",
        heads.choosers,
        Schedule(epochs, 3e-3, 0.05),
        lambda rng: create_shuffled_batches(rows, 96, rng),
        compute_losses,
    )
