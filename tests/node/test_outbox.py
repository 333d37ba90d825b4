"""Reports that are replaced before delivery. The dispatcher is disabled, and each test runs a DeliveryWorker."""

import time

import pytest
from pydicom import dcmread

from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.outbox.dispatcher import DeliveryWorker
from cotbox_clinic.node.outbox.repository import poll_follow_ups
from cotbox_clinic.node.tables import deliveries, processes
from cotbox_clinic.reports.dicom.follow_up import read_statements
from tests.node.driver import issue_follow_up, run_queued_jobs
from tests.reports.oracles import get_validation_errors
from tests.support.dicom_factories import make_radiograph, write_ct_series
from tests.support.node_harness import store_datasets


@pytest.fixture
def site(receiving, pacs, monkeypatch):
    monkeypatch.setattr(
        "cotbox_clinic.node.outbox.dispatcher.DeliveryDispatcher._dispatch_deliveries", lambda self: None
    )
    return receiving(node={"send_to": pacs.address})


def send_and_run_job(site, image):
    store_datasets(site.port, image)
    site.wait_for_job(image, "queued")
    run_queued_jobs(site)


def enqueue_follow_up(site, action):
    issue_follow_up(site, site.list_trails()[-1], action)
    poll_follow_ups(site.engine)


def update_deliveries(site, *where, **values):
    with begin_write_transaction(site.engine) as connection:
        connection.execute(deliveries.update().where(*where).values(values))


def run_delivery_worker(site, process="ours"):
    worker = DeliveryWorker(site.config, site.engine, process, site.list_jobs()[-1]["deliveries"][0]["destination"])
    worker.start_if_idle()
    worker.thread.join()


@pytest.mark.parametrize("state", ["waiting", "parked", "cancelled"])
@pytest.mark.parametrize("actions", [["withdrawn"], ["verified"], ["verified", "withdrawn"]], ids="-".join)
def test_outbox_sends_only_the_newest_report(site, pacs, state, actions):
    send_and_run_job(site, make_radiograph())
    for action in actions:
        update_deliveries(site, deliveries.c.state == "waiting", state=state)
        enqueue_follow_up(site, action)
    update_deliveries(site, deliveries.c.state.in_(["parked", "cancelled"]), state="waiting")  # As `jobs retry` does.
    run_delivery_worker(site)
    assert [each.SOPInstanceUID for each in pacs.received] == [site.list_events("report")[-1]["details"]["report_uid"]]
    assert site.list_jobs()[0]["state"] == "done"


def test_withdrawal_replaces_the_undelivered_reports_of_earlier_jobs(site, pacs, tmp_path):
    for path in write_ct_series(tmp_path, slices=2):
        send_and_run_job(site, dcmread(path))
    enqueue_follow_up(site, "withdrawn")
    run_delivery_worker(site)
    assert [read_statements(each)[0].status for each in pacs.received] == ["withdrawn"]


@pytest.mark.parametrize(
    "scenario",
    [
        "image sent verified withdrawn",
        "image sent image verified",
        "image sent image withdrawn",
        "image verified sent withdrawn verified",
        "image verified sent image verified",
    ],
)
def test_report_references_the_delivered_predecessor_when_an_intermediate_one_was_not_sent(
    site, pacs, tmp_path, scenario
):
    paths = iter(write_ct_series(tmp_path, slices=2))
    for step in [*scenario.split(), "sent"]:
        if step == "image":
            send_and_run_job(site, dcmread(next(paths)))
        elif step == "sent":
            run_delivery_worker(site)
        else:
            enqueue_follow_up(site, step)
    previous, newest = pacs.received
    (study,) = newest.PredecessorDocumentsSequence
    series_uids = {
        each.ReferencedSOPSequence[0].ReferencedSOPInstanceUID: each.SeriesInstanceUID
        for each in study.ReferencedSeriesSequence
    }
    assert series_uids.get(previous.SOPInstanceUID) == previous.SeriesInstanceUID
    assert get_validation_errors(site.list_events("report")[-1]["private"]["report_path"]) == []


def test_withdrawal_waits_for_a_report_that_another_listener_is_sending(site, pacs):
    send_and_run_job(site, make_radiograph())
    with begin_write_transaction(site.engine) as connection:
        connection.execute(processes.insert().values(id="other", role="listener", seen_at=time.time() + 3600))
    other = DeliveryWorker(site.config, site.engine, "other", site.list_jobs()[0]["deliveries"][0]["destination"])
    claimed_delivery = other._claim_delivery()
    enqueue_follow_up(site, "withdrawn")
    run_delivery_worker(site)
    assert not pacs.received
    pacs.status = 0xC123
    other._send_delivery(claimed_delivery)
    pacs.status = 0
    run_delivery_worker(site)
    assert [read_statements(each)[0].status for each in pacs.received] == ["withdrawn"]
