"""A home directory that release 0.1.0 wrote, on each database. Never regenerate the archives.

The release ran with the fake model on synthetic radiographs, and was killed after it had written `backup` and
`checkpoints.jsonl`. `expected.json` is what it then printed. Each study's Patient ID names its state: verified,
withdrawn, held, purged, skipped, running, queued, and arriving (acknowledged on an association that was still open).
The destination `archive` holds for review, and `offline` was unreachable throughout.
"""

import fcntl
import json
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest
from pydicom import dcmread
from sqlalchemy import text

from cotbox_clinic.audit import load_trail
from cotbox_clinic.audit.images import load_trail_image
from cotbox_clinic.reports.artifacts import read_report
from cotbox_clinic.web.auth.accounts import verify_password
from tests.audit.conftest import cli, real_cli  # noqa: F401 (fixtures)
from tests.support.dicom_factories import make_radiograph
from tests.support.node_harness import NodeHarness, store_datasets, wait_until
from tests.support.prerequisites import require_executable

# Hashed rows store absolute report paths, so each archive is opened at the path where it was written.
ROOT = Path("/tmp/cotbox-0.1.0")


@pytest.fixture(params=["sqlite", "postgresql"])
def open_home(request, tmp_path, monkeypatch):
    """Return a function that opens the archive's `home`, or restores its `backup` as the manual describes."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    sites = []

    def open_directory(name):
        home = ROOT / "home"
        if name == "backup":
            shutil.rmtree(home)
            shutil.copytree(ROOT / "backup", home)
        settings = tomllib.loads((home / "config.toml").read_text())
        del settings["node"]["port"]
        if request.param == "postgresql":
            url = settings["database_url"] = request.getfixturevalue("postgres_url")
            options = "--no-owner", "--exit-on-error", "--dbname", url
            subprocess.run([require_executable("pg_restore"), *options, home / "database.dump"], check=True)
        monkeypatch.setenv("COTBOX_HOME", str(home))
        sites.append(NodeHarness(home, **settings))
        return sites[-1]

    with Path(f"{ROOT}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        ROOT.unlink(missing_ok=True)
        ROOT.symlink_to(tmp_path / "released")
        yield open_directory
        for site in sites:
            site.__exit__()
            print(site.log)
        ROOT.unlink()


def assert_contains(actual, expected, path):
    """Assert equality, except that a dictionary in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


def read_delivered_reports(directory):
    return [dcmread(path) for path in (ROOT / directory).glob("SR-*.dcm")]


def get_patient_ids(directory):
    return sorted(report.PatientID for report in read_delivered_reports(directory))


@pytest.mark.parametrize("directory", ["home", "backup"])
def test_stored_data_reads_as_it_did_in_the_release(open_home, cli, directory):  # noqa: F811
    site, expected = open_home(directory), json.loads((ROOT / "expected.json").read_text())
    assert cli("audit", "verify", "--checkpoint", ROOT / "checkpoints.jsonl").status == 0
    for command, lines in expected["commands"].items():
        assert_contains([json.loads(line) for line in cli(*command.split(), "--json").out.splitlines()], lines, command)
    assert_contains(site.list_trails(), expected["trails"], "trails")
    with site.engine.connect() as connection:
        for view, rows in expected["views"].items():
            selected = connection.execute(text(f"SELECT {', '.join(rows[0])} FROM {view}")).mappings()
            actual = [json.dumps(dict(row), default=str) for row in selected]
            assert sorted(actual) == sorted(map(json.dumps, rows)), view
        assert verify_password("correct horse", connection.scalar(text("SELECT password_hash FROM review_accounts")))
        trail_ids = [trail["trail_id"] for trail in expected["trails"] if not trail["purged"]]
        assert len(trail_ids) == 6
        for trail_id in trail_ids:
            trail = load_trail(connection, trail_id)
            assert read_report(trail.report).PatientID == trail.subject.patient_id
            assert load_trail_image(connection, trail_id).size == (32, 32)
            assert cli("audit", "show", trail_id).status == 0


def test_unfinished_jobs_and_deliveries_resume_exactly_once(open_home, cli):  # noqa: F811
    site = open_home("home")
    (ROOT / "offline").unlink()
    site.listen()
    wait_until(lambda: len(get_patient_ids("offline/reports")) >= 6)

    # The marker's job is queued after any job that the repeated instances could cause.
    repeats = [dcmread(ROOT / f"images/{name}.dcm") for name in ("held", "verified")]
    assert store_datasets(site.port, *repeats) + store_datasets(site.port, make_radiograph(PatientID="marker")) == [
        0,
        0,
        0,
    ]
    wait_until(lambda: "marker" in get_patient_ids("offline/reports") and not site.list_jobs(state="delivering"))

    assert [len(site.list_jobs(image)) for image in repeats] == [1, 1]
    assert get_patient_ids("pacs") == ["arriving", "marker", "queued", "running"]
    assert get_patient_ids("archive") == [], "no held delivery is released without a review"
    assert get_patient_ids("offline/reports") == sorted([*get_patient_ids("pacs"), "held", "verified", "withdrawn"])
    assert [job["state"] for job in site.list_jobs(repeats[0])] == ["held"]
    follow_up_uids = {event["details"]["report_uid"] for event in site.list_events("report")}
    assert len(follow_up_uids & {report.SOPInstanceUID for report in read_delivered_reports("offline/reports")}) == 2

    assert cli("audit", "purge", "--patient", "held", "--yes").status == 0
    assert "held" not in {dcmread(path).PatientID for path in (ROOT / "home").rglob("*.dcm")}
    assert cli("audit", "verify", "--checkpoint", ROOT / "checkpoints.jsonl").status == 0
