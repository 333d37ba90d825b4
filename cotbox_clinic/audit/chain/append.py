"""Appending records to the hash chain. Each hash covers the record and the previous hash."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from cotbox_clinic.audit import tables
from cotbox_clinic.audit.normalization import (
    format_timestamp,
    normalize_identifier,
    normalize_person_name,
    sanitize_key,
)

if TYPE_CHECKING:
    from cotbox_clinic.domain.trail import Subject

JsonObject = dict[str, Any]

GENESIS_HASH = "0" * 64
# The columns that each digest covers, in order. Stored hashes depend on these lists: never change one.
RECORD_HASH_COLUMNS = (
    "previous_hash",
    "recorded_at",
    "kind",
    "actor",
    "trail_id",
    "report_uid",
    "row_sha256",
    "subject_sha256",
    "view_sha256",
    "details",
)
TRAIL_HASH_COLUMNS = (
    "trail_id",
    "asked_at",
    "report_uid",
    "status",
    "modality",
    "sender",
    "scanner",
    "model",
    "question_key",
    "answer_key",
    "confidence",
    "certainty",
    "answer_changed",
    "views_disagreed",
    "seconds",
)
SUBJECT_HASH_COLUMNS = (
    "salt",
    "patient_key",
    "name_key",
    "other_name_key",
    "accession_key",
    "study_uid",
    "identifiers",
)

# `repr` handles bytes, which SQLite accepts in a text column; such a value then fails verification.
to_json = json.JSONEncoder(separators=(",", ":"), default=repr).encode


def hash_values(values: Iterable[object]) -> str:
    return hashlib.sha256(to_json(list(values)).encode()).hexdigest()


def append_event(
    connection: Connection,
    kind: str,
    details: Mapping[str, object] | None = None,
    *,
    actor: str = "",
    trail_id: str | None = None,
    subject: "Subject | None" = None,
    private: Mapping[str, object] | None = None,
) -> int:
    """Append an event in the caller's transaction, and return its chain position.

    `details` is permanent and must not identify a patient. `subject` and `private` are erased by a purge of the
    subject's patient or study, of the trail `trail_id`, or by age. A `report_uid` key in `details` links the event
    to that report's trails.
    """
    identifiers = {**(subject.model_dump(exclude_defaults=True) if subject else {}), **(private or {})}
    return append_record(connection, kind, actor, trail_id, details or {}, identifiers)


def append_record(
    connection: Connection,
    kind: str,
    actor: str,
    trail_id: str | None,
    details: Mapping[str, object],
    identifiers: Mapping[str, Any],
    trail_row: JsonObject | None = None,
    view_sha256: str | None = None,
) -> int:
    head = tables.head
    # Updating the head row first locks it, which serializes writers in any kind of transaction.
    increment = head.update().values(position=head.c.position + 1).returning(head.c.position, head.c.hash)
    position, previous_hash = connection.execute(increment).one()
    subject = build_subject_row(identifiers) if identifiers else None
    record = build_hashed_record(
        previous_hash, datetime.now(UTC), kind, actor, trail_id, details, trail_row, subject, view_sha256
    )
    for table, row in ((tables.records, record), (tables.trails, trail_row), (tables.subjects, subject)):
        if row is not None:
            connection.execute(table.insert(), {**row, "position": position})
    connection.execute(head.update().values(hash=record["hash"]))
    return int(position)


def build_hashed_record(
    previous_hash: str,
    recorded_at: datetime,
    kind: str,
    actor: str,
    trail_id: str | None,
    details: Mapping[str, object],
    trail_row: JsonObject | None,
    subject: JsonObject | None,
    view_sha256: str | None,
) -> JsonObject:
    record = {
        "previous_hash": previous_hash,
        "recorded_at": format_timestamp(recorded_at),
        "kind": kind,
        "actor": sanitize_key(actor),
        "trail_id": trail_id,
        "report_uid": details.get("report_uid"),
        "row_sha256": hash_values(trail_row[name] for name in TRAIL_HASH_COLUMNS) if trail_row else None,
        "subject_sha256": hash_values(subject[name] for name in SUBJECT_HASH_COLUMNS) if subject else None,
        "view_sha256": view_sha256,
        "details": to_json(dict(details)),
    }
    return {**record, "hash": hash_values(record[name] for name in RECORD_HASH_COLUMNS)}


def build_subject_row(identifiers: Mapping[str, Any]) -> JsonObject:
    # A DICOM name may give its alphabetic and its ideographic form, with "=" between them.
    name, other_name, *_ = f"{identifiers.get('patient_name', '')}=".split("=")
    return {
        "salt": secrets.token_hex(16),
        "patient_key": normalize_identifier(identifiers.get("patient_id", "")) or None,
        "name_key": normalize_person_name(name) or None,
        "other_name_key": normalize_person_name(other_name) or None,
        "accession_key": normalize_identifier(identifiers.get("accession_number", "")) or None,
        "study_uid": normalize_identifier(identifiers.get("study_instance_uid", "")) or None,
        "identifiers": to_json(dict(identifiers)),
    }
