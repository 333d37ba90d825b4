"""Writes to the outbox (`node_deliveries`). Reviewers' follow-up reports are read from the audit chain."""

import time
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, Engine, func, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.query.search import iter_events
from cotbox_clinic.audit.tables import records
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.node.jobs.report_history import find_recipients, list_reported_jobs
from cotbox_clinic.node.tables import RETRYABLE_DELIVERY_STATES, AnyRow, DeliveryState, deliveries, follow_ups, jobs

_LAST_ENQUEUED_POSITION = select(func.coalesce(func.max(follow_ups.c.position), 0)).scalar_subquery()
_IS_NEW_FOLLOW_UP = (records.c.kind == "report") & (records.c.position > _LAST_ENQUEUED_POSITION)


def add_delivery(
    connection: Connection, job_id: str, destination: str, report_uid: str, file: ReportFile, is_held: bool = False
) -> None:
    now, state = time.time(), DeliveryState.AWAITING_REVIEW if is_held else DeliveryState.WAITING
    row = {
        "job": job_id,
        "destination": destination,
        "report_uid": report_uid,
        "file": file.model_dump(),
        "state": state,
    }
    connection.execute(deliveries.insert().values(**row, attempts=0, reason="", created_at=now, due_at=now))
    if is_held:
        append_delivery_event(connection, destination, report_uid, file.sop_instance_uid, DeliveryState.AWAITING_REVIEW)


def append_delivery_event(
    connection: Connection, destination: str, report_uid: str, uid: str, outcome: str, reason: str = "", actor: str = ""
) -> None:
    details = {"report_uid": report_uid, "destination": destination, "outcome": outcome}
    extra = {"sop_instance_uid": uid if uid != report_uid else "", "reason": reason}
    append_event(connection, "delivery", details | {key: text for key, text in extra.items() if text}, actor=actor)


def suppress_held_deliveries(connection: Connection, report_uid: str) -> None:
    """Prevent the delivery of a report that was replaced while it awaited review."""
    held_deliveries = deliveries.update().where(
        deliveries.c.report_uid == report_uid, deliveries.c.state == DeliveryState.AWAITING_REVIEW
    )
    connection.execute(held_deliveries.values(state=DeliveryState.SUPPRESSED))


def poll_follow_ups(engine: Engine) -> None:
    """Run `enqueue_follow_ups`, without taking the write lock unless there is a new follow-up report."""
    with engine.connect() as connection:
        if not connection.execute(select(records.c.position).where(_IS_NEW_FOLLOW_UP).limit(1)).first():
            return
    with begin_write_transaction(engine) as connection:
        enqueue_follow_ups(connection)


def enqueue_follow_ups(connection: Connection) -> None:
    """Add the deliveries of each new verified or withdrawing report.

    Call it before enqueuing any other report, so that deliveries are added in the order of the decisions.
    """
    for event in list(iter_events(connection, _IS_NEW_FOLLOW_UP)):
        connection.execute(follow_ups.insert().values(position=event["position"]))
        details, path = event["details"], event["private"].get("report_path")
        job = connection.execute(jobs.select().where(jobs.c.report_uid == details["first_report_uid"])).first()
        if not (path and job):  # The report was purged, or written by `ask`.
            continue
        suppress_held_deliveries(connection, job.report_uid)
        reported_jobs = [
            other_job for other_job in list_reported_jobs(connection, job) if other_job.created_at <= job.created_at
        ]
        destinations = find_recipients(connection, reported_jobs)
        if details["action"] != "withdrawn":
            destinations.update(connection.scalars(select(deliveries.c.destination).where(deliveries.c.job == job.id)))
        file = ReportFile(sop_instance_uid=details["report_uid"], sha256=details["sha256"], path=path)
        enqueue_replacement(connection, reported_jobs, destinations, file)


def enqueue_replacement(
    connection: Connection, reported_jobs: Sequence[AnyRow], destinations: Collection[str], file: ReportFile
) -> None:
    """Send `file` to `destinations` in place of all reports of `reported_jobs`, as a delivery of the first job."""
    for destination in sorted(destinations):
        replace_undelivered(connection, reported_jobs, destination)
        add_delivery(connection, reported_jobs[0].id, destination, file.sop_instance_uid, file)


def replace_undelivered(connection: Connection, reported_jobs: Sequence[AnyRow], destination: str) -> None:
    """Ensure that no object of `reported_jobs` reaches `destination` after a newer report, even by a retry."""
    outdated = deliveries.update().where(
        deliveries.c.job.in_([job.id for job in reported_jobs]),
        deliveries.c.destination == destination,
        deliveries.c.state.in_(RETRYABLE_DELIVERY_STATES),
    )
    for row in connection.execute(outdated.values(state=DeliveryState.REPLACED).returning(*deliveries.c)).all():
        append_delivery_event(
            connection, destination, row.report_uid, row.file["sop_instance_uid"], DeliveryState.REPLACED
        )
