"""Queries on `node_jobs`, and its state transitions. No other module writes to that table."""

import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, exists, func, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.errors import ConflictError, NotFoundError, UsageError
from cotbox_clinic.node.outbox.repository import append_delivery_event
from cotbox_clinic.node.tables import (
    ACTIVE_JOB_STATES,
    RETRYABLE_DELIVERY_STATES,
    SPOOLED_STATES,
    UNANSWERED_STATES,
    UNCLOSED_STATES,
    UNDELIVERED_STATES,
    AnyRow,
    ArrivalState,
    DeliveryState,
    JobState,
    arrivals,
    deliveries,
    jobs,
)

JobFilter = ColumnElement[bool]


def _has_delivery(state: DeliveryState) -> JobFilter:
    return exists().where(deliveries.c.job == jobs.c.id, deliveries.c.state == state)


# The state that users see. For a job that is done, it is that of its least advanced delivery.
EFFECTIVE_STATE = case(
    (jobs.c.state != JobState.DONE, jobs.c.state),
    (_has_delivery(DeliveryState.FAILED), JobState.FAILED),
    (_has_delivery(DeliveryState.WAITING), "delivering"),
    (_has_delivery(DeliveryState.AWAITING_REVIEW), DeliveryState.AWAITING_REVIEW),
    (_has_delivery(DeliveryState.CANCELLED), JobState.CANCELLED),
    else_=JobState.DONE,
)


def iterate_jobs(connection: Connection, state: str | None, limit: int | None) -> Iterator[dict[str, Any]]:
    """Yield the JSON summaries of the jobs whose EFFECTIVE_STATE is `state`, or of all jobs, newest first."""
    query = select(
        jobs, EFFECTIVE_STATE.label("effective_state"), *arrivals.c["sender", "accession_number", "study_uid"]
    )
    query = query.join(arrivals, arrivals.c.id == jobs.c.arrival).order_by(jobs.c.created_at.desc()).limit(limit)
    for job in connection.execute(query.where(EFFECTIVE_STATE.in_([state])) if state else query):
        rows = connection.execute(deliveries.select().where(deliveries.c.job == job.id).order_by(deliveries.c.id)).all()
        errors = (f"{row.destination}: {row.reason}" for row in rows if row.reason and row.state in UNDELIVERED_STATES)
        yield {
            "job_id": job.id,
            "created_at": datetime.fromtimestamp(job.created_at, UTC).isoformat(),
            "state": job.effective_state,
            "reason": "; ".join(filter(None, dict.fromkeys([job.reason, *errors]))) or None,
            "attempts": job.attempts,
            "sender": job.sender,
            "accession_number": job.accession_number,
            "study_instance_uid": job.study_uid,
            "rule": job.plan and job.plan["rule"],
            "report": job.files and job.files[0]["path"],
            "deliveries": [
                {"destination": row.destination, "sop_instance_uid": row.file["sop_instance_uid"], "state": row.state}
                for row in rows
            ],
        }


def count_receiving_studies(connection: Connection) -> int:
    """Return the number of studies that are not complete, and so have no job yet."""
    query = select(func.count(arrivals.c.study.distinct())).where(arrivals.c.state.in_(UNCLOSED_STATES))
    return connection.scalar(query) or 0


def list_parked_jobs(connection: Connection) -> list[AnyRow]:
    return list(connection.execute(jobs.select().where(EFFECTIVE_STATE.in_([JobState.FAILED]))))


def find_job(connection: Connection, id_prefix: str) -> AnyRow:
    """Return the job whose id starts with `id_prefix`. Raises NotFoundError, or UsageError if it is ambiguous."""
    prefix = id_prefix.strip().lower()
    matches = connection.execute(jobs.select().where(func.substr(jobs.c.id, 1, len(prefix)) == prefix).limit(2)).all()
    if not (prefix and matches):
        raise NotFoundError(f"There is no job {prefix!r}. `cotbox-clinic jobs list` shows the ids.")
    if len(matches) > 1:
        raise UsageError(f"More than one job's id starts with {prefix}. Give a longer prefix.")
    return matches[0]


def insert_job(connection: Connection, state: JobState, reason: str, **columns: Any) -> str:
    """Insert a job and return its id. `columns` must include `study` and `arrival`."""
    job_id, defaults = uuid.uuid4().hex, {"apart": False, "attempts": 0, "created_at": time.time()}
    connection.execute(jobs.insert().values(id=job_id, state=state, reason=reason, **defaults | columns))
    return job_id


def assign_workflow(connection: Connection, job_id: str, workflow_id: str) -> None:
    _update_jobs(connection, jobs.c.id == job_id, workflow=workflow_id)


def requeue_workflow_jobs(connection: Connection, workflow_ids: Collection[str]) -> None:
    is_unfinished = jobs.c.state.in_(ACTIVE_JOB_STATES) & jobs.c.workflow.in_(workflow_ids)
    _update_jobs(connection, is_unfinished, state=JobState.QUEUED, workflow=None)


