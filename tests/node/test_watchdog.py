"""Workers that are alive while their job is stalled."""

from unittest.mock import Mock

from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.jobs.runner import JobRunner
from cotbox_clinic.node.runtime import watchdog
from cotbox_clinic.node.runtime.heartbeat import register_process
from cotbox_clinic.node.runtime.metrics import MetricsCollector
from cotbox_clinic.node.tables import jobs
from tests.support.dicom_factories import make_radiograph
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import store_datasets, wait_until


def test_stalled_worker_prints_stacks_and_is_replaced_without_a_duplicate_report(new_site, pacs, tmp_path):
    site = new_site(node={"send_to": pacs.address, "stall_seconds": 12, "takeover_seconds": 8})
    (hang_marker := tmp_path / "hang").touch()
    site.listen(COTBOX_TEST_HANG=str(hang_marker))
    store_datasets(site.port, image := make_radiograph())
    wait_until(lambda: not hang_marker.exists())
    job = site.wait_for_job(image, "done")
    assert job["attempts"] > 1 and len(site.list_trails()) == len(pacs.received) == 1
    assert f"job {job['job_id']:.8} makes no progress" in site.log and " in predict_answer" in site.log


def test_stalled_worker_appears_in_health_metrics_doctor_and_jobs(receiving):
    site = receiving()
    collector, line = MetricsCollector(site.config, site.engine), "makes no progress with job 3f9a1c2e"
    with register_process(site.engine, site.config, "worker", lambda: "3f9a1c2e" * 4) as worker:
        assert collector.list_problems() == [f"{worker} {line}"]
        gauges = {each.name: each.samples[0].value for each in collector.collect() if each.samples}
        assert (gauges["cotbox_workers_stuck"], gauges["cotbox_healthy"]) == (1, 0)
        assert f"FAIL  workers: {worker} {line}" in site.run("doctor", "--no-worker", status=1)
        assert line in site.run("jobs", "list")
    assert collector.list_problems() == []


def test_watchdog_ignores_a_progressing_job_and_an_idle_worker(receiving, monkeypatch):
    clock, timer, job_watchdog, stalled_job_ids = Mock(), Mock(), watchdog.Watchdog(100), []
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(watchdog, "faulthandler", timer)
    clock.monotonic.return_value = 0

    def advance_clock(seconds):
        clock.monotonic.return_value += seconds
        return job_watchdog.get_stalled_job_id()

    site = receiving()
    store_datasets(site.port, image := make_radiograph())
    job = site.wait_for_job(image, "queued")["job_id"]
    with begin_write_transaction(site.engine) as connection:
        connection.execute(jobs.update().values(workflow=job))
    with job_watchdog.monitor_job(job) as reset_timer:

        def report_slow_step(*step):
            stalled_job_ids.append(advance_clock(20))
            reset_timer(*step)

        JobRunner(site.config, site.engine, job, job).run_job(lambda name: FakePredictor(), report_slow_step)
        assert stalled_job_ids == [None] * 4 and timer.dump_traceback_later.call_count == 5
        assert advance_clock(30) == job
    assert advance_clock(1000) is None and timer.method_calls[-1][0] == "cancel_dump_traceback_later"
