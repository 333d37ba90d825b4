"""Verified and withdrawal reports, which a reviewer issues to replace an earlier report."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from uuid import uuid4

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes as standard

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.questions import parse_question
from cotbox_clinic.errors import ConflictError, InvalidInputError
from cotbox_clinic.reports.dicom import codes
from cotbox_clinic.reports.dicom.measurement_group import (
    build_evaluations,
    build_measurement_groups,
    find_children,
    read_measurement_groups,
    read_text_values,
    read_trail_id,
)
from cotbox_clinic.reports.dicom.sop_common import build_item, create_instance, to_person_name
from cotbox_clinic.reports.dicom.sr import NOTICE, build_container, read_predecessor_uids, set_predecessors
from cotbox_clinic.reports.dicom.text import escape_invalid_characters, to_long_string, truncate_to_line
from cotbox_clinic.reports.dicom.uids import derive_uid
from cotbox_clinic.reports.statement import Presence, Side, Statement, infer_presence


@dataclass(frozen=True)
class Verifier:
    name: str
    organization: str

    def __post_init__(self) -> None:
        if not (to_person_name(self.name).strip() and self.organization.strip()):
            raise InvalidInputError("A verified report must name the verifier and their organization.")


@dataclass(frozen=True)
class ReviewedAnswer:
    """The result of reviewing one question. If `answer` is None, the question is reported as indeterminate."""

    answer: str | None
    box: PixelBox | None
    presence: Presence | None = None  # The reviewer's choice. Without one, it is inferred from the answer.
    side: Side | None = None
    finding: str | None = None  # The catalogue id, for a report that has none.
    comment: str | None = None


def build_verified_report(
    original: Dataset, verifier: Verifier, reviews: Mapping[str, ReviewedAnswer], replaces: Sequence[str] = ()
) -> Dataset:
    """Return the VERIFIED successor of the model's report `original`.

    Args:
        reviews: The review of every trail in `original`, by trail id: verification covers the whole document.
        replaces: The UIDs of the reports issued since `original`, newest first.

    Raises:
        ConflictError: A trail of `original` is missing from `reviews`.
    """
    statements = read_statements(original)
    for statement in statements:
        if statement.trail_id not in reviews:
            raise ConflictError(
                f'This report also answers "{truncate_to_line(statement.question, 120)}". Review that first.'
            )
    reviewed = [apply_review(statement, reviews[statement.trail_id]) for statement in statements]
    notice = f"{NOTICE} Reviewed by {verifier.name}; this report replaces the earlier one."
    report = _build_successor(original, verifier, reviewed, "AI answers, reviewed, not for diagnosis", notice)
    set_predecessors(report, [*replaces, *read_predecessor_uids(report)])
    return report


def build_withdrawal_report(original: Dataset, verifier: Verifier, reason: str) -> Dataset:
    """Return a successor of `original` with the same questions and no answers or boxes."""
    reason = reason.strip() or "no reason was given"
    withdrawn = [
        Statement(
            statement.trail_id,
            statement.question,
            "withdrawn",
            None,
            reason,
            None,
            None,
            statement.image,
            statement.finding,
        )
        for statement in read_statements(original)
    ]
    notice = (
        f"WITHDRAWN by {verifier.name}. Disregard the earlier report, which an AI model wrote, and any presentation "
        f"state or key image that came with it. Not for diagnosis. Reason: {reason}"
    )
    return _build_successor(original, verifier, withdrawn, "AI answers WITHDRAWN", notice)


def read_statements(report: Dataset) -> list[Statement]:
    (study,) = report.CurrentRequestedProcedureEvidenceSequence
    series_uids = {
        instance.ReferencedSOPInstanceUID: series.SeriesInstanceUID
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    }
    return read_measurement_groups(_find_measurement_groups(report), series_uids)


def _find_measurement_groups(report: Dataset) -> Sequence[Dataset]:
    return find_children(find_children(report, standard.DCM.ImagingMeasurements)[0], standard.DCM.MeasurementGroup)


def apply_review(statement: Statement, review: ReviewedAnswer) -> Statement:
    """Return the model's `statement` as confirmed or corrected by `review`."""
    answer = escape_invalid_characters((review.answer or "").strip()) or None
    statement = replace(statement, finding=statement.finding or review.finding, comment=review.comment)
    is_same_finding = review.presence in (None, statement.presence) and review.side in (None, statement.side)
    if (answer, review.box) == (statement.answer, statement.box) and is_same_finding:
        return replace(statement, review="confirmed")
    # The model's confidence and side boxes do not apply to a corrected answer.
    corrected = replace(statement, answer=answer, box=review.box, confidence=None, review="corrected", side_boxes={})
    if answer is None:
        return replace(
            corrected, status="indeterminate", reason="the reviewer gave no answer", presence=None, side=None
        )
    presence = review.presence or infer_presence(statement.question, answer)
    side = review.side or (parse_question(statement.question).side if presence else None)
    return replace(corrected, status="answered", reason=None, presence=presence, side=side)


def _read_algorithm(group: Dataset) -> sr.AlgorithmIdentification | None:
    names, versions = (
        read_text_values(group, standard.DCM.AlgorithmName),
        read_text_values(group, standard.DCM.AlgorithmVersion),
    )
    parameters = read_text_values(group, standard.DCM.AlgorithmParameters)
    return sr.AlgorithmIdentification(names[0], versions[0], parameters) if names else None


def _build_successor(
    original: Dataset, verifier: Verifier, statements: Sequence[Statement], description: str, notice: str
) -> Dataset:
    report = create_instance(original, original.SOPClassUID, "SR", derive_uid(uuid4().hex), description)
    for element in original:
        if element.tag not in report:
            report.add(deepcopy(element))
    report.ContentDate, report.ContentTime = report.InstanceCreationDate, report.InstanceCreationTime
    report.VerificationFlag = "VERIFIED"
    report.PreliminaryFlag = "FINAL"
    report.VerifyingObserverSequence = [
        build_item(
            VerifyingObserverName=to_person_name(to_long_string(verifier.name)),
            VerifyingOrganization=to_long_string(verifier.organization),
            VerificationDateTime=f"{datetime.now().astimezone():%Y%m%d%H%M%S%z}",
            VerifyingObserverIdentificationCodeSequence=[],
        )
    ]
    set_predecessors(report, [original.SOPInstanceUID, *read_predecessor_uids(original)])
    algorithms = {read_trail_id(group): _read_algorithm(group) for group in _find_measurement_groups(original)}
    groups = (
        group
        for statement in statements
        for group in build_measurement_groups(
            statement, None if statement.review == "corrected" else algorithms[statement.trail_id]
        )
    )
    (examined,) = read_text_values(find_children(original, codes.QUALITATIVE_EVALUATIONS)[0], codes.EXAMINED)
    # These are the last two containers of every report that `build_structured_report` writes.
    report.ContentSequence = [
        *report.ContentSequence[:-2],
        build_container(standard.DCM.ImagingMeasurements, groups),
        build_container(
            codes.QUALITATIVE_EVALUATIONS, build_evaluations((codes.NOTICE, notice), (codes.EXAMINED, examined))
        ),
    ]
    return report
