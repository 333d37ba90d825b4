"""Images that arrive after, or while, a person verifies or withdraws a report."""

from copy import deepcopy

import pytest

from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.node.outbox.repository import poll_follow_ups
from cotbox_clinic.reports.artifacts import read_report
from tests.node.driver import (
    PATCH,
    expire_spool,
    get_predecessor_uids,
    issue_follow_up,
    run_queued_jobs,
    send_and_process,
    wait_until_delivered,
    wait_until_studies_closed,
)
from tests.support.dicom_factories import make_radiograph, make_study_attributes, set_attributes
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import store_datasets


def issue_and_deliver(site, action):
    report_uid = issue_follow_up(site, site.list_trails()[-1], action)
    poll_follow_ups(site.engine)
    wait_until_delivered(site)
    return report_uid


@pytest.mark.parametrize(("action", "is_expired"), [("verified", False), ("withdrawn", True), (None, False)])
def test_late_lateral_adds_no_report(start_node, pacs, action, is_expired):
    site, study = start_node(), make_study_attributes()
    send_and_process(site, make_radiograph(**study))
    if action:
        issue_and_deliver(site, action)
    if is_expired:
        expire_spool(site)
    expected = list(pacs.received)
    send_and_process(site, make_radiograph(ViewPosition="LL", **study))
    assert (pacs.received, len(site.list_trails()), site.list_events("superseded")) == (expected, 1, [])
    assert "change nothing" in site.list_jobs()[-1]["reason"]


def test_late_unlabelled_view_that_is_out_of_scope_adds_no_report(start_node, pacs):
    class RejectsWideViews(FakePredictor):
        def get_out_of_scope_reason(self, view, kind):
            return "not a frontal view" if view.width > view.height else None

    site, study = start_node(), make_study_attributes()
    send_and_process(site, make_radiograph(**study))
    store_datasets(site.port, make_radiograph(columns=96, ViewPosition=None, **study))
    wait_until_studies_closed(site)
    run_queued_jobs(site, RejectsWideViews())
    assert [job["state"] for job in site.list_jobs()] == ["done", "skipped"]
    assert len(site.list_trails()) == len(list(site.config.reports_dir.glob("*/*"))) == 1


@pytest.mark.parametrize(("first_action", "second_action"), [("verified", "withdrawn"), ("withdrawn", "verified")])
def test_late_frontal_is_held_for_review_and_the_next_decision_reaches_the_pacs(
    start_node, pacs, first_action, second_action
):
    site, study = start_node(), make_study_attributes()
    send_and_process(site, make_radiograph(**study))
    first_decision_uid = issue_and_deliver(site, first_action)
    for _ in range(2):
        send_and_process(site, make_radiograph(patch=PATCH, **study))
    assert pacs.received[-1].SOPInstanceUID == first_decision_uid and site.list_jobs()[-1]["state"] == "held"
    first_uid, *later_uids = (trail["report"]["sop_instance_uid"] for trail in site.list_trails())
    assert [event["details"] for event in site.list_events("changed_after_review")] == [
        {"report_uid": uid, "reviewed_report_uid": first_uid} for uid in later_uids
    ]

    second_decision_uid = issue_and_deliver(site, second_action)
    assert [each.SOPInstanceUID for each in pacs.received] == [first_uid, first_decision_uid, second_decision_uid]
    assert first_decision_uid in get_predecessor_uids(pacs.received[-1])


def test_withdrawal_reaches_a_held_destination_that_has_the_earlier_verified_report(start_node, pacs):
    site = start_node({"send_to": "qa"}, peers={"qa": {"address": pacs.address, "hold_for_review": True}})
    study = make_study_attributes()
    send_and_process(site, make_radiograph(**study))
    verified_uid = issue_and_deliver(site, "verified")
    send_and_process(site, make_radiograph(patch=PATCH, **study))
    withdrawal_uid = issue_and_deliver(site, "withdrawn")
    assert [each.SOPInstanceUID for each in pacs.received] == [verified_uid, withdrawal_uid]


def test_report_verified_while_the_next_job_runs_is_a_predecessor(start_node, pacs):
    site, study, verified_uids = start_node(), make_study_attributes(), []
    send_and_process(site, make_radiograph(**study))

    class VerifiesMeanwhile(FakePredictor):
        def predict_baseline(self, view, question):
            if not verified_uids:
                verified_uids.append(issue_follow_up(site, site.list_trails()[0], "verified"))
            return super().predict_baseline(view, question)

    store_datasets(site.port, make_radiograph(patch=PATCH, **study))
    wait_until_studies_closed(site)
    run_queued_jobs(site, VerifiesMeanwhile())
    wait_until_delivered(site)
    report = read_report(ReportFile(**site.list_trails()[-1]["report"]))
    assert get_predecessor_uids(report) == [*verified_uids, pacs.received[0].SOPInstanceUID]
    assert pacs.received[-1].SOPInstanceUID == verified_uids[0]
    assert not list(site.config.reports_dir.glob("*/.*"))


def test_late_frontal_after_the_first_has_left_the_spool_gives_no_negative_answer(start_node):
    site, study = start_node(), make_study_attributes()
    send_and_process(site, make_radiograph(patch=PATCH, **study))
    expire_spool(site)
    send_and_process(site, make_radiograph(**study))
    assert [trail["answer"] for trail in site.list_trails()] == ["yes", None]
    assert "left the spool" in site.list_trails()[-1]["reason"]


@pytest.mark.parametrize("correction", [{"AccessionNumber": "A002"}, {"PatientName": "Test^Corrected"}])
def test_correction_after_a_decision_is_held_for_review(start_node, pacs, correction):
    site, image = start_node(), make_radiograph()
    send_and_process(site, image)
    issue_and_deliver(site, "verified")
    send_and_process(site, set_attributes(deepcopy(image), **correction))
    assert site.list_jobs()[-1]["state"] == "held" and len(site.list_events("changed_after_review")) == 1
    assert site.list_trails()[-1]["report"]["sop_instance_uid"] not in [each.SOPInstanceUID for each in pacs.received]
