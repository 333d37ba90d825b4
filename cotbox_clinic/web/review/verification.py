"""Verification and withdrawal of a report. The node delivers the follow-up report when it reads the audit event."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, Engine, func, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query.search import (
    list_follow_up_events,
    list_follow_up_uids,
    list_report_trails,
    resolve_trail,
)
from cotbox_clinic.audit.tables import records
from cotbox_clinic.audit.verdicts import MAX_TEXT_LENGTH, Verdict, find_verdict
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.errors import ConflictError, UsageError
from cotbox_clinic.reports import artifacts
from cotbox_clinic.reports.dicom.follow_up import (
    ReviewedAnswer,
    Verifier,
    build_verified_report,
    build_withdrawal_report,
)
from cotbox_clinic.web.auth.accounts import Account
from cotbox_clinic.web.review.finding_choices import find_finding_question
from cotbox_clinic.web.review.report_links import ReportLinks, load_report_links

ReportAction = Literal["verified", "withdrawn"]


@dataclass(frozen=True)
class ReportReviewState:
    """The verdicts and follow-up reports of one model-written report."""

    trails: list[JsonObject]
    reviewed_answers: dict[str, ReviewedAnswer]  # By trail id, for the trails that have a verdict.
    follow_ups: list[JsonObject]  # The verification and withdrawal events, oldest first.
    signed_answers: dict[str, ReviewedAnswer] | None  # Set if the latest follow-up is a verification.
    links: ReportLinks
    version: int  # The chain position of the latest verdict or follow-up.

    @property
    def latest_follow_up(self) -> JsonObject | None:
        return self.follow_ups[-1] if self.follow_ups else None

    @property
    def state(self) -> str:
        return self.latest_follow_up["details"]["action"] if self.latest_follow_up else "unverified"

    def get_blocking_reason(self, action: ReportAction) -> str | None:
        """Return why `action` is not allowed in this state, or None if it is."""
        if self.trails[0]["purged"]:
            return "This report was purged."
        if self.links.superseded_by:
            return "A later report has replaced or retracted this one."
        if action == "withdrawn":
            return "This report is withdrawn already." if self.state == "withdrawn" else None
        if unreviewed_count := len(self.trails) - len(self.reviewed_answers):
            return f"A report can be verified once each of its questions has a verdict: {unreviewed_count} to go."
        if self.latest_follow_up and self.state == "verified" and self.latest_follow_up["position"] == self.version:
            return "The verified report already says this."
        return None


def load_review_state(connection: Connection, trail: JsonObject) -> ReportReviewState:
    uid, trails = trail["report"]["sop_instance_uid"], list_report_trails(connection, trail)
    follow_ups = list_follow_up_events(connection, uid)
    is_verified = bool(follow_ups) and follow_ups[-1]["details"]["action"] == "verified"
    signed_answers = _load_reviewed_answers(connection, trails, follow_ups[-1]["position"]) if is_verified else None
    condition = records.c.trail_id.in_(report_trail["trail_id"] for report_trail in trails) & records.c.kind.in_(
        ["verdict", "report"]
    )
    version = connection.scalar(select(func.max(records.c.position)).where(condition)) or 0
    links = load_report_links(connection, uid)
    return ReportReviewState(
        trails, _load_reviewed_answers(connection, trails), follow_ups, signed_answers, links, version
    )


def _load_reviewed_answers(
    connection: Connection, trails: list[JsonObject], max_position: int | None = None
) -> dict[str, ReviewedAnswer]:
    return {
        trail["trail_id"]: _build_reviewed_answer(trail, stored.verdict)
        for trail in trails
        if (stored := find_verdict(connection, trail["trail_id"], max_position))
    }


def _build_reviewed_answer(trail: JsonObject, verdict: Verdict) -> ReviewedAnswer:
    answer, box = verdict.get_final_answer(trail), verdict.box or (trail["box"] and PixelBox(*trail["box"]))
    presence = None if verdict.presence == "indeterminate" else verdict.presence
    question = find_finding_question(trail)
    return ReviewedAnswer(
        answer, box, presence, verdict.side, question.finding.id if question else None, verdict.report_comment
    )


def issue_follow_up_report(
    engine: Engine,
    trail_id: str,
    account: Account,
    organization: str,
    action: ReportAction,
    expected_version: int,
    reason: str = "",
) -> None:
    """Write the verified or withdrawal report for the report of `trail_id`, and append its audit event.

    `expected_version` is the `ReportReviewState.version` that the verifier was shown. Raises ConflictError if the
    stored version differs or the state does not allow `action`, and UsageError for invalid input.
    """
    if not account.verifier:
        raise UsageError("Only an account with the verifier role can verify or withdraw a report.")
    if not 0 < len(organization.strip()) <= 64:
        raise UsageError("The report has to name your organization, in at most 64 characters.")
    if action == "withdrawn" and not 0 < len(reason) <= MAX_TEXT_LENGTH:
        raise UsageError(f"Say why the report is withdrawn, in at most {MAX_TEXT_LENGTH} characters.")
    verifier = Verifier(account.full_name, organization)
    with ExitStack() as rollback_stack, begin_write_transaction(engine) as connection:
        trail = resolve_trail(connection, trail_id)
        if not trail["report"]:
            raise ConflictError("This trail failed, so it has no report.")
        state = load_review_state(connection, trail)
        if state.version != expected_version:
            raise ConflictError("This report's verdicts changed while the page was open. Check them, and try again.")
        if blocking_reason := state.get_blocking_reason(action):
            raise ConflictError(blocking_reason)
        original = ReportFile(**trail["report"])
        if action == "verified":
            follow_up_uids = list_follow_up_uids(connection, original.sop_instance_uid)
            dataset = build_verified_report(
                artifacts.read_report(original), verifier, state.reviewed_answers, follow_up_uids
            )
        else:
            latest = _get_report_file(state.latest_follow_up) if state.latest_follow_up else original
            dataset = build_withdrawal_report(artifacts.read_report(latest), verifier, reason)
        report = artifacts.stage_companion(dataset, original)
        rollback_stack.callback(artifacts.discard_report, report)
        details = {
            "action": action,
            "report_uid": report.sop_instance_uid,
            "sha256": report.sha256,
            "first_report_uid": original.sop_instance_uid,
        }
        private = {"report_path": report.path, "reason": reason or None}
        append_event(connection, "report", details, actor=account.name, trail_id=trail["trail_id"], private=private)
        # Keep the staged file from here on: a commit can succeed although its reply is lost.
        rollback_stack.pop_all()
    artifacts.publish_report(report)


def _get_report_file(event: JsonObject) -> ReportFile:
    details, path = event["details"], event["private"]["report_path"]
    return ReportFile(sop_instance_uid=details["report_uid"], sha256=details["sha256"], path=path)
