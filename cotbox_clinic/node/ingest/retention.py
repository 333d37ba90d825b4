"""Deleting spooled studies and the node's rows for them, on expiry and on purge."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, Engine, exists, select

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.logs import logger
from cotbox_clinic.node.ingest.paths import get_arrival_directory, get_incoming_directory
from cotbox_clinic.node.jobs.repository import delete_jobs
from cotbox_clinic.node.tables import (
    UNANSWERED_STATES,
    UNCLOSED_STATES,
    UNDELIVERED_STATES,
    ArrivalState,
    JobState,
    arrivals,
    deliveries,
    images,
    jobs,
)

SECONDS_PER_DAY = 86400
BATCH_SIZE = 500


def delete_expired_studies(engine: Engine, config: Config) -> None:
    """Delete each study that is older than `node.keep_days` and has no unanswered job or pending delivery."""
    cutoff, other = time.time() - config.node.keep_days * SECONDS_PER_DAY, arrivals.alias()
    is_recent = other.c.state.in_(UNCLOSED_STATES) | (other.c.changed_at > cutoff)
    has_pending_delivery = exists().where(deliveries.c.job == jobs.c.id, deliveries.c.state.in_(UNDELIVERED_STATES))
    expirable = select(arrivals.c.study).where(
        arrivals.c.state == ArrivalState.CLOSED,
        arrivals.c.changed_at <= cutoff,
        ~exists().where(other.c.study == arrivals.c.study, is_recent),
        ~exists().where(jobs.c.study == arrivals.c.study, jobs.c.state.in_(UNANSWERED_STATES) | has_pending_delivery),
    )
    while True:
        with begin_write_transaction(engine) as connection:
            studies = set(connection.scalars(expirable.limit(BATCH_SIZE)))
            closed_arrivals = arrivals.update().where(
                arrivals.c.study.in_(studies), arrivals.c.state == ArrivalState.CLOSED
            )
            connection.execute(closed_arrivals.values(state=ArrivalState.EXPIRED))
            connection.execute(images.delete().where(images.c.study.in_(studies), images.c.job.is_(None)))
            reported = select(jobs.c.study).where(jobs.c.study.in_(studies), jobs.c.state == JobState.DONE)
            _delete_studies(connection, studies - set(connection.scalars(reported)))
        _remove_expired_arrivals(engine, config)
        if not studies:
            break
        logger.info("%d finished study(ies) were deleted from the spool", len(studies))
    _remove_orphaned_files(engine, config)


def purge_studies(
    engine: Engine,
    config: Config,
    study_uids: Collection[str],
    report_uids: Collection[str],
    patient_id: str | None = None,
) -> None:
    """Delete the node's data for `study_uids` and `report_uids`. With `patient_id`, other patients' data is kept."""
    with begin_write_transaction(engine) as connection:
        in_scope: ColumnElement[bool] = arrivals.c.study_uid.in_(study_uids)
        if patient_id:
            has_patient_id = arrivals.c.patient_id == patient_id
            # As in the audit chain, instances without a Patient ID belong to the patient of their study.
            in_scope |= arrivals.c.study_uid.in_(select(arrivals.c.study_uid).where(has_patient_id).correlate(None))
            in_scope = has_patient_id | (in_scope & (arrivals.c.patient_id == ""))
        studies = {
            *connection.scalars(select(arrivals.c.study).where(in_scope)),
            *_delete_reports(connection, report_uids),
        }
        _delete_studies(connection, studies)
    _remove_expired_arrivals(engine, config)


def purge_parked_jobs(engine: Engine, config: Config, condition: ColumnElement[bool]) -> None:
    """Delete the parked and cancelled jobs that match `condition`. They have no report UID for `purge_studies`."""
    with begin_write_transaction(engine) as connection:
        _delete_studies(
            connection, _purge_jobs(connection, condition & jobs.c.state.in_((JobState.FAILED, JobState.CANCELLED)))
        )
    _remove_expired_arrivals(engine, config)


def match_jobs_created_before(cutoff: datetime) -> ColumnElement[bool]:
    return jobs.c.created_at < cutoff.timestamp()


def match_job_of_trail(trail: JsonObject) -> ColumnElement[bool]:
    """Match by time, which also works for a trail without a job id: `asked_at` equals the job's `created_at`."""
    asked_at = datetime.fromisoformat(trail["asked_at"]).timestamp()
    study_keys = select(arrivals.c.study).where(arrivals.c.study_uid == trail["subject"].get("study_instance_uid", ""))
    return jobs.c.study.in_(study_keys) & jobs.c.created_at.between(asked_at - 2e-6, asked_at + 2e-6)


