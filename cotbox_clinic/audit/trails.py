"""Storing and loading trails."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, select

from cotbox_clinic.audit.chain.append import JsonObject, append_record
from cotbox_clinic.audit.images import store_image
from cotbox_clinic.audit.normalization import format_timestamp, normalize_phrase, sanitize_key
from cotbox_clinic.audit.tables import records, subjects

if TYPE_CHECKING:
    from PIL.Image import Image

    from cotbox_clinic.domain.trail import Trail

# `certainty` is the confidence in whole percent. These two sort before and after every percentage.
UNCALIBRATED, NOT_EXAMINED = -1, 101


def append_trail(connection: Connection, trail: "Trail", view: "Image | None") -> None:
    """Append a trail and its rendered image in the caller's transaction. A duplicate id raises IntegrityError."""
    details, identifiers = split_identifiers(trail)
    subject = trail.subject
    view_sha256 = (
        None if view is None else store_image(connection, view, subject.patient_id, subject.study_instance_uid)
    )
    row = build_trail_row(trail, datetime.now(UTC))
    append_record(connection, "trail", trail.requester.who, trail.trail_id, details, identifiers, row, view_sha256)


def load_trail(connection: Connection, trail_id: str) -> "Trail | None":
    """Return None for an unknown id. A purged trail has an empty `subject` and `report.path`."""
    from cotbox_clinic.domain.trail import Trail

    row = connection.execute(
        select(records.c.details, subjects.c.identifiers)
        .outerjoin(subjects, subjects.c.position == records.c.position)
        .where(records.c.trail_id == trail_id, records.c.kind == "trail")
    ).first()
    return None if row is None else Trail.model_validate(merge_identifiers(row.details, row.identifiers))


def split_identifiers(trail: "Trail") -> tuple[JsonObject, JsonObject]:
    """Return the permanent details and the erasable identifiers. A report path may identify the patient."""
    details = trail.model_dump(mode="json", exclude={"subject": True, "report": {"path"}})
    return details, {**trail.subject.model_dump(), "report_path": trail.report.path if trail.report else ""}


def merge_identifiers(details: str, identifiers: str | None) -> dict[str, Any]:
    """Invert `split_identifiers`, given the stored JSON."""
    trail, subject = json.loads(details), json.loads(identifiers or "{}")
    path = subject.pop("report_path", "")
    return {**trail, "subject": subject, "report": trail["report"] and {**trail["report"], "path": path}}


def build_trail_row(trail: "Trail", finished_at: datetime) -> JsonObject:
    examination = trail.examination
    raw_answer = examination.raw_answer if examination else None
    unadapted = examination.unadapted if examination else None
    epochs = examination.epochs if examination else ()
    confidence = None if trail.confidence is None else trail.confidence + 0.0  # SQLite drops the sign of -0.0.
    default_certainty = NOT_EXAMINED if raw_answer is None else UNCALIBRATED
    return {
        "trail_id": trail.trail_id,
        "asked_at": format_timestamp(trail.asked_at),
        "report_uid": trail.report.sop_instance_uid if trail.report else None,
        "status": trail.status,
        "modality": sanitize_key(trail.image.kind.modality) if trail.image else "",
        "sender": sanitize_key(trail.requester.who),
        "scanner": sanitize_key(trail.image.scanner) if trail.image else "",
        "model": sanitize_key(trail.model.name) if trail.model else "",
        "question_key": normalize_phrase(trail.question),
        "answer_key": None if trail.answer is None else normalize_phrase(trail.answer),
        "confidence": confidence,
        "certainty": default_certainty if confidence is None else round(confidence * 100),
        "answer_changed": int(_answers_differ(raw_answer, unadapted.answer if unadapted else None)),
        "views_disagreed": int(any(_answers_differ(epoch.teacher_on_image, epoch.teacher_on_crop) for epoch in epochs)),
        "seconds": max(0.0, (finished_at - trail.asked_at).total_seconds()),
    }


def _answers_differ(first: str | None, second: str | None) -> bool:
    return (
        first is not None
        and second is not None
        and first != second
        and normalize_phrase(first) != normalize_phrase(second)
    )
