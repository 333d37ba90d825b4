"""Applying a study's DeduplicationResult to the database: image rows, new jobs and invalidated reports."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.logs import logger
from cotbox_clinic.node.ingest.completeness import find_resolved_interruptions
from cotbox_clinic.node.ingest.deduplication import DeduplicationResult, InstanceEntry
from cotbox_clinic.node.ingest.routing import Route
from cotbox_clinic.node.jobs.examined_instances import mark_changed_instances
from cotbox_clinic.node.jobs.report_history import find_reviewed_report_uid, list_reported_jobs
from cotbox_clinic.node.jobs.repository import insert_job, supersede_jobs
from cotbox_clinic.node.jobs.retraction import ReportInvalidator
from cotbox_clinic.node.tables import (
    UNANSWERED_STATES,
    AnyRow,
    JobState,
    arrivals,
    get_arrival_subject,
    images,
    jobs,
    rejections,
)

CONFLICT_REASON = "an image has the UIDs of an earlier one, but other pixels or another patient"
NO_LONGER_MATCHES_REASON = "the sender corrected an image, and no rule applies to it any more"
MAX_LISTED_MISMATCHES = 10


class JobScheduler:
    """Acts within the transaction of `connection`. `arrival` is the newest arrival of the study being closed."""

    def __init__(
        self, connection: Connection, routes: Sequence[Route], arrival: AnyRow, result: DeduplicationResult
    ) -> None:
        self.connection, self.routes, self.arrival, self.result = connection, routes, arrival, result
        self.invalidator = ReportInvalidator(connection, arrival.sender)
        self._incomplete_reason: str | None = None
        self._inherited_review_uid: str | None = None

    def apply_result(self) -> None:
        connection, result, study = self.connection, self.result, self.arrival.study
        known_uids = {entry.uid for entry in result.known}
        resolved_ids, self._incomplete_reason = find_resolved_interruptions(
            connection, study, result.contents, known_uids
        )
        connection.execute(arrivals.update().where(arrivals.c.id.in_(resolved_ids)).values(interruption=None))
        if result.rejections:
            connection.execute(rejections.delete().where(rejections.c.arrival == self.arrival.id))
            connection.execute(
                rejections.insert().values(arrival=self.arrival.id),
                [{"uid": uid, "reason": reason} for uid, reason in result.rejections.items()],
            )
        if result.conflict_count:
            logger.warning(
                "%d object(s) from %s have the UIDs of different ones", result.conflict_count, self.arrival.sender
            )
            self._append_event("conflict", {"objects": result.conflict_count})
        if result.corrected:
            logger.info(
                "%d object(s) from %s replace copies with other attributes", len(result.corrected), self.arrival.sender
            )
            self._append_event("corrected", {"objects": len(result.corrected)})
            mark_changed_instances(connection, study, result.changed_uids)
        self._apply_exclusions()
        self._add_jobs()
        connection.execute(images.delete().where(images.c.study == study))
        if rows := [{column.name: getattr(entry, column.name) for column in images.c} for entry in result.known]:
            connection.execute(images.insert(), rows)

    def _apply_exclusions(self) -> None:
        entries_by_job: defaultdict[str, list[InstanceEntry]] = defaultdict(list)
        for entry in self.result.excluded:
            key = (images.c.uid == entry.uid) & (images.c.study == entry.study) & (images.c.pixels == entry.pixels)
            self.connection.execute(images.update().where(key).values(exclusion=entry.exclusion))
            if entry.job:
                entries_by_job[entry.job].append(entry)
        for job in self.connection.execute(jobs.select().where(jobs.c.id.in_(entries_by_job))).all():
            entries = entries_by_job[job.id]
            reason = str(entries[0].exclusion)
            is_invalid = self.invalidator.invalidate_job(job, {entry.uid for entry in entries}, reason)
            if not is_invalid or job.study == self.arrival.study:
                continue
            self._inherited_review_uid = find_reviewed_report_uid(self.connection, job) or self._inherited_review_uid
            # The other images may be under the wrong patient too, so they are answered only after `jobs retry`.
            remaining = select(images.c.uid).where(images.c.job == job.id, images.c.exclusion.is_(None))
            if self.connection.scalar(remaining.limit(1)):
                self._insert_job(
                    JobState.SKIPPED, reason, study=job.study, arrival=job.arrival, reviewed_report_uid=None
                )

    def _add_jobs(self) -> None:
        result = self.result
        valid_entries = [entry for entry in result.entries if not entry.exclusion]
        route_index, conflicting = _select_first_route(
            [entry for entry in valid_entries if entry.apart and not entry.job]
        )
        if route_index is not None:
            job_id = self._insert_planned_job(JobState.FAILED, CONFLICT_REASON, conflicting, route_index)
            logger.warning("job %.8s is parked: %s", job_id, CONFLICT_REASON)
            self._append_event("parked", {"job": job_id, "reason": CONFLICT_REASON})

        regular = [entry for entry in valid_entries if not entry.apart]
        corrected_job_ids = {entry.job for entry in result.corrected if entry.job and not entry.apart}
        route_index, matching = _select_first_route(regular)
        if route_index is not None:
            if corrected_job_ids or any(entry.job is None for entry in matching) or self._is_latest_job_outdated():
                self._supersede_unanswered_jobs()
                job_id = self._insert_planned_job(
                    JobState.QUEUED, "", [*matching, *(entry for entry in regular if entry.is_unreadable)], route_index
                )
                rule, sender = self.routes[route_index].plan.rule, self.arrival.sender
                logger.info('job %.8s is queued: %d image(s) from %s, rule "%s"', job_id, len(matching), sender, rule)
            return
        for job in self.connection.execute(jobs.select().where(jobs.c.id.in_(corrected_job_ids))).all():
            # A person's decision rests on the image itself, so it outlasts a correction of the header.
            is_reviewed = find_reviewed_report_uid(self.connection, job) in {
                each.report_uid for each in list_reported_jobs(self.connection, job)
            }
            self.invalidator.invalidate_job(job, () if is_reviewed else result.changed_uids, NO_LONGER_MATCHES_REASON)
        if not conflicting and (result.corrected or any(content.new_count for content in result.contents.values())):
            self._skip_study(regular)

    def _is_latest_job_outdated(self) -> bool:
        """Return True if the study needs a new job although no image was added or corrected."""
        regular_jobs = jobs.select().where(jobs.c.study == self.arrival.study, ~jobs.c.apart, jobs.c.plan.is_not(None))
        if not (job := self.connection.execute(regular_jobs.order_by(jobs.c.created_at.desc()).limit(1)).first()):
            return False
        if job.incomplete_reason and not self._incomplete_reason:
            return True
        reported_jobs = list_reported_jobs(self.connection, job)
        is_retracted = job.state in (JobState.DONE, JobState.SKIPPED) and any(
            each.retraction_uid for each in reported_jobs[:1]
        )
        # `jobs retry` reopens an arrival whose files are all recorded.
        is_retry = not any(content.instance_count for content in self.result.contents.values())
        return (is_retracted or job.state == JobState.SUPERSEDED) and (is_retry or bool(self.result.excluded))

    def _supersede_unanswered_jobs(self) -> None:
        replaceable = jobs.c.state.in_((*UNANSWERED_STATES, JobState.CANCELLED, JobState.SKIPPED)) & ~jobs.c.apart
        supersede_jobs(self.connection, (jobs.c.study == self.arrival.study) & replaceable)

    def _skip_study(self, entries: Sequence[InstanceEntry]) -> None:
        mismatches = list(dict.fromkeys(each for entry in entries for each in entry.mismatches))[:MAX_LISTED_MISMATCHES]
        if mismatches:
            reason = "no rule matches: " + "; ".join(each.message for each in mismatches)
            public_reason = "no rule matches: " + "; ".join(dict.fromkeys(each.public_message for each in mismatches))
        else:
            exclusions = (entry.exclusion for entry in self.result.known if entry.exclusion)
            reason = public_reason = next(exclusions, "it has no image to ask about")
        job_id = self._insert_job(JobState.SKIPPED, reason)
        logger.info("job %.8s from %s is skipped: %s", job_id, self.arrival.sender, public_reason)
        self._append_event("skipped", {"job": job_id, "reason": public_reason}, {"reason": reason})

    def _insert_planned_job(
        self, state: JobState, reason: str, entries: Sequence[InstanceEntry], route_index: int
    ) -> str:
        plan, apart = self.routes[route_index].plan.model_dump(mode="json"), any(entry.apart for entry in entries)
        job_id = self._insert_job(state, reason, plan=plan, apart=apart, incomplete_reason=self._incomplete_reason)
        for entry in entries:
            entry.job = job_id
        return job_id

    def _insert_job(self, state: JobState, reason: str, **columns: Any) -> str:
        defaults = {
            "study": self.arrival.study,
            "arrival": self.arrival.id,
            "reviewed_report_uid": self._inherited_review_uid,
        }
        return insert_job(self.connection, state, reason, **defaults | columns)

    def _append_event(self, kind: str, details: dict[str, object], private: dict[str, object] | None = None) -> None:
        subject = get_arrival_subject(self.arrival)
        append_event(self.connection, kind, details, actor=self.arrival.sender, subject=subject, private=private)


def _select_first_route(entries: Sequence[InstanceEntry]) -> tuple[int | None, list[InstanceEntry]]:
    """Return the index of the first route that any of `entries` matches, and the entries that match it."""
    route_index = min((entry.route_index for entry in entries if entry.route_index is not None), default=None)
    return route_index, [entry for entry in entries if route_index is not None and entry.route_index == route_index]
