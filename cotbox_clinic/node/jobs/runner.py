"""Running one job: its study goes through the pipeline, and its deliveries commit together with its trails."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, Engine, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_read_snapshot, begin_write_transaction
from cotbox_clinic.domain.inference import Predictor
from cotbox_clinic.domain.trail import ReportFile, Requester
from cotbox_clinic.errors import ClinicError, InvalidInputError
from cotbox_clinic.imaging.studies import Study, find_studies
from cotbox_clinic.imaging.windows import parse_window
from cotbox_clinic.logs import format_error, logger
from cotbox_clinic.node.ingest.routing import JobPlan, PlannedDestination
from cotbox_clinic.node.jobs import repository
from cotbox_clinic.node.jobs.examined_instances import JobInput, load_job_input
from cotbox_clinic.node.jobs.report_history import (
    find_recipients,
    find_reviewed_report_uid,
    list_report_uids,
    list_reported_jobs,
)
from cotbox_clinic.node.outbox.repository import (
    add_delivery,
    enqueue_follow_ups,
    replace_undelivered,
    suppress_held_deliveries,
)
from cotbox_clinic.node.runtime.periodic import DATABASE_CONNECTION_ERRORS
from cotbox_clinic.node.tables import AnyRow, arrivals, get_arrival_subject, jobs
from cotbox_clinic.pipeline import StudyRequest, StudyResult, answer_study, record_failure
from cotbox_clinic.pipeline.request import StepProgressCallback
from cotbox_clinic.reports.artifacts import publish_report

UNCHANGED_REASON = "its images change nothing that the study's report examined"


class JobOwnershipLostError(Exception):
    """The job was cancelled, superseded, purged or completed by another worker while it was running."""


class UnchangedInputError(Exception):
    """The job's report would rest on the same input as the study's current report."""


class JobRunner:
    """Runs a job idempotently: repeating it, from any point and on any worker, creates no second report."""

    def __init__(self, config: Config, engine: Engine, job_id: str, workflow_id: str) -> None:
        self.config, self.engine, self.job_id = config, engine, job_id
        self.is_owned = repository.match_owned_job(job_id, workflow_id)
        self.is_attempt_counted = False

    def run_job(
        self, get_predictor: Callable[[str | None], Predictor], progress: StepProgressCallback = lambda *_: None
    ) -> None:
        """Raise only DATABASE_CONNECTION_ERRORS. Calling it again on this runner does not count as another attempt."""
        if job := self._claim_job():
            try:
                self._answer_questions(job, get_predictor, progress)
            except DATABASE_CONNECTION_ERRORS:
                raise
            except JobOwnershipLostError:
                logger.info("job %.8s was cancelled, superseded or completed elsewhere", job.id)
            except UnchangedInputError:
                self._skip_job(job)
            except Exception as error:
                # An error in the images themselves would recur on every attempt.
                is_permanent = isinstance(error, ClinicError) and not isinstance(error.__cause__, OSError | MemoryError)
                with begin_write_transaction(self.engine) as connection:
                    self._fail_job(
                        connection, job, format_error(error), is_permanent or job.attempts >= self.config.node.attempts
                    )
        # An earlier attempt may have crashed between the commit and publishing the staged files.
        with self.engine.connect() as connection:
            files = connection.scalar(select(jobs.c.files).where(jobs.c.id == self.job_id))
        for file in files or ():
            publish_report(ReportFile(**file))

    def _claim_job(self) -> AnyRow | None:
        with begin_write_transaction(self.engine) as connection:
            if not (job := connection.execute(jobs.select().where(self.is_owned)).first()):
                return None
            if not self.is_attempt_counted and job.attempts >= self.config.node.attempts:
                self._fail_job(
                    connection, job, "its worker died each time (out of memory, or stuck: see its log)", is_final=True
                )
                return None
            job = repository.claim_job(connection, self.is_owned, job.attempts + (not self.is_attempt_counted))
        self.is_attempt_counted = True
        return job

    def _fail_job(self, connection: Connection, job: AnyRow, reason: str, is_final: bool) -> None:
        if not repository.fail_job(connection, self.is_owned, reason, is_final):
            return
        logger.error("job %.8s %s: %s", job.id, "is parked" if is_final else "has failed and will be retried", reason)
        if is_final:
            subject = get_arrival_subject(_load_arrival(connection, job))
            append_event(connection, "parked", {"job": job.id}, subject=subject, private={"reason": reason})

    def _skip_job(self, job: AnyRow) -> None:
        with begin_write_transaction(self.engine) as connection:
            if repository.skip_job(connection, self.is_owned, UNCHANGED_REASON):
                subject = get_arrival_subject(_load_arrival(connection, job))
                append_event(connection, "skipped", {"job": job.id, "reason": UNCHANGED_REASON}, subject=subject)
                logger.info("job %.8s is skipped: %s", job.id, UNCHANGED_REASON)

    def _answer_questions(
        self, job: AnyRow, get_predictor: Callable[[str | None], Predictor], progress: StepProgressCallback
    ) -> None:
        plan = JobPlan.model_validate(job.plan)
        with begin_read_snapshot(self.engine) as connection:
            arrival = _load_arrival(connection, job)
            job_input = load_job_input(connection, self.config, job)
            predecessors = _find_predecessors(job, connection)
        companions = {kind for destination in plan.destinations for kind in destination.also_send}
        request = StudyRequest(
            plan.questions,
            Requester(via=arrival.via, who=arrival.sender, address=arrival.address),
            self.config.reports_dir / time.strftime("%Y-%m-%d", time.localtime(job.created_at)),
            window=None if plan.window is None else parse_window(plan.window),
            predecessors=predecessors,
            job_id=job.id,
            asked_at=datetime.fromtimestamp(job.created_at, UTC),
            presentation_state="presentation_state" in companions,
            key_image="key_image" in companions,
        )
        try:
            study = replace(_load_study(sorted(job_input.rows)), incomplete_reason=job_input.incomplete_reason)
        except (ClinicError, OSError) as error:
            record_failure(request, self.engine, error, get_arrival_subject(arrival), on_failure=self._check_ownership)
            raise
        if job_input.is_unchanged(study, plan):
            raise UnchangedInputError
        outcome = answer_study(
            study,
            request,
            partial(get_predictor, plan.model),
            self.engine,
            progress=progress,
            find_predecessors=partial(_find_predecessors, job),
            on_commit=partial(self._complete_job, job, job_input, study, time.time() - job.created_at),
            on_failure=self._check_ownership,
        )
        logger.info("job %.8s is done: %s", job.id, outcome.report.path)

    def _check_ownership(self, connection: Connection) -> None:
        """A purge or reassignment deletes a running job's images. The resulting failure must leave no trail."""
        if not connection.scalar(select(jobs.c.id).where(self.is_owned)):
            raise JobOwnershipLostError

    def _complete_job(
        self,
        job: AnyRow,
        job_input: JobInput,
        study: Study,
        queue_seconds: float,
        connection: Connection,
        outcome: StudyResult,
    ) -> None:
        plan, report = JobPlan.model_validate(job.plan), outcome.report
        if job_input.is_unchanged(study, plan, outcome.trails):
            raise UnchangedInputError
        enqueue_follow_ups(connection)
        earlier_jobs = list_reported_jobs(connection, job)
        reviewed_uid = None if job.apart else find_reviewed_report_uid(connection, job)
        inference_seconds = sum(trail.seconds.get("examine", 0) for trail in outcome.trails)
        results = {
            "report_uid": report.sop_instance_uid,
            "files": [file.model_dump() for file in (report, *outcome.presentation_states, *outcome.key_images)],
            "seconds": {"queue": queue_seconds, **outcome.trails[0].seconds, "examine": inference_seconds},
            "examined": job_input.select_instances(study),
            "incomplete_reason": study.incomplete_reason,
        }
        if not repository.complete_job(connection, self.is_owned, results):
            raise JobOwnershipLostError
        uid = report.sop_instance_uid
        if earlier_jobs and not earlier_jobs[0].retraction_uid:
            append_event(connection, "superseded", {"report_uid": earlier_jobs[0].report_uid, "by": uid})
            suppress_held_deliveries(connection, earlier_jobs[0].report_uid)
        if reviewed_uid:
            append_event(connection, "changed_after_review", {"report_uid": uid, "reviewed_report_uid": reviewed_uid})
        companions = {"presentation_state": outcome.presentation_states, "key_image": outcome.key_images}
        for destination in _list_destinations(connection, plan, earlier_jobs):
            is_held = destination.hold_for_review or reviewed_uid is not None
            if not is_held:
                replace_undelivered(connection, earlier_jobs, destination.name)
            for file in (report, *(file for kind in destination.also_send for file in companions[kind])):
                add_delivery(connection, self.job_id, destination.name, uid, file, is_held)


