"""Erasure of identifiers and images. The chain holds only their salted hashes, so it still verifies."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, Engine, select, text

from cotbox_clinic.audit.chain.append import JsonObject, append_event
from cotbox_clinic.audit.images import build_image_in_use_condition
from cotbox_clinic.audit.normalization import format_timestamp, normalize_identifier
from cotbox_clinic.audit.query.filters import Condition
from cotbox_clinic.audit.query.search import BATCH_SIZE, iter_events, list_report_trails
from cotbox_clinic.audit.tables import erasures, records, subjects, trails, views
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import ClinicError, NotFoundError

# Keyed by report UID.
ReportPaths = dict[str, Path]
SUBJECTS_FILE_NODE = text(f"SELECT pg_relation_filenode('{subjects.name}')")


def find_patient_positions(connection: Connection, patient_id: str) -> list[int]:
    """Match `patient_id` case-sensitively, unlike a search: "ab1" and "AB1" can be different patients."""
    rows = connection.execute(select(subjects).where(subjects.c.patient_key == normalize_identifier(patient_id))).all()
    ids = {row.position: json.loads(row.identifiers)["patient_id"].strip() for row in rows}
    exact_rows = [row for row in rows if ids[row.position] == patient_id]
    if rows and not exact_rows:
        raise NotFoundError(f"No patient has exactly that id. Did you mean {' or '.join(sorted(set(ids.values())))}?")
    is_unidentified = subjects.c.study_uid.in_({row.study_uid for row in exact_rows}) & subjects.c.patient_key.is_(None)
    return sorted([*(row.position for row in exact_rows), *_find_positions(connection, is_unidentified)])


def find_study_positions(connection: Connection, study_uid: str) -> list[int]:
    return _find_positions(connection, subjects.c.study_uid == normalize_identifier(study_uid))


def find_trail_positions(connection: Connection, trail: JsonObject) -> list[int]:
    """Include the other trails of the same report, which share its files and image."""
    ids = [report_trail["trail_id"] for report_trail in list_report_trails(connection, trail)]
    return _find_positions(connection, records.c.trail_id.in_(ids))


def find_positions_before(connection: Connection, cutoff: datetime) -> list[int]:
    return _find_positions(connection, records.c.recorded_at < format_timestamp(cutoff))


def count_trails(connection: Connection, positions: Sequence[int]) -> int:
    batches = (positions[start : start + BATCH_SIZE] for start in range(0, len(positions), BATCH_SIZE))
    return sum(len(connection.execute(select(1).where(trails.c.position.in_(batch))).all()) for batch in batches)


def purge_records(
    engine: Engine, positions: Sequence[int], actor: str, criterion: str, erase_files: Callable[[ReportPaths], None]
) -> None:
    """Erase the identifiers and images of the records at `positions`, and of their related events.

    `criterion` is logged in the purge event. `erase_files` runs before each batch of rows is deleted, so that an
    interrupted purge can be repeated.
    """
    for start in range(0, len(positions), BATCH_SIZE):
        batch = positions[start : start + BATCH_SIZE]
        with engine.connect() as connection:
            reports = _find_report_paths(connection, _find_related_positions(connection, batch))
        erase_files(reports)
        with begin_write_transaction(engine) as connection:
            _erase_rows(connection, _find_related_positions(connection, batch), actor, criterion)


def vacuum_database(engine: Engine) -> None:
    """Rewrite the storage, as deleted rows remain in free pages, the write-ahead log and planner statistics."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        if engine.dialect.name != "sqlite":
            file_node = connection.scalar(SUBJECTS_FILE_NODE)
            # The two largest tables hold nothing that a purge erases.
            table_query = "SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = current_schema()"
            for name in set(connection.exec_driver_sql(table_query).scalars()) - {records.name, trails.name}:
                connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {name}")
            # VACUUM skips a table that the role may not rewrite, with only a warning.
            if connection.scalar(SUBJECTS_FILE_NODE) == file_node:
                raise ClinicError(
                    f"The rows are erased, but the role may not rewrite {subjects.name}, whose free space keeps copies."
                    "\nRun the same purge as the owner of the tables."
                )
            return
        connection.exec_driver_sql("VACUUM")
        if connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
            raise ClinicError(
                "The rows are erased, but a long reader (an export or a backup?) keeps old copies in SQLite's log.\n"
                "Run the same purge again when it has finished."
            )


def _find_positions(connection: Connection, condition: Condition) -> list[int]:
    query = select(subjects.c.position).join(records, records.c.position == subjects.c.position).where(condition)
    return sorted(connection.scalars(query))


def _find_related_positions(connection: Connection, batch: Sequence[int]) -> list[int]:
    """Return the unerased positions of `batch`, and of the events and follow-up reports of its trails."""
    ids = select(trails.c.trail_id).where(trails.c.position.in_(batch))
    original_uids = select(trails.c.report_uid).where(trails.c.position.in_(batch))
    follow_up_uids = select(records.c.report_uid).where(records.c.trail_id.in_(ids)).correlate(None)
    conditions = (
        records.c.position.in_(batch),
        records.c.trail_id.in_(ids),
        *(records.c.report_uid.in_(reports) for reports in (original_uids, follow_up_uids)),
    )
    return sorted({position for condition in conditions for position in _find_positions(connection, condition)})


def _find_report_paths(connection: Connection, positions: list[int]) -> ReportPaths:
    return {
        event["details"].get("report_uid") or event["details"]["report"]["sop_instance_uid"]: Path(path)
        for event in iter_events(connection, records.c.position.in_(positions))
        if (path := event["private"].get("report_path"))
    }


def _erase_rows(connection: Connection, positions: list[int], actor: str, criterion: str) -> None:
    if not positions:
        return
    purge_position = append_event(connection, "purge", {"by": criterion, "erased": positions}, actor=actor)
    connection.execute(
        erasures.insert(), [{"position": position, "purge_position": purge_position} for position in positions]
    )
    connection.execute(subjects.delete().where(subjects.c.position.in_(positions)))
    image_hashes = select(records.c.view_sha256).where(records.c.position.in_(positions))
    connection.execute(views.delete().where(views.c.sha256.in_(image_hashes), ~build_image_in_use_condition()))
