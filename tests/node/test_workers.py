"""Processes that are busy, terminated, killed or disconnected."""

import signal

import numpy as np
import psutil
import pytest
from sqlalchemy import inspect
from sqlalchemy.exc import DBAPIError

from cotbox_clinic import database
from tests.support.dicom_factories import make_image, make_radiograph
from tests.support.node_harness import (
    QUESTION,
    find_worker_process,
    kill_process_group,
    open_sender_association,
    read_peak_memory,
    store_datasets,
    wait_until,
)


def test_listener_responds_while_the_model_is_busy_and_parks_a_job_whose_workers_die(new_site):
    site = new_site(node={"attempts": 2, "takeover_seconds": 4})
    listener = site.listen(COTBOX_TEST_SECONDS="600")
    store_datasets(site.port, image := make_radiograph())
    site.wait_for_job(image, "running")
    with open_sender_association(site.port, []) as association:
        assert association.send_c_echo().Status == 0
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: site.list_jobs(image)[0]["attempts"] == attempt)
        find_worker_process(listener).kill()
    assert "its worker died each time" in site.wait_for_job(image, "parked")["reason"]


def test_sigterm_lets_the_current_job_finish_and_be_delivered(new_site, pacs):
    site = new_site(node={"send_to": pacs.address})
    listener = site.listen(COTBOX_TEST_SECONDS="1")
    store_datasets(site.port, image := make_radiograph())
    wait_until(lambda: site.list_jobs(image) and site.list_jobs(image)[0]["state"] != "queued")
    worker = find_worker_process(listener)
    listener.terminate()
    assert listener.wait(90) == 0 and not worker.is_running()
    assert len(pacs.of(image)) == 1


def test_acknowledged_image_survives_sigkill_during_the_association(new_site, pacs):
    site = new_site(node={"send_to": pacs.address, "timeout_seconds": 5})
    listener = site.listen()
    with open_sender_association(site.port, [image := make_radiograph()]) as association:
        assert association.send_c_store(image).Status == 0
        kill_process_group(listener)
        association.abort()
    site.listen()
    wait_until(lambda: pacs.of(image))
    assert [trail["status"] for trail in site.list_trails()] == ["indeterminate"]


def test_queue_orders_by_priority_and_skips_cancelled_jobs(receiving):
    urgent = {"name": "urgent", "sender": "ER", "questions": QUESTION, "priority": 5}
    site = receiving(rules=[urgent, {"name": "rest", "questions": QUESTION}])
    routine, cancelled, emergency = (make_radiograph() for _ in range(3))
    for image, ae_title in ((routine, "WARD"), (cancelled, "ER"), (emergency, "ER")):
        store_datasets(site.port, image, ae_title=ae_title)
        site.wait_for_job(image, "queued")
    site.run("jobs", "cancel", site.wait_for_job(cancelled, "queued")["job_id"])
    site.start("worker")
    site.wait_for_job(routine, "done")
    with site.engine.connect() as connection:
        order = connection.exec_driver_sql("SELECT sender FROM audit_trails ORDER BY position").scalars().all()
    assert order == ["ER", "WARD"]


def test_job_of_a_hung_remote_worker_is_recovered_without_a_duplicate_report(receiving, postgres_url, pacs, tmp_path):
    site = receiving(node={"send_to": pacs.address, "takeover_seconds": 4}, database_url=postgres_url)

    def start_worker(host_name, seconds):
        shared_variables = {
            "COTBOX_SPOOL_DIR": str(site.config.spool_dir),
            "COTBOX_REPORTS_DIR": str(site.config.reports_dir),
        }
        host_variables = {"COTBOX_HOME": str(tmp_path / host_name), "COTBOX_TEST_SECONDS": seconds}
        return site.start("worker", "--config", site.home / "config.toml", **shared_variables, **host_variables)

    first = start_worker("first", "2")
    store_datasets(site.port, image := make_radiograph())
    site.wait_for_job(image, "running")
    first.send_signal(signal.SIGSTOP)
    # PostgreSQL would terminate the stopped worker's open transactions after 60 s.
    with site.engine.connect() as connection:
        unfinished = "datname = current_database() AND state != 'idle' AND pid != pg_backend_pid()"
        connection.exec_driver_sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {unfinished}")
    second = start_worker("second", "0")
    site.wait_for_job(image, "done")
    kill_process_group(second)
    first.send_signal(signal.SIGCONT)
    store_datasets(site.port, later := make_radiograph())
    site.wait_for_job(later, "done")
    first.terminate()
    assert first.wait(90) == 0
    assert len(site.list_trails()) == len(pacs.received) == len(list(site.config.reports_dir.glob("*/*"))) == 2


def test_idle_write_transaction_times_out_and_releases_the_lock(postgres_url, monkeypatch):
    engine = database.connect_database(postgres_url)
    monkeypatch.setattr(database, "ACQUIRE_WRITE_LOCK_SQL", database.ACQUIRE_WRITE_LOCK_SQL.replace("'60s'", "'1s'"))
    with pytest.raises(DBAPIError), database.begin_write_transaction(engine) as stalled:
        with database.begin_write_transaction(engine) as other:
            other.exec_driver_sql("CREATE TABLE went_on ()")
        stalled.exec_driver_sql("SELECT 1")
    assert inspect(engine).has_table("went_on")


def test_large_instance_is_not_buffered_in_memory(new_site):
    site = new_site(node={"quiet_seconds": 0})
    listener = site.listen("--no-worker")
    store_datasets(site.port, small := make_radiograph())
    site.wait_for_job(small, "queued")
    before = psutil.Process(listener.pid).memory_info().rss
    large = make_image(np.zeros((100, 1024, 1024), np.uint8))
    assert store_datasets(site.port, large) == [0]
    site.wait_for_job(large, "queued")
    assert read_peak_memory(listener.pid) - before < 20 << 20