def match_owned_job(job_id: str, workflow_id: str) -> JobFilter:
    """Match the job while `workflow_id` may run it. A transition that takes this filter returns False otherwise."""
    return (jobs.c.id == job_id) & (jobs.c.workflow == workflow_id) & jobs.c.state.in_(ACTIVE_JOB_STATES)


def claim_job(connection: Connection, is_owned: JobFilter, attempt_count: int) -> AnyRow:
    claim = jobs.update().where(is_owned).values(state=JobState.RUNNING, attempts=attempt_count)
    return connection.execute(claim.returning(*jobs.c)).one()


def complete_job(connection: Connection, is_owned: JobFilter, result_columns: Mapping[str, Any]) -> bool:
    return _update_jobs(connection, is_owned, state=JobState.DONE, reason="", **result_columns)


def fail_job(connection: Connection, is_owned: JobFilter, reason: str, is_final: bool) -> bool:
    """Park the job if `is_final`, and otherwise queue it for another attempt."""
    state = JobState.FAILED if is_final else JobState.QUEUED
    return _update_jobs(connection, is_owned, state=state, reason=reason, workflow=None)


def skip_job(connection: Connection, is_owned: JobFilter, reason: str) -> bool:
    return _update_jobs(connection, is_owned, state=JobState.SKIPPED, reason=reason)


def supersede_jobs(connection: Connection, condition: JobFilter) -> None:
    _update_jobs(connection, condition, state=JobState.SUPERSEDED)


def mark_job_retracted(connection: Connection, job_id: str, retraction_uid: str, reason: str) -> None:
    job_reason = f"its report is retracted: {reason}"
    _update_jobs(connection, jobs.c.id == job_id, retraction_uid=retraction_uid, reason=job_reason)


def set_examined_instances(connection: Connection, job_id: str, header_digests: dict[str, str | None]) -> None:
    _update_jobs(connection, jobs.c.id == job_id, examined=header_digests)


def delete_jobs(connection: Connection, condition: JobFilter) -> set[str]:
    """Delete the jobs that match `condition`, and return their `study` values."""
    return set(connection.scalars(jobs.delete().where(condition).returning(jobs.c.study)))


def retry_job(connection: Connection, job: AnyRow, actor: str) -> str:
    """Retry `job` or its deliveries, and return a phrase that describes the effect. Raises ConflictError."""
    if job.state == JobState.DONE:
        retry = deliveries.update().where(deliveries.c.job == job.id, deliveries.c.state.in_(RETRYABLE_DELIVERY_STATES))
        if not connection.execute(retry.values(state=DeliveryState.WAITING, attempts=0, due_at=time.time())).rowcount:
            raise ConflictError(f"Job {job.id:.8} has no delivery that has failed or was cancelled.")
        outcome = "will be delivered again"
    elif job.state not in (JobState.FAILED, JobState.CANCELLED, JobState.SKIPPED):
        raise ConflictError(f"Job {job.id:.8} is {job.state}. Only a parked, cancelled or skipped job can be retried.")
    elif connection.scalar(select(arrivals.c.state).where(arrivals.c.id == job.arrival)) not in SPOOLED_STATES:
        raise ConflictError(f"The images of job {job.id:.8} have left the spool. Send or fetch the study again.")
    elif job.state == JobState.SKIPPED:
        connection.execute(arrivals.update().where(arrivals.c.id == job.arrival).values(state=ArrivalState.ENDED))
        outcome = "will be matched against the rules of the running node"
    else:
        _update_jobs(connection, jobs.c.id == job.id, state=JobState.QUEUED, attempts=0, workflow=None, reason="")
        outcome = "is queued"
    append_event(connection, "retried", {"job": job.id}, actor=actor)
    return outcome


def cancel_job(connection: Connection, job: AnyRow, actor: str) -> str:
    """Cancel `job` or its pending deliveries, and return a phrase that describes the effect. Raises ConflictError."""
    if job.state in UNANSWERED_STATES:
        _update_jobs(connection, jobs.c.id == job.id, state=JobState.CANCELLED, workflow=None)
        append_event(connection, "cancelled", {"job": job.id}, actor=actor)
        return "is cancelled"
    is_pending = (deliveries.c.job == job.id) & deliveries.c.state.in_(UNDELIVERED_STATES)
    if not (rows := connection.execute(deliveries.select().where(is_pending)).all()):
        raise ConflictError(f"Job {job.id:.8} is {job.state}, and has nothing left to cancel.")
    # A cancelled delivery can be retried, which would send a held report without its review.
    is_held = deliveries.c.state == DeliveryState.AWAITING_REVIEW
    new_state = case((is_held, DeliveryState.SUPPRESSED), else_=DeliveryState.CANCELLED)
    connection.execute(deliveries.update().where(is_pending).values(state=new_state))
    for row in rows:
        uid = row.file["sop_instance_uid"]
        append_delivery_event(connection, row.destination, row.report_uid, uid, DeliveryState.CANCELLED, actor=actor)
    return f"keeps its report, but {len(rows)} delivery(ies) are cancelled"


def _update_jobs(connection: Connection, condition: JobFilter, **columns: Any) -> bool:
    return connection.execute(jobs.update().where(condition).values(columns)).rowcount > 0
