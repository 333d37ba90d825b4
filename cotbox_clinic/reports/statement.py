"""The content of a report for one question, independent of the DICOM object that encodes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydicom import Dataset
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from cotbox_clinic.domain.assertions import Assertion, classify_answer
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.inference import AnswerStatus
from cotbox_clinic.domain.text import parse_yes_no
from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.reports.dicom.text import truncate_to_line

MODEL_NOTICE = "Written by an AI model. Not for diagnosis."

Presence = Literal["present", "absent"]
Side = Literal["left", "right", "bilateral"]


def infer_presence(question: str, answer: str) -> Presence | None:
    """Return what `answer` says of the finding or abnormality in `question`, or None if it says nothing certain."""
    presences: dict[Assertion, Presence] = {Assertion.POSITIVE: "present", Assertion.NEGATIVE: "absent"}
    return presences.get(classify_answer(question, answer))


@dataclass(frozen=True)
class ImageReference:
    sop_class_uid: str
    sop_instance_uid: str
    series_instance_uid: str
    frame: int | None  # None for a single-frame image, whose reference must have no frame number

    @classmethod
    def from_header(cls, header: Dataset, frame: int) -> "ImageReference":
        is_multi_frame = frame > 1 or re.match(r"\+?0*([2-9]|[1-9]\d)", read_text(header, "NumberOfFrames"))
        return cls(
            header.SOPClassUID, header.SOPInstanceUID, header.SeriesInstanceUID, frame if is_multi_frame else None
        )

    @property
    def is_tile(self) -> bool:
        """True for a whole-slide tile, whose coordinates must be declared relative to the frame."""
        return self.sop_class_uid == VLWholeSlideMicroscopyImageStorage

    def to_item(self) -> Dataset:
        item = Dataset()
        item.ReferencedSOPClassUID = self.sop_class_uid
        item.ReferencedSOPInstanceUID = self.sop_instance_uid
        if self.frame is not None:
            item.ReferencedFrameNumber = self.frame
        return item


@dataclass(frozen=True)
class Region:
    """A box to draw, and the patient's side that is coded with it."""

    box: PixelBox
    side: Side | None

    @property
    def outline(self) -> list[tuple[int, int]]:
        """The box as a closed polyline of (column, row), clockwise from the top left."""
        x1, y1, x2, y2 = self.box.corners
        return [(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)]


@dataclass(frozen=True)
class Statement:
    trail_id: str
    question: str
    status: AnswerStatus | Literal["withdrawn"]
    answer: str | None
    reason: str | None
    confidence: str | None  # as it is written: "0.93" or "uncalibrated"
    box: PixelBox | None
    image: ImageReference
    finding: str | None = None  # the catalogue id of the finding asked about
    review: str | None = None  # "confirmed" or "corrected"
    presence: Presence | None = None  # what the answer says of the finding or abnormality, whatever the polarity
    side: Side | None = None  # the patient's side to which the answer applies
    comment: str | None = None  # a reviewer's free text
    side_boxes: Mapping[Side, PixelBox] = field(default_factory=dict)  # "left" and "right", for a bilateral finding

    @property
    def is_positive(self) -> bool:
        """True if an answer is given and it reports a finding or an abnormality."""
        return self.answer is not None and self.presence == "present"

    @property
    def is_negative_or_withheld(self) -> bool:
        """True if the box is only the region that was examined."""
        return self.answer is None or self.presence == "absent"

    @property
    def regions(self) -> list[Region]:
        """One region for each side of a bilateral finding, or else `box`. A correction replaces the side boxes."""
        if self.box is None:
            return []
        if self.is_positive and self.side == "bilateral" and len(self.side_boxes) == 2 and self.review != "corrected":
            return [Region(box, side) for side, box in sorted(self.side_boxes.items())]
        return [Region(self.box, self.side)]

    @property
    def label(self) -> str:
        """The text beside the box. The answer comes first, because viewers truncate long labels."""
        question = f'"{truncate_to_line(self.question, 120)}"'
        if self.answer is None:
            summary = self.status.replace("_", " ").capitalize()
        else:
            summary = (parse_yes_no(self.answer) or "").capitalize() or truncate_to_line(self.answer, 120)
        separator = " - region examined for " if self.box and self.is_negative_or_withheld else " - "
        if self.is_positive and summary == "No":
            separator = " - abnormal: "
        notes = ["AI", self.review and f"{self.review} by a reviewer", self.answer and self.confidence]
        return f"{summary}{separator}{question} ({', '.join(filter(None, notes))})"