def _load_arrival(connection: Connection, job: AnyRow) -> AnyRow:
    if not (arrival := connection.execute(arrivals.select().where(arrivals.c.id == job.arrival)).first()):
        raise JobOwnershipLostError
    return arrival


def _find_predecessors(job: AnyRow, connection: Connection) -> list[str]:
    return list_report_uids(connection, list_reported_jobs(connection, job))


def _list_destinations(
    connection: Connection, plan: JobPlan, earlier_jobs: Sequence[AnyRow]
) -> list[PlannedDestination]:
    """Return the destinations of `plan`, and those of earlier plans that may hold a superseded report."""
    recipients = find_recipients(connection, earlier_jobs)
    destinations = {destination.name: destination for destination in plan.destinations}
    for earlier_job in earlier_jobs:
        for destination in JobPlan.model_validate(earlier_job.plan).destinations:
            if destination.name in recipients:
                destinations.setdefault(destination.name, destination)
    return list(destinations.values())


def _load_study(paths: list[Path]) -> Study:
    for path in paths:
        path.stat()  # Raises if the spool is unavailable, instead of answering from part of the study.
    scan_result = find_studies(paths)
    if not scan_result.studies:
        raise InvalidInputError("none of its images can be read")
    study = max(scan_result.studies, key=lambda candidate: len(candidate.images))
    return replace(study, skipped_files=(*study.skipped_files, *scan_result.unreadable))
