"""Encoding question results as DICOM objects and overlay images."""

import uuid
from collections import Counter
from collections.abc import Iterator, Sequence

from PIL.Image import Image
from pydicom import Dataset

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.questions import parse_question
from cotbox_clinic.imaging.dicom.reader import open_dicom_file
from cotbox_clinic.imaging.pixels.description import read_pixel_description
from cotbox_clinic.imaging.pixels.grayscale import read_grayscale_transform
from cotbox_clinic.pipeline.prediction import QuestionResult
from cotbox_clinic.pipeline.request import StudyRequest
from cotbox_clinic.pipeline.study_loader import StudyLoader
from cotbox_clinic.reports.dicom.codes import find_coded_finding
from cotbox_clinic.reports.dicom.presentation_state import DisplaySettings, build_presentation_state
from cotbox_clinic.reports.dicom.sr import Coverage, build_structured_report
from cotbox_clinic.reports.dicom.uids import derive_uid, derive_uuid
from cotbox_clinic.reports.overlay import build_key_image, draw_overlay
from cotbox_clinic.reports.statement import Presence, Side, Statement, infer_presence


class ReportBuilder:
    def __init__(self, request: StudyRequest, loader: StudyLoader, answers: Sequence[QuestionResult]) -> None:
        job_id = request.job_id or uuid.uuid4().hex
        self.uid = derive_uid(job_id, "report")
        self._loader = loader
        self.examined = _describe_coverage(loader)
        self.pairs = [
            (answer, _build_statement(answer, derive_uuid(job_id, "trail", answer.question).hex, loader))
            for answer in answers
        ]
        self.report = build_structured_report(
            answers[0].view.header,
            self.uid,
            [statement for _, statement in self.pairs],
            Coverage(list(loader.references.values()), self.examined),
            {statement.trail_id: answer.model for answer, statement in self.pairs},
            request.predecessors,
        )

    def draw_overlays(self) -> Iterator[Image]:
        return (_draw_result_overlay(answer, statement) for answer, statement in self.pairs)

    def build_key_images(self) -> Iterator[Dataset]:
        """Yield a key image for each statement that has a box."""
        boxed = [(answer, statement) for answer, statement in self.pairs if statement.box]
        for number, (answer, statement) in enumerate(boxed, 1):
            yield build_key_image(
                answer.view.header, self.uid, number, _draw_result_overlay(answer, statement), statement
            )

    def build_presentation_states(self) -> Iterator[Dataset]:
        """Yield a presentation state for each frame that has a box."""
        frames = {statement.image: answer for answer, statement in self.pairs if statement.box}
        for number, (image, answer) in enumerate(frames.items(), 1):
            statements = [statement for _, statement in self.pairs if statement.box and statement.image == image]
            yield build_presentation_state(
                answer.view.header, self.uid, number, _read_display_settings(answer, self._loader), statements
            )


def _read_display_settings(answer: QuestionResult, loader: StudyLoader) -> DisplaySettings:
    steps = answer.view.steps
    if "voi" not in steps:
        return DisplaySettings(steps, None)
    with open_dicom_file(loader.get_frame_ref(answer.position).path) as file:
        return DisplaySettings(
            steps,
            read_grayscale_transform(
                file, read_pixel_description(file), answer.view.frame, loader.window
            ).build_voi_lut(steps),
        )


def _draw_result_overlay(answer: QuestionResult, statement: Statement) -> Image:
    return draw_overlay(answer.view.image, (answer.view.columns, answer.view.rows), statement)


def _build_statement(answer: QuestionResult, trail_id: str, loader: StudyLoader) -> Statement:
    uncalibrated = None if answer.model.calibrated else "uncalibrated"
    # The confidence of a withheld answer stays in the trail: in the report it would seem to qualify the result.
    confidence = None if answer.text is None else answer.confidence
    presence = None if answer.text is None else infer_presence(answer.question, answer.text)
    side, side_boxes = _locate_finding(answer, presence)
    return Statement(
        trail_id=trail_id,
        question=answer.question,
        status=answer.status,
        answer=answer.text,
        reason=answer.reason,
        confidence=uncalibrated if confidence is None else f"{confidence:.2f}",
        box=answer.box,
        image=loader.references[answer.position],
        finding=find_coded_finding(answer.question, answer.view.kind),
        presence=presence,
        side=side,
        side_boxes=side_boxes,
    )


def _locate_finding(answer: QuestionResult, presence: Presence | None) -> tuple[Side | None, dict[Side, PixelBox]]:
    """Return the patient's side to which `answer` applies, and the box of each side if it is bilateral."""
    inference = answer.examination
    if presence is None or inference is None:
        return None, {}
    if inference.input_check and not inference.input_check.is_side_certain:
        return None, {}
    if presence == "absent" or not inference.side_boxes:
        return parse_question(answer.question).side, {}
    if len(inference.side_boxes) == 1:
        return next(iter(inference.side_boxes)), {}
    size = answer.view.columns, answer.view.rows
    return "bilateral", {side: box.to_pixels(*size) for side, box in inference.side_boxes.items()}


def _describe_coverage(loader: StudyLoader) -> str:
    selection = loader.selection
    description = f"{selection.description[:1].upper()}{selection.description[1:]}."
    if selection.is_exposure_set and selection.frames_in_series > 1:
        description += f" {len(loader.references)} of them could be examined; each answer references its own image."
    elif not (loader.is_volume or selection.out_of_scope) and selection.frames_in_series > 1:
        description += f" Only the chosen one of its {selection.frames_in_series} frames was examined."
    if loader.is_volume:
        description += (
            f" {len(loader.references)} of its {selection.frames_in_series} frames were screened;"
            " each box and confidence is that of the question's key frame."
        )
    if (incomplete_reason := loader.study.incomplete_reason) is not None:
        description += f" The study is incomplete ({incomplete_reason}), so negative answers are withheld."
    for reason, file_count in Counter(loader.unreadable.values()).items():
        description += f" {file_count} file(s) could not be read: {reason.rstrip('.')}."
    for reason, file_count in Counter(file.reason for file in loader.study.skipped_files if not file.damaged).items():
        description += f" {file_count} file(s) were left out: {reason}."
    if loader.repaired_keywords:
        description += (
            f" The source has no usable {', '.join(sorted(loader.repaired_keywords))}; the report's are stand-ins."
        )
    return description
