"""`demo`, `init`, `doctor` and `backup`, and the startup errors of `listen`."""

import re
import shutil
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from PIL import Image
from pydicom import dcmread

from cotbox_clinic.config import load_config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.ingest.routing import CHEST_RULE, compile_routes
from cotbox_clinic.node.jobs.queue import load_models
from cotbox_clinic.node.server import run_listener
from tests.support.dicom_factories import make_radiograph
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import (
    NodeHarness,
    Pacs,
    allocate_port,
    kill_process_group,
    open_sender_association,
    store_datasets,
    wait_until,
)
from tests.support.prerequisites import require_executable


def test_demo_prints_report_picture_and_trail_without_using_the_users_home(new_site, tmp_path):
    site = new_site()
    output = site.run("demo", "--out", tmp_path / "demo", COTBOX_DATABASE_URL=site.config.database_url)
    fields = dict(re.findall(r"^\s*(Picture|Report|Tracking Identifier|Answer): (.*)", output, re.MULTILINE))
    assert dcmread(fields["Report"]).Modality == "SR" and fields["Answer"] == "yes"
    assert re.search(rf"Trail +{fields['Tracking Identifier']}", output)
    with Image.open(fields["Picture"]) as picture:
        assert picture.width >= 484
    assert not site.list_trails()
    assert "not empty" in site.run("demo", "--out", tmp_path / "demo", status=2)


def test_init_writes_valid_defaults_and_examples(new_site, home):
    site = new_site()
    before = (home / "config.toml").read_text()
    assert "exists already" in site.run("init", status=1)
    assert (home / "config.toml").read_text() == before

    (file := home / "config.toml").unlink()
    defaults = load_config()
    site.run("init")
    assert load_config() == defaults.model_copy(update={"rules": (CHEST_RULE,)})
    file.write_text(re.sub(r"(?m)^# ", "", file.read_text()))
    assert [route.plan.priority for route in compile_routes(load_config())] == [0, 10]


def test_doctor_runs_every_check_and_prints_each_remedy(new_site, pacs):
    peers = {"good": {"address": pacs.address}, "gone": {"address": f"GONE@127.0.0.1:{allocate_port()}"}}
    node = {"min_free_mb": 10**12, "host": "192.0.2.1", "tls": {"certificate": "absent.pem"}}
    output = new_site(node=node, peers=peers).run("doctor", status=1)
    for line in (
        "ok    database",
        "FAIL  spool: .*Make room",
        "FAIL  port: .*--allow",
        "FAIL  certificate: .*absent.pem: No such file",
        "ok    peer good: .*C-ECHO",
        "FAIL  peer gone: .*refused; check its address",
        "ok    model",
    ):
        assert re.search(line, output), output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--host", "192.0.2.1"], 2, "needs a list of senders"),
        (["--send-to", "PACS:104"], 2, "neither AE@HOST:PORT nor a peer"),
        (["--question", " "], 2, "question is empty"),
    ],
)
def test_listen_reports_a_usage_error_in_one_line(new_site, arguments, status, message):
    (line,) = new_site().run("listen", *arguments, status=status).splitlines()
    assert message in line


def test_listen_names_a_port_that_is_in_use(new_site):
    site = new_site()
    with socket.create_server(("127.0.0.1", site.port)):
        (line,) = site.run("listen", status=1).splitlines()
    assert f"port {site.port}: Address already in use" in line


def test_listen_exits_with_the_cause_when_the_model_cannot_load(new_site, monkeypatch):
    monkeypatch.setattr("tests.support.node_harness.PROGRAM", [sys.executable, "-m", "cotbox_clinic"])
    last = new_site().run("listen", "--model", "nonesuch", status=1, HF_HUB_OFFLINE="1").splitlines()[-1]
    assert last.startswith("Error:") and "nonesuch" in last


def test_load_models_accepts_an_uncalibrated_model_only_by_name(monkeypatch):
    loading = SimpleNamespace(load_predictor=lambda settings: FakePredictor(calibrated=False))
    monkeypatch.setitem(sys.modules, "cotbox_clinic.models.loading", loading)
    with pytest.raises(ClinicError, match="not calibrated"):
        load_models(load_config())
    assert not load_models(load_config(model={"name": "any"}))(None).identity.calibrated


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_backup_of_a_running_node_restores_trails_and_pending_jobs(kind, request, home, tmp_path, stack):
    pacs, backup = Pacs(), tmp_path / "backup"
    postgres = request.getfixturevalue("postgres") if kind == "postgresql" else None
    settings = {"database_url": postgres.new_database()} if postgres else {}
    undelivered, queued, arriving = images = [make_radiograph() for _ in range(3)]
    with (
        NodeHarness(home, {"send_to": pacs.address}, **settings) as site,
        run_listener(site.config, threading.Event(), False),
    ):
        worker = site.start("worker")
        store_datasets(site.port, undelivered)
        site.wait_for_job(undelivered, "delivering")
        kill_process_group(worker)
        store_datasets(site.port, queued)
        site.wait_for_job(queued, "queued")
        with open_sender_association(site.port, images) as association:
            association.send_c_store(arriving)
            site.run("backup", backup)
        assert "exists already" in site.run("backup", backup, status=2)
    shutil.rmtree(home)

    shutil.copytree(backup, home)
    if postgres:
        settings = {"database_url": postgres.new_database()}
        restore = ["--no-owner", "--exit-on-error", "--dbname", settings["database_url"], home / "database.dump"]
        subprocess.run([require_executable("pg_restore"), *restore], check=True)
    stack.enter_context(pacs)
    site = stack.enter_context(NodeHarness(home, {"send_to": pacs.address}, **settings))
    site.listen()
    wait_until(lambda: len(site.list_jobs(state="done")) == 3)
    assert [len(pacs.of(image)) for image in images] == [len(site.list_trails(image)) for image in images] == [1, 1, 1]
    site.run("audit", "verify")
