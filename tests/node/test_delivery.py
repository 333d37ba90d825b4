"""Delivery to destinations that are down, unresponsive or rejecting, and retention of the spool meanwhile."""

import socket

import pytest

from cotbox_clinic.node.ingest.retention import delete_expired_studies
from tests.support.dicom_factories import make_instance, make_radiograph
from tests.support.node_harness import NodeHarness, Pacs, allocate_port, kill_process_group, store_datasets, wait_until


@pytest.fixture(scope="module")
def module_pacs():
    with Pacs() as pacs:
        yield pacs


@pytest.fixture
def pacs(module_pacs):
    yield module_pacs
    module_pacs.status = 0


@pytest.fixture(scope="module")
def site(module_pacs, tmp_path_factory):
    with NodeHarness(tmp_path_factory.mktemp("home"), {"send_to": module_pacs.address, "attempts": 2}) as site:
        site.listen()
        yield site


def expire_finished_studies(site):
    delete_expired_studies(
        site.engine, site.config.model_copy(update={"node": site.config.node.model_copy(update={"keep_days": 0})})
    )


def test_delivery_and_spool_outlast_a_pacs_outage(site, pacs):
    pacs.stop()
    store_datasets(site.port, image := make_radiograph())
    wait_until(lambda: "Connection refused" in (site.wait_for_job(image, "delivering")["reason"] or ""))
    expire_finished_studies(site)
    assert len(site.list_spooled_files()) == 1
    pacs.start()
    (delivery,) = site.wait_for_job(image, "done")["deliveries"]
    assert [each.SOPInstanceUID for each in pacs.of(image)] == [delivery["sop_instance_uid"]]

    delete_expired_studies(site.engine, site.config)
    assert len(site.list_spooled_files()) == 1, "keep_days has not elapsed"
    expire_finished_studies(site)
    assert not site.list_spooled_files()

    store_datasets(site.port, image, marker := make_radiograph())
    site.wait_for_job(marker, "done")
    assert len(site.list_jobs(image)) == 1, "a study that has left the spool is still known"


def test_expiry_of_a_skipped_study_erases_its_patient_id(site):
    store_datasets(site.port, document := make_instance(PatientID="SKIPPED"))
    site.wait_for_job(document, "skipped")
    expire_finished_studies(site)
    with site.engine.connect() as connection:
        assert "SKIPPED" not in str(connection.exec_driver_sql("SELECT * FROM node_arrivals").all())


def test_delivery_is_retried_while_the_pacs_is_out_of_resources(site, pacs):
    pacs.status = 0xA700
    store_datasets(site.port, image := make_radiograph())
    wait_until(lambda: "out of resources" in (site.wait_for_job(image, "delivering")["reason"] or ""))
    pacs.status = 0
    site.wait_for_job(image, "done")


def test_report_stored_with_a_warning_is_delivered_and_the_warning_is_recorded(site, pacs):
    pacs.status = 0xB000
    store_datasets(site.port, image := make_radiograph())
    (delivery,) = site.wait_for_job(image, "done")["deliveries"]
    details = site.list_events("delivery")[-1]["details"]
    assert (details["report_uid"], details["outcome"]) == (delivery["sop_instance_uid"], "delivered")
    assert details["reason"] == "stored with warning status 0xB000 (Coercion of Data Elements)"


def test_rejected_delivery_is_parked_and_can_be_cancelled_or_retried(site, pacs):
    pacs.status = 0xC123
    store_datasets(site.port, first := make_radiograph(AccessionNumber="A\x1b[31m"), second := make_radiograph())
    job, _ = site.wait_for_job(first, "parked"), site.wait_for_job(second, "parked")
    listing = site.run("jobs", "list")
    assert "0xC123" in listing and "2 job(s) are parked" in listing and "\x1b" not in listing

    pacs.status = 0
    site.run("jobs", "cancel", job["job_id"][:8].upper())
    site.run("jobs", "retry", "--parked")
    site.wait_for_job(second, "done")
    assert [each["job_id"] for each in site.run_json("jobs", "list", "--state", "cancelled")] == [job["job_id"]]
    assert (len(pacs.of(first)), len(pacs.of(second))) == (0, 1)
    outcomes = [event["details"]["outcome"] for event in site.list_events("delivery")]
    assert outcomes[-4:] == ["parked", "parked", "cancelled", "delivered"]
    assert "no job" in site.run("jobs", "retry", "%", status=1)


def test_unresponsive_destination_delays_no_other(new_site, pacs):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        send_to = [f"HUNG@127.0.0.1:{unresponsive.getsockname()[1]}", f"GONE@127.0.0.1:{allocate_port()}", pacs.address]
        site = new_site(node={"send_to": send_to, "timeout_seconds": 600})
        site.listen()
        store_datasets(site.port, *(images := [make_radiograph() for _ in range(3)]))
        wait_until(lambda: all(map(pacs.of, images)))


def test_delivery_resumes_after_a_crash_with_the_same_uid(new_site, stack):
    pacs = Pacs()
    site = new_site(node={"send_to": pacs.address, "retry_seconds": 3600})
    listener = site.listen()
    store_datasets(site.port, image := make_radiograph())
    (delivery,) = site.wait_for_job(image, "delivering")["deliveries"]
    kill_process_group(listener)
    stack.enter_context(pacs)
    site.listen("--no-worker")
    assert wait_until(lambda: pacs.received)[0].SOPInstanceUID == delivery["sop_instance_uid"]
