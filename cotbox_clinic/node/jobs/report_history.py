"""The reports that the node has issued for a study, and people's decisions on them."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from cotbox_clinic.audit.query.search import list_follow_up_events, list_follow_up_uids
from cotbox_clinic.node.tables import AnyRow, DeliveryState, JobState, deliveries, jobs


def list_reported_jobs(connection: Connection, job: AnyRow) -> list[AnyRow]:
    """Return the finished jobs whose reports supersede each other and that of `job`, newest first.

    These are the regular jobs of its study. A job with conflicting UIDs (`apart`) has a history of its own.
    """
    related = jobs.c.id == job.id if job.apart else (jobs.c.study == job.study) & ~jobs.c.apart
    # The state is compared here, so that SQLite uses the index on the study and not that on the state.
    rows = connection.execute(jobs.select().where(related).order_by(jobs.c.created_at.desc()))
    return [row for row in rows if row.state == JobState.DONE]


def list_report_uids(connection: Connection, reported_jobs: Sequence[AnyRow]) -> list[str]:
    """Return the UIDs of the jobs' model reports, follow-up reports and retractions, newest first."""
    return [uid for job in reported_jobs for uid in (*list_follow_up_uids(connection, job.report_uid), job.report_uid)]


def find_reviewed_report_uid(connection: Connection, job: AnyRow) -> str | None:
    """Return the UID of the newest model report on the images of `job` that a person verified or withdrew.

    That report belongs to another study if the sender has reassigned the images since.
    """
    for reported_job in list_reported_jobs(connection, job):
        if list_follow_up_events(connection, reported_job.report_uid):
            return str(reported_job.report_uid)
    inherited = select(jobs.c.reviewed_report_uid).where(
        jobs.c.study == job.study, jobs.c.reviewed_report_uid.is_not(None)
    )
    inherited_uid: str | None = connection.scalar(inherited.order_by(jobs.c.created_at.desc()).limit(1))
    return inherited_uid


def find_recipients(connection: Connection, reported_jobs: Sequence[AnyRow]) -> set[str]:
    """Return the destinations that may hold a report of `reported_jobs`.

    A destination can store an object and fail to acknowledge it, so only held and withheld deliveries are excluded.
    """
    rows = connection.execute(deliveries.select().where(deliveries.c.job.in_([job.id for job in reported_jobs])))
    return {
        row.destination for row in rows if row.state not in (DeliveryState.AWAITING_REVIEW, DeliveryState.SUPPRESSED)
    }
