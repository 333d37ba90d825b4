"""Fault injection: studies arrive while processes are killed and the PACS and the database have outages.

COTBOX_TEST_FAULTS=STUDIES,KILLS[,SEED] sets the size; the full run is 200,50. The seed fixes the order and spacing of
the faults. Their timing relative to the node's work depends on the OS scheduler.
"""

import os
import random
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue

import psutil
import pytest

from cotbox_clinic.node.runtime.heartbeat import count_live_processes
from tests.support.dicom_factories import make_instance, make_radiograph, make_study_attributes
from tests.support.node_harness import QUESTION, is_port_open, kill_process_group, store_datasets, wait_until

STUDIES, KILLS, SEED, *_ = map(int, f"{os.environ.get('COTBOX_TEST_FAULTS', '16,4')},1".split(","))
QUESTIONS = [QUESTION, "is there a nodule?"]
SLOW_MODEL_ENVIRONMENT = {"COTBOX_TEST_SECONDS": "0.05"}


class Cluster:
    """On SQLite, one `listen` with its own worker. On PostgreSQL, a listener and two workers."""

    def __init__(self, site, postgres):
        self.site, self.postgres = site, postgres
        self.commands = [["listen", "--no-worker"], ["worker"], ["worker"]] if postgres else [["listen"]]
        self.running = [site.start(*command, **SLOW_MODEL_ENVIRONMENT) for command in self.commands]

    def restart_dead_processes(self):
        for index, process in enumerate(self.running):
            if process.poll() is not None:
                self.running[index] = self.site.start(*self.commands[index], **SLOW_MODEL_ENVIRONMENT)

    def is_up(self):
        self.restart_dead_processes()
        return is_port_open(self.site.port) and count_live_processes(self.site.engine, "worker") >= (
            2 if self.postgres else 1
        )

    def kill_random_process(self, rng):
        self.restart_dead_processes()
        process = rng.choice(self.running)
        children = psutil.Process(process.pid).children()
        if (target := rng.choice(["worker", "parent", "both"])) == "worker" and children:
            with suppress(psutil.NoSuchProcess):
                children[0].kill()
        elif target == "parent":
            process.kill()
            process.wait()
        else:
            kill_process_group(process)

    @contextmanager
    def simulate_database_outage(self):
        """Stop PostgreSQL, or hold an exclusive lock on SQLite."""
        if self.postgres:
            self.postgres.stop()
            try:
                yield
            finally:
                self.postgres.start()
        else:
            with closing(sqlite3.connect(self.site.home / "clinic.db", timeout=60)) as other:
                other.execute("BEGIN EXCLUSIVE")
                yield


def send_studies(port, pending_studies, deadline):
    """Resend each study until all its instances are acknowledged, as a modality does."""
    for study in iter(pending_studies.get, None):
        while not (is_port_open(port) and set(store_datasets(port, *study)) == {0}):
            assert time.monotonic() < deadline
            time.sleep(0.2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # From pynetdicom's threads.
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_each_acknowledged_study_is_reported_exactly_once(kind, request, new_site, pacs):
    rng, postgres = random.Random(SEED), request.getfixturevalue("postgres") if kind == "postgresql" else None
    node = {"send_to": pacs.address, "questions": QUESTIONS, "takeover_seconds": 6}
    site = new_site(node=node, **({"database_url": postgres.new_database()} if postgres else {}))
    cluster, pending_studies = Cluster(site, postgres), SimpleQueue()
    studies = [
        [make_radiograph(**each), make_instance(**each)][: rng.randint(1, 2)]
        for each in (make_study_attributes() for _ in range(STUDIES))
    ]
    outages = {name: set(rng.sample(range(KILLS), max(1, KILLS // 8))) for name in ("pacs", "database")}
    observed_states = Counter()

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send_studies, site.port, pending_studies, time.monotonic() + 180 + 60 * KILLS)
        try:
            for round_index in range(KILLS):
                # In 80% of the rounds, wait for the node to be up. The others may hit a process during startup.
                if rng.random() < 0.8:
                    wait_until(lambda: cluster.is_up() and not site.list_jobs(state="queued"), 120)
                if round_index in outages["pacs"]:
                    pacs.stop()
                for study in studies[round_index::KILLS]:
                    pending_studies.put(study)
                time.sleep(rng.uniform(0, 2))
                observed_states.update({job["state"] for job in site.list_jobs()})
                cluster.kill_random_process(rng)
                if round_index in outages["database"]:
                    with cluster.simulate_database_outage():
                        time.sleep(rng.uniform(0.5, 3))
                cluster.restart_dead_processes()
                if round_index in outages["pacs"]:
                    time.sleep(rng.uniform(0.5, 3))
                    pacs.start()
        finally:
            pending_studies.put(None)
        wait_until(lambda: cluster.is_up() and sending.done(), 180)
        sending.result()

    wait_until(lambda: cluster.is_up() and len(site.list_jobs(state="done")) >= STUDIES, 180)
    assert len(site.list_jobs()) == STUDIES
    for image, *_ in studies:
        (report_uid,) = {each.SOPInstanceUID for each in pacs.of(image)}
        assert all(copy == pacs.of(image)[0] for copy in pacs.of(image))
        trails = [trail for trail in site.list_trails(image) if trail["status"] != "failed"]
        assert [(trail["question"], trail["report"]["sop_instance_uid"]) for trail in trails] == [
            (question, report_uid) for question in QUESTIONS
        ]
    assert len(list(site.config.reports_dir.glob("*/SR-*"))) == len(site.list_events("delivery")) == STUDIES
    site.run("audit", "verify")
    max_attempts = max(job["attempts"] for job in site.list_jobs())
    duplicate_count = len(pacs.received) - STUDIES
    print(f"States at a kill: {dict(observed_states)}; duplicates: {duplicate_count}; max attempts: {max_attempts}")
