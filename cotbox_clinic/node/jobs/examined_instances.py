"""Which instances a job examines, and whether they differ from those of the study's current report."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, select

from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.audit.tables import trails
from cotbox_clinic.config import Config
from cotbox_clinic.domain.projections import is_non_frontal_view
from cotbox_clinic.domain.trail import Trail
from cotbox_clinic.imaging.selection import select_frames
from cotbox_clinic.imaging.studies import Study
from cotbox_clinic.node.ingest.identifiers import hash_strings
from cotbox_clinic.node.ingest.paths import get_image_path
from cotbox_clinic.node.ingest.routing import JobPlan
from cotbox_clinic.node.jobs.report_history import list_reported_jobs
from cotbox_clinic.node.jobs.repository import set_examined_instances
from cotbox_clinic.node.tables import SPOOLED_STATES, AnyRow, arrivals, images, jobs

# `images.header_digest` by `images.uid`. The digest is None for an instance that was recorded before migration 0004.
InstanceDigests = dict[str, str | None]

OUTDATED_DIGEST = "outdated"  # Equal to no header digest.
EXPIRED_REASON = "images of its earlier report have left the spool"


@dataclass(frozen=True)
class JobInput:
    """The instances of a job, and the report that the job would supersede."""

    rows: dict[Path, AnyRow]
    """The `images` row of each file."""
    previous_job: AnyRow | None
    """The study's newest finished job, unless its report was retracted."""
    previous_instances: InstanceDigests
    expired_uids: frozenset[str]
    """The keys of `previous_instances` whose files have left the spool."""
    incomplete_reason: str | None

    def select_instances(self, study: Study, ignored_positions: Collection[int] = ()) -> InstanceDigests:
        """Return the instances that determine the answers, without the selection's 1-based `ignored_positions`."""
        if not study.images:
            return {}
        selection = select_frames(study)
        paths = [frame.path for index, frame in enumerate(selection.frames, 1) if index not in ignored_positions]
        # A damaged file withholds negative answers, unless it is a view that is never examined.
        paths += [
            file.path
            for file in study.skipped_files
            if file.damaged
            and not (selection.is_exposure_set and file.kind and is_non_frontal_view(file.kind.view_position))
        ]
        return _get_instances([self.rows[path] for path in paths])

    def is_unchanged(self, study: Study, plan: JobPlan, new_trails: Sequence[Trail] = ()) -> bool:
        """Return True if a report on `study` would rest on the same input as that of `previous_job`.

        Args:
            study: The study that was read from `rows`.
            plan: The job's plan.
            new_trails: The job's trails, once the model has run. They show which unlabelled views are not frontal.
        """
        if self.previous_job is None or not study.images:
            return False
        previous_plan = JobPlan.model_validate(self.previous_job.plan)
        # Neither renaming a rule nor editing it makes the images fall under another rule.
        if plan.rule != previous_plan.rule and plan.model_copy(update={"rule": previous_plan.rule}) != previous_plan:
            return False
        if self.previous_job.incomplete_reason and not self.incomplete_reason:
            return False
        available = _get_instances(self.rows.values())
        retained = {uid: header for uid, header in self.previous_instances.items() if uid not in self.expired_uids}
        if any(uid not in available or header not in (None, available[uid]) for uid, header in retained.items()):
            return False
        if select_frames(study).out_of_scope or (
            self.expired_uids and all(each.is_low_priority for each in study.images)
        ):
            return True
        in_scope = self.select_instances(study, _find_out_of_scope_positions(new_trails))
        return in_scope.keys() <= retained.keys() <= self.select_instances(study).keys()


def load_job_input(connection: Connection, config: Config, job: AnyRow) -> JobInput:
    query = select(images, arrivals.c.state).join(arrivals, arrivals.c.id == images.c.arrival)
    rows = connection.execute(query.where(images.c.study == job.study, images.c.exclusion.is_(None))).all()
    own_rows = {get_image_path(config, row.arrival, row.file): row for row in rows if row.job == job.id}
    previous_job = next(iter(list_reported_jobs(connection, job)), None)
    if previous_job is None or previous_job.retraction_uid:
        return JobInput(own_rows, None, {}, frozenset(), job.incomplete_reason)
    previous_instances = load_examined_instances(connection, previous_job)
    expired_uids = frozenset(
        row.uid for row in rows if row.uid in previous_instances and row.state not in SPOOLED_STATES and not row.apart
    )
    incomplete_reason = job.incomplete_reason or (EXPIRED_REASON if expired_uids else None)
    return JobInput(own_rows, previous_job, previous_instances, expired_uids, incomplete_reason)


def load_examined_instances(connection: Connection, job: AnyRow) -> InstanceDigests:
    """Return the instances that the finished `job` examined."""
    if job.examined is not None:
        return dict(job.examined)
    # A job that finished before migration 0004 has only its trails, which name the key image of each question.
    report_trails = search_trails(connection, {}, "oldest", also=[trails.c.report_uid == job.report_uid])
    return {hash_strings(trail["subject"].get("sop_instance_uid", "")): None for trail in report_trails}


def mark_changed_instances(connection: Connection, study: str, uids: Collection[str]) -> None:
    """Record that the headers of `uids` have changed, for the jobs that examined them without storing a digest."""
    for job in connection.execute(jobs.select().where(jobs.c.study == study, jobs.c.report_uid.is_not(None))).all():
        instances = load_examined_instances(connection, job)
        if changes := {uid: OUTDATED_DIGEST for uid, header in instances.items() if header is None and uid in uids}:
            set_examined_instances(connection, job.id, instances | changes)


def _get_instances(rows: Collection[AnyRow]) -> InstanceDigests:
    return {row.uid: row.header_digest for row in rows}


def _find_out_of_scope_positions(new_trails: Sequence[Trail]) -> set[int]:
    """Return the positions of the exposures that were out of scope for every question."""
    exposures = [exposure for trail in new_trails if trail.image for exposure in trail.image.exposures]
    return {each.position for each in exposures} - {
        each.position for each in exposures if each.status != "out_of_scope"
    }
