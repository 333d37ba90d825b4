"""Readers for the public data sets in their published layouts, and for a site's export."""

import json
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.findings import find_finding_by_label
from cotbox_clinic.domain.lexicon import find_named_findings
from cotbox_clinic.domain.text import split_words
from cotbox_clinic.errors import InvalidInputError, UsageError
from cotbox_clinic.training.data.tables import parse_number, parse_required_text, parse_split, read_table

Split = Literal["train", "validate", "test"]


@dataclass(frozen=True)
class LabeledQuestion:
    image: Path
    text: str
    answer: str
    closed: bool
    box: NormalizedBox | None = None
    finding: str | None = None
    """The finding's name, if the question was generated from a radiograph's label."""


@dataclass
class LabeledDataset:
    questions: list[LabeledQuestion] = field(default_factory=list)
    boxes: dict[Path, dict[str, list[NormalizedBox]]] = field(default_factory=dict)
    """By image and lower-case label."""
    findings: dict[Path, frozenset[str]] = field(default_factory=dict)
    """Chest radiographs, each with all the findings that it has."""
    fully_boxed: set[Path] = field(default_factory=set)
    """Images on which a label without a box is absent."""
    radiographs: set[Path] = field(default_factory=set)
    """Chest radiographs."""
    descriptions: dict[Path, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The data set's free text on each image's modality, plane and body part."""

    @property
    def images(self) -> list[Path]:
        return sorted({*(question.image for question in self.questions), *self.boxes, *self.findings})


def merge_datasets(datasets: Iterable[LabeledDataset]) -> LabeledDataset:
    merged = LabeledDataset()
    for dataset in datasets:
        merged.questions += dataset.questions
        merged.boxes |= dataset.boxes
        merged.findings |= dataset.findings
        merged.fully_boxed |= dataset.fully_boxed
        merged.radiographs |= dataset.radiographs
        merged.descriptions |= dataset.descriptions
    return merged


def open_rgb_image(image: Path) -> Image.Image:
    return Image.open(image).convert("RGB")


def compute_enclosing_box(boxes: Sequence[NormalizedBox]) -> NormalizedBox:
    x1, y1, x2, y2 = zip(*(box.corners for box in boxes), strict=True)
    return NormalizedBox(min(x1), min(y1), max(x2), max(y2))


def read_dataset(name: str, directory: Path, split: Split) -> LabeledDataset:
    if name not in READERS:
        raise UsageError(f"There is no data set {name!r}. Choose one of {', '.join(READERS)}.")
    try:
        return READERS[name](directory, split)
    except FileNotFoundError as error:
        raise InvalidInputError(f"{error.filename} is missing. Is {directory} the {name} data set?") from error
    except (EOFError, KeyError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise InvalidInputError(f"{directory} is not laid out as the {name} data set: {error!r}") from error


def _read_slake(directory: Path, split: Split) -> LabeledDataset:
    data = LabeledDataset()
    for row in _read_json(directory / f"{split}.json"):
        if row["q_lang"] == "en" and row["answer"]:
            image = directory / "imgs" / row["img_name"]
            data.questions.append(_create_question(image, row["question"], row["answer"], row["answer_type"]))
            data.descriptions[image] += [row["modality"], row.get("location", "")]
            if row.get("content_type") in ("Modality", "Plane"):
                data.descriptions[image].append(row["answer"])
            if row["modality"] == "X-Ray":
                data.radiographs.add(image)
    for image in data.images:
        labeled = [pair for entry in _read_json(image.with_name("detection.json")) for pair in entry.items()]
        data.boxes[image] = _normalize_boxes(image, labeled)
        data.fully_boxed.add(image)
    return data


def _read_vqa_rad(directory: Path, split: Split) -> LabeledDataset:
    """The published training split has no validation part, so a tenth of its images are set aside as one."""
    data = LabeledDataset()
    for row in _read_json(directory / "VQA_RAD Dataset Public.json"):
        held_out = _hash_to_bucket(row["image_name"], 10) == 0
        if split == ("test" if row["phrase_type"].startswith("test_") else "validate" if held_out else "train"):
            image = directory / "VQA_RAD Image Folder" / row["image_name"]
            data.questions.append(_create_question(image, row["question"], row["answer"], row["answer_type"]))
            data.descriptions[image].append(row.get("image_organ", ""))
            if row.get("question_type") in ("MODALITY", "PLANE"):
                data.descriptions[image].append(str(row["answer"]))
    return data


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"the questions refer to {module}.{name}, and only plain data is read")


def _read_pathvqa(directory: Path, split: Split) -> LabeledDataset:
    """Read the authors' `pvqa` directory. Its questions are pickled, and are loaded with every class rejected."""
    part = "val" if split == "validate" else split
    with (directory / "qas" / part / f"{part}_qa.pkl").open("rb") as file:
        rows = _PlainUnpickler(file).load()
    images = directory / "images" / part
    return LabeledDataset(
        [_create_question(images / f"{row['image']}.jpg", row["question"], row["answer"]) for row in rows]
    )


def _read_nih_chest(directory: Path, split: Split) -> LabeledDataset:
    data = LabeledDataset()
    for row in read_table(
        directory / "labels.csv", {"image": parse_required_text, "split": parse_split, "labels": str}
    ):
        if row["split"] == split:
            findings = (find_finding_by_label(label) for label in row["labels"].split("|"))
            data.findings[directory / "images" / row["image"]] = frozenset(
                finding.name for finding in findings if finding
            )
    labeled = defaultdict(list)
    coordinates = dict.fromkeys(("x", "y", "width", "height"), parse_number)
    for row in read_table(
        directory / "boxes.csv", {"image": parse_required_text, "label": parse_required_text, **coordinates}
    ):
        labeled[directory / "images" / row["image"]].append((row["label"], [row[key] for key in coordinates]))
    data.boxes = {image: _normalize_boxes(image, pairs) for image, pairs in labeled.items() if image in data.findings}
    data.radiographs = set(data.findings)
    return data


def _read_chest_lungs(directory: Path, split: Split) -> LabeledDataset:
    """Split by patient: about three fifths, one fifth and one fifth."""
    data = LabeledDataset()
    for row in _read_json(directory / "boxes.json"):
        if split == ("test", "validate", "train", "train", "train")[_hash_to_bucket(row["patient"], 5)]:
            image = directory / "images" / row["image"]
            data.boxes[image] = _normalize_boxes(image, row["boxes"].items())
    data.radiographs = set(data.boxes)
    return data


def _read_site(directory: Path, split: Split) -> LabeledDataset:
    """Read the reviewers' verdicts that `audit export` writes."""
    lines = (directory / f"{split}.jsonl").read_text(encoding="utf-8-sig").split("\n")
    data = LabeledDataset()
    for row in (json.loads(line) for line in lines if line.strip()):
        question = _create_question(directory / row["image"], row["question"], row["answer"], box=row.get("box"))
        data.questions.append(question)
        # A box's label is the finding asked about, or otherwise the question. A "no" has no box.
        if question.box and question.box.area < 1 and question.answer != "no":
            findings = find_named_findings(question.text)
            label = findings[0].name if findings else " ".join(split_words(question.text))
            data.boxes.setdefault(question.image, {})[label] = [question.box]
    return data


READERS: dict[str, Callable[[Path, Split], LabeledDataset]] = {
    "slake": _read_slake,
    "vqa-rad": _read_vqa_rad,
    "pathvqa": _read_pathvqa,
    "nih-chest": _read_nih_chest,
    "chest-lungs": _read_chest_lungs,
    "site": _read_site,
}


def _create_question(
    image: Path, text: str, answer: object, answer_type: str = "", box: list[float] | None = None
) -> LabeledQuestion:
    """If `answer_type` is empty, a question is closed when its answer is yes or no."""
    answer = " ".join(str(answer).lower().split())
    closed = answer_type.strip() == "CLOSED" if answer_type else answer in ("yes", "no")
    return LabeledQuestion(image, text.strip(), answer, closed, NormalizedBox(*box) if box else None)


def _normalize_boxes(image: Path, labeled: Iterable[tuple[str, Sequence[float]]]) -> dict[str, list[NormalizedBox]]:
    with Image.open(image) as file:
        columns, rows = file.size
    boxes = defaultdict(list)
    for label, (x, y, width, height) in labeled:
        corners = (x / columns, y / rows, (x + max(width, 1)) / columns, (y + max(height, 1)) / rows)
        boxes[label.lower()].append(NormalizedBox(*(min(max(corner, 0.0), 1.0) for corner in corners)))
    return dict(boxes)


def _hash_to_bucket(name: str, bucket_count: int) -> int:
    return zlib.crc32(name.encode()) % bucket_count


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
