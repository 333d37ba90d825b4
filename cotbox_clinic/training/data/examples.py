"""Training examples for tuning: whole images, crops, and augmented copies of the few lung radiographs."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageOps

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.training.data.datasets import LabeledDataset, compute_enclosing_box, open_rgb_image
from cotbox_clinic.training.data.targets import (
    TUNED_FINDINGS,
    WHOLE_IMAGE,
    GroundingTargets,
    group_boxes_by_target,
    sample_finding_question,
)
from cotbox_clinic.ttt.crop import mask_outside_box

_CROPS_PER_FINDING = 12
_AUGMENTED_COPY_COUNT = 2


@dataclass
class Example:
    image: Path
    questions: list[tuple[str, str]] = field(default_factory=list)
    boxes: dict[str, list[NormalizedBox]] = field(default_factory=dict)
    """By target."""
    fully_boxed: bool = False
    radiograph: bool | None = None
    """Whether it is a chest radiograph, where the data says."""
    findings: dict[str, bool] = field(default_factory=dict)
    """Each finding that is known to be present or absent."""
    crop_to: NormalizedBox | None = None
    window: tuple[float, float, float, float] | None = None
    """The region that an augmented copy shows. It may extend beyond the image."""
    gamma: float = 1.0

    def load_view(self) -> Image.Image:
        view = open_rgb_image(self.image)
        if self.window:
            x1, y1, x2, y2 = (round(corner * side) for corner, side in zip(self.window, view.size * 2, strict=True))
            view = ImageOps.autocontrast(view).point(lambda level: 255 * (level / 255) ** self.gamma)
            view = view.crop((x1, y1, x2, y2))
        return mask_outside_box(view, self.crop_to) if self.crop_to else view

    def sample_finding_questions(self, rng: random.Random) -> list[tuple[str, str]]:
        """Return questions and answers for up to two present findings and equally many absent ones."""
        present, absent = (
            [finding for finding in TUNED_FINDINGS if self.findings.get(finding.name) is is_present]
            for is_present in (True, False)
        )
        count = max(1, min(2, len(present)))
        return [
            (sample_finding_question(finding, rng), answer)
            for findings, answer in ((present, "yes"), (absent, "no"))
            for finding in rng.sample(findings, min(count, len(findings)))
        ]


def create_whole_image_examples(data: LabeledDataset) -> list[Example]:
    examples = {
        image: Example(
            image, boxes=group_boxes_by_target(data.boxes.get(image, {})), fully_boxed=image in data.fully_boxed
        )
        for image in data.images
    }
    for image in data.radiographs | data.fully_boxed:
        examples[image].radiograph = image in data.radiographs
    for question in data.questions:
        examples[question.image].questions.append((question.text, question.answer))
    for image, present in data.findings.items():
        examples[image].findings = {finding.name: finding.name in present for finding in TUNED_FINDINGS}
    return list(examples.values())


def create_crop_examples(examples: list[Example], targets: GroundingTargets, rng: random.Random) -> list[Example]:
    """Return a crop of each image whose questions name a boxed target, and matched pairs for each finding."""
    created = []
    with_finding = defaultdict(list)
    for example in examples:
        questions_by_target = defaultdict(list)
        for question, answer in example.questions:
            questions_by_target[targets.find_target(question)].append((question, answer))
        choices = [
            target
            for target in example.boxes
            if target in questions_by_target or not (questions_by_target or example.findings)
        ]
        if choices:
            target = rng.choice(choices)
            # A target absent from the image is absent from its crop, which supplies negative examples for crops.
            absent = [
                pair
                for other, pairs in questions_by_target.items()
                if other != WHOLE_IMAGE and other not in example.boxes
                for pair in pairs
                if pair[1] == "no" and "contain" in pair[0]
            ]
            boxes = {target: example.boxes[target]}
            created.append(
                Example(
                    example.image,
                    questions_by_target[target] + absent,
                    boxes,
                    radiograph=example.radiograph,
                    crop_to=compute_enclosing_box(boxes[target]),
                )
            )
        for name in example.boxes:
            if example.findings.get(name):
                with_finding[name].append(example)
    for name, positives in with_finding.items():
        negatives = [example for example in examples if example.findings.get(name) is False]
        for positive in rng.sample(positives, min(_CROPS_PER_FINDING, len(positives), len(negatives))):
            box = compute_enclosing_box(positive.boxes[name])
            for image, is_present in ((positive.image, True), (rng.choice(negatives).image, False)):
                created.append(
                    Example(image, boxes={name: [box]}, radiograph=True, findings={name: is_present}, crop_to=box)
                )
    return created


def create_augmented_examples(examples: list[Example], rng: random.Random) -> list[Example]:
    """Return copies with random framing and gamma of the images that have only boxes, which come from one hospital."""
    created = []
    for example in examples:
        if example.boxes and not example.questions and not example.findings:
            extent = compute_enclosing_box([box for boxes in example.boxes.values() for box in boxes])
            for _ in range(_AUGMENTED_COPY_COUNT):
                x1, y1 = extent.x1 - rng.uniform(0.01, 0.25), extent.y1 - rng.uniform(0.01, 0.25)
                x2, y2 = extent.x2 + rng.uniform(0.01, 0.25), extent.y2 + rng.uniform(0.01, 0.4)
                boxes = {
                    target: [
                        NormalizedBox(
                            (box.x1 - x1) / (x2 - x1),
                            (box.y1 - y1) / (y2 - y1),
                            (box.x2 - x1) / (x2 - x1),
                            (box.y2 - y1) / (y2 - y1),
                        )
                        for box in target_boxes
                    ]
                    for target, target_boxes in example.boxes.items()
                }
                created.append(
                    Example(
                        example.image,
                        boxes=boxes,
                        radiograph=example.radiograph,
                        window=(x1, y1, x2, y2),
                        gamma=2 ** rng.uniform(-1, 1),
                    )
                )
    return created
