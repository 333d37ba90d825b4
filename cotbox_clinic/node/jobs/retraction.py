"""Invalidating the jobs and reports that rest on instances which the sender has since reassigned or rejected."""

from collections.abc import Collection, Sequence

from pydicom import Dataset
from sqlalchemy import Connection

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.audit.tables import trails
from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.logs import logger
from cotbox_clinic.node.jobs.examined_instances import load_examined_instances
from cotbox_clinic.node.jobs.report_history import (
    find_recipients,
    find_reviewed_report_uid,
    list_report_uids,
    list_reported_jobs,
)
from cotbox_clinic.node.jobs.repository import mark_job_retracted, supersede_jobs
from cotbox_clinic.node.outbox.repository import enqueue_follow_ups, enqueue_replacement, suppress_held_deliveries
from cotbox_clinic.node.tables import UNANSWERED_STATES, AnyRow, JobState, jobs
from cotbox_clinic.reports import artifacts
from cotbox_clinic.reports.dicom.retraction import build_retraction
from cotbox_clinic.reports.dicom.sop_common import build_item


class ReportInvalidator:
    """Acts within the transaction of `connection`. Publish `staged_files` after the commit."""

    def __init__(self, connection: Connection, sender: str) -> None:
        self.connection, self.sender = connection, sender
        self.staged_files: list[ReportFile] = []

    def invalidate_job(self, job: AnyRow, uids: Collection[str], reason: str) -> bool:
        """Supersede `job` if it has no report, and retract the reports of its study that examined any of `uids`.

        Returns:
            True if the study's other images no longer have a valid job or report.
        """
        is_unanswered = job.state in (*UNANSWERED_STATES, JobState.CANCELLED)
        if is_unanswered:
            supersede_jobs(self.connection, jobs.c.id == job.id)
        reviewed_uid = find_reviewed_report_uid(self.connection, job)
        reported_jobs = list_reported_jobs(self.connection, job)
        # The reports after a reviewed one are held, so the destinations still show the reviewed one.
        reviewed_index = next((index for index, each in enumerate(reported_jobs) if each.report_uid == reviewed_uid), 0)
        for reported_job in reported_jobs[: reviewed_index + 1]:
            if reported_job.retraction_uid:
                break
            if not load_examined_instances(self.connection, reported_job).keys().isdisjoint(uids):
                self.retract_reports(reported_jobs, reason)
                return True
        return is_unanswered

    def retract_reports(self, reported_jobs: Sequence[AnyRow], reason: str) -> None:
        """Issue one retraction for all reports of `reported_jobs`, which are ordered newest first."""
        connection, job = self.connection, reported_jobs[0]
        trail = next(search_trails(connection, {}, "oldest", also=[trails.c.report_uid == job.report_uid]))
        if trail["purged"]:
            return
        enqueue_follow_ups(connection)
        report = ReportFile(**trail["report"])
        dataset = build_retraction(_load_header(report, trail), list_report_uids(connection, reported_jobs), reason)
        file = artifacts.stage_companion(dataset, report)
        self.staged_files.append(file)
        uid = file.sop_instance_uid
        details = {"report_uid": uid, "sha256": file.sha256, "first_report_uid": job.report_uid, "reason": reason}
        private = {"report_path": file.path}
        append_event(connection, "retracted", details, actor=self.sender, trail_id=trail["trail_id"], private=private)
        append_event(connection, "superseded", {"report_uid": job.report_uid, "by": uid})
        mark_job_retracted(connection, job.id, uid, reason)
        suppress_held_deliveries(connection, job.report_uid)
        enqueue_replacement(connection, reported_jobs, find_recipients(connection, reported_jobs), file)
        logger.warning("the report of job %.8s is retracted: %s", job.id, reason)


def _load_header(report: ReportFile, trail: JsonObject) -> Dataset:
    """Return the patient and study attributes of `report`. A deleted report file must not prevent its retraction."""
    try:
        return artifacts.read_report(report)
    except ClinicError:
        subject = trail["subject"]
        return build_item(
            PatientID=subject["patient_id"],
            PatientName=subject["patient_name"],
            AccessionNumber=subject["accession_number"],
            StudyDate=subject["study_date"],
            StudyInstanceUID=subject["study_instance_uid"],
        )