def _delete_reports(connection: Connection, report_uids: Collection[str]) -> set[str]:
    connection.execute(deliveries.delete().where(deliveries.c.report_uid.in_(report_uids)))
    return _purge_jobs(connection, jobs.c.report_uid.in_(report_uids))


def _purge_jobs(connection: Connection, condition: ColumnElement[bool]) -> set[str]:
    """Return the studies of the deleted jobs that have no other report, pending job or unclosed arrival."""
    studies = delete_jobs(connection, condition)
    with_jobs = select(jobs.c.study).where(
        jobs.c.study.in_(studies), jobs.c.state.in_((*UNANSWERED_STATES, JobState.DONE))
    )
    with_arrivals = select(arrivals.c.study).where(arrivals.c.study.in_(studies), arrivals.c.state.in_(UNCLOSED_STATES))
    return studies - set(connection.scalars(with_jobs.union(with_arrivals)))


def _delete_studies(connection: Connection, studies: Collection[str]) -> None:
    """An arrival keeps a row without identifiers until its directory is deleted, so a crash leaves no files."""
    connection.execute(
        deliveries.delete().where(deliveries.c.job.in_(select(jobs.c.id).where(jobs.c.study.in_(studies))))
    )
    delete_jobs(connection, jobs.c.study.in_(studies))
    connection.execute(images.delete().where(images.c.study.in_(studies)))
    blank_identifiers = dict.fromkeys(("study", "study_uid", "patient_id", "accession_number"), "")
    connection.execute(
        arrivals.update().where(arrivals.c.study.in_(studies)).values(**blank_identifiers, state=ArrivalState.EXPIRED)
    )


def _remove_expired_arrivals(engine: Engine, config: Config) -> None:
    while True:
        with engine.connect() as connection:
            expired_ids = connection.scalars(
                select(arrivals.c.id).where(arrivals.c.state == ArrivalState.EXPIRED).limit(BATCH_SIZE)
            ).all()
        if not expired_ids:
            return
        for arrival_id in expired_ids:
            directory = get_arrival_directory(config, arrival_id)
            with suppress(FileNotFoundError):  # Seal it first, in case it is still receiving.
                get_arrival_directory(config, arrival_id, is_open=True).rename(directory)
            with suppress(FileNotFoundError):
                shutil.rmtree(directory)
        with begin_write_transaction(engine) as connection:
            connection.execute(
                arrivals.update().where(arrivals.c.id.in_(expired_ids)).values(state=ArrivalState.REMOVED)
            )
            connection.execute(arrivals.delete().where(arrivals.c.id.in_(expired_ids), arrivals.c.study == ""))


def _remove_orphaned_files(engine: Engine, config: Config) -> None:
    """Delete what a crash left unacknowledged: partial files, and empty arrival directories without a row."""
    cutoff = time.time() - max(3600, 2 * config.node.timeout_seconds)
    with engine.connect() as connection:
        open_ids = set(connection.scalars(select(arrivals.c.id).where(arrivals.c.state == ArrivalState.OPEN)))
    for path in (*get_incoming_directory(config).iterdir(), *config.spool_dir.glob("*.open")):
        with suppress(OSError):  # Deleted concurrently, or the directory is not empty.
            if path.stem not in open_ids and path.stat().st_mtime < cutoff:
                path.rmdir() if path.is_dir() else path.unlink()
