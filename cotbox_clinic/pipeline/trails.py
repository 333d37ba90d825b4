"""Building the trails of answers and of failures."""

import platform
import uuid
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pydicom import Dataset

from cotbox_clinic import __version__
from cotbox_clinic.domain.inference import ModelIdentity
from cotbox_clinic.domain.questions import parse_question
from cotbox_clinic.domain.trail import ReportFile, SourceImage, Subject, Trail
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.authorship import PRODUCT_NAME
from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.studies import Study
from cotbox_clinic.pipeline.damaged_headers import read_common_subject
from cotbox_clinic.pipeline.prediction import QuestionResult
from cotbox_clinic.pipeline.request import StudyRequest
from cotbox_clinic.pipeline.study_loader import StudyLoader
from cotbox_clinic.reports.statement import Statement

LIBRARIES = ("highdicom", "imagecodecs", "numpy", "peft", "pillow", "pydicom", "torch", "transformers")


def build_answer_trail(
    request: StudyRequest,
    loader: StudyLoader,
    answer: QuestionResult,
    statement: Statement,
    report: ReportFile,
    seconds: Mapping[str, float],
) -> Trail:
    view, path = answer.view, loader.get_frame_ref(answer.position).path
    # The trail records the file's own UIDs, even if the report has replacements.
    instance = loader.get_instance(answer.position)
    return Trail(
        trail_id=statement.trail_id,
        asked_at=request.asked_at,
        requester=request.requester,
        subject=Subject(
            **_read_patient_and_study(loader.study, view.header),
            series_instance_uid=instance.series_instance_uid,
            sop_instance_uid=instance.sop_instance_uid,
            pixel_sha256=view.pixel_sha256,
            source=format_source_path(path),
            error=_escape_surrogates("\n".join(f"{path}: {reason}" for path, reason in loader.unreadable.items())),
        ),
        question=answer.question,
        status=answer.status,
        reason=answer.reason,
        answer=answer.text,
        confidence=answer.confidence,
        box=answer.box.corners if answer.box else None,
        finding=(answer.examination and answer.examination.finding) or parse_question(answer.question).finding_id,
        probability=answer.examination.probability if answer.examination else None,
        reason_code=answer.reason_code,
        image=SourceImage(
            kind=view.kind,
            scanner=view.scanner,
            columns=view.columns,
            rows=view.rows,
            frame=view.frame,
            frames_examined=len(loader.references),
            frames_in_series=loader.selection.frames_in_series,
            rendering=view.steps,
            screening=tuple(answer.screening),
            exposures=tuple(answer.exposures),
        ),
        model=answer.model,
        examination=answer.examination,
        report=report,
        versions=_get_versions(),
        seconds={stage: round(duration, 4) for stage, duration in {**seconds, **answer.seconds}.items()},
    )


def build_failure_trails(
    request: StudyRequest, error: Exception, subject: Subject, model: ModelIdentity | None
) -> list[Trail]:
    """Return a trail for each question. `reason` is permanent, so the error message goes in the purgeable subject."""
    if isinstance(error, UnreadableFileError):
        reason = f"the image could not be read: {error.reason}"
    else:
        reason = "the request could not be carried out" if isinstance(error, ClinicError) else type(error).__name__
    return [
        Trail(
            trail_id=uuid.uuid4().hex,
            asked_at=request.asked_at,
            requester=request.requester,
            subject=subject.model_copy(update={"error": _escape_surrogates(str(error))}),
            question=question,
            status="failed",
            reason=reason,
            finding=parse_question(question).finding_id,
            reason_code="unreadable_image" if isinstance(error, UnreadableFileError) else "request_failed",
            model=model,
            versions=_get_versions(),
            seconds={},
        )
        for question in request.questions
    ]


def read_study_subject(study: Study) -> Subject:
    known = {"patient_id": study.patient_id, "study_instance_uid": study.study_instance_uid}
    return read_common_subject([study.path]).model_copy(update=known | {"source": format_source_path(study.path)})


def format_source_path(path: Path) -> str:
    return _escape_surrogates(str(path.absolute()))


def _read_patient_and_study(study: Study, header: Dataset) -> dict[str, str]:
    return {
        "patient_id": study.patient_id,
        "patient_name": read_text(header, "PatientName"),
        "accession_number": read_text(header, "AccessionNumber"),
        "study_date": read_text(header, "StudyDate"),
        "study_instance_uid": study.study_instance_uid,
    }


def _escape_surrogates(text: str) -> str:
    """Escape the surrogates that represent a file name's invalid UTF-8 bytes."""
    return text.encode(errors="backslashreplace").decode()


@cache
def _get_versions() -> dict[str, str]:
    return {
        PRODUCT_NAME: __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in LIBRARIES},
    }
