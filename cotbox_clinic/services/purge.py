"""Erasing patient data from the audit tables, the report directories and the node's spool."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import Connection, Engine, select

from cotbox_clinic.audit import append_event, purge
from cotbox_clinic.audit.normalization import normalize_identifier
from cotbox_clinic.audit.query.dates import parse_age
from cotbox_clinic.audit.query.search import resolve_trail
from cotbox_clinic.audit.tables import subjects
from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import UsageError
from cotbox_clinic.node.ingest import retention
from cotbox_clinic.node.ingest.partial_files import PurgeScope, erase_partial_files, erase_staged_copies
from cotbox_clinic.node.tables import arrivals
from cotbox_clinic.reports.artifacts import list_report_files
from cotbox_clinic.services.staging import delete_abandoned_files

MAX_AGE_DAYS = 366_000
PurgeKind = Literal["patient", "study", "trail", "age"]


@dataclass(frozen=True)
class PurgeSelector:
    kind: PurgeKind
    """One of "patient", "study", "trail" or "age". The purge event stores it."""
    value: str
    """A Patient ID, a Study Instance UID, the prefix of a trail ID, or an age such as "90d"."""


def count_selected_trails(engine: Engine, selector: PurgeSelector) -> int:
    with engine.connect() as connection:
        return purge.count_trails(connection, _find_positions(connection, selector))


def purge_trails(engine: Engine, config: Config, selector: PurgeSelector, *, vacuum: bool, actor: str) -> int:
    """Erase the selected identifiers, images and files, and return the number of trails. It is safe to repeat.

    With `vacuum`, the database is then rewritten so that its free space keeps no copy.
    """

    def erase_reports(reports: purge.ReportPaths) -> None:
        retention.purge_studies(engine, config, set(), set(reports))
        erase_staged_copies(config, report_files := list_report_files(*reports.values()))
        for file in report_files:
            file.unlink(missing_ok=True)

    # The jobs go first, so that none that is queued or running appends a trail after the purge.
    _purge_node_data(engine, config, selector)
    delete_abandoned_files(config.home)
    with engine.connect() as connection:
        positions = _find_positions(connection, selector)
        trail_count = purge.count_trails(connection, positions)
    if not positions:  # Spooled files may have been erased, so the purge is still logged.
        with begin_write_transaction(engine) as connection:
            append_event(connection, "purge", {"by": selector.kind, "erased": []}, actor=actor)
    purge.purge_records(engine, positions, actor, selector.kind, erase_reports)
    if vacuum:
        purge.vacuum_database(engine)
    return trail_count


def _purge_node_data(engine: Engine, config: Config, selector: PurgeSelector) -> None:
    kind, value = selector.kind, selector.value
    with engine.connect() as connection:
        scope = _build_scope(connection, selector)
        trail = resolve_trail(connection, value) if kind == "trail" else None
    study_uids, patient_id = {value} if kind == "study" else set(), value if kind == "patient" else None
    retention.purge_studies(engine, config, study_uids, set(), patient_id)
    if trail:
        retention.purge_parked_jobs(engine, config, retention.match_job_of_trail(trail))
    elif kind == "age":
        retention.purge_parked_jobs(engine, config, retention.match_jobs_created_before(_compute_cutoff(value)))
    erase_partial_files(config, scope)


def _find_positions(connection: Connection, selector: PurgeSelector) -> list[int]:
    match selector.kind:
        case "patient":
            return purge.find_patient_positions(connection, selector.value)
        case "study":
            return purge.find_study_positions(connection, selector.value)
        case "trail":
            return purge.find_trail_positions(connection, resolve_trail(connection, selector.value))
    return purge.find_positions_before(connection, _compute_cutoff(selector.value))


def _build_scope(connection: Connection, selector: PurgeSelector) -> PurgeScope:
    value = selector.value
    match selector.kind:
        case "patient":
            received = select(arrivals.c.study_uid).where(arrivals.c.patient_id == value)
            recorded = select(subjects.c.study_uid).where(subjects.c.patient_key == normalize_identifier(value))
            return PurgeScope(value, {*connection.scalars(received), *connection.scalars(recorded)})
        case "study":
            return PurgeScope(study_uids={value})
        case "trail":
            study_uid = resolve_trail(connection, value)["subject"].get("study_instance_uid", "")
            return PurgeScope(study_uids={study_uid}, includes_complete_reports=False)
    return PurgeScope(modified_before=_compute_cutoff(value).timestamp())


def _compute_cutoff(age_text: str) -> datetime:
    if (age := parse_age(age_text)) is None or age.days > MAX_AGE_DAYS:
        raise UsageError(f"{age_text!r} is not an age. Write it like 90d, 6 months or 10y.")
    return datetime.now(UTC) - age
