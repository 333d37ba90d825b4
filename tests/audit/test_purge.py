import itertools
import json
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pydicom import dcmread
from pynetdicom import evt
from pynetdicom.pdu import P_DATA_TF
from sqlalchemy import func, select

from cotbox_clinic.audit import purge, tables
from cotbox_clinic.audit.chain import append
from cotbox_clinic.audit.images import load_image_png, load_trail_image
from cotbox_clinic.audit.query.search import resolve_trail
from cotbox_clinic.audit.verdicts import Verdict, record_verdict
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.reports.artifacts import publish_report, stage_report
from tests.audit.factories import add_trail
from tests.reports.factories import make_report
from tests.support import dicom_factories
from tests.support.node_harness import NodeHarness, Pacs, kill_process_group, store_datasets, wait_until


def read_stored_bytes(engine, home):
    """Return all file names and contents, including free pages but not PostgreSQL's write-ahead log."""
    if engine.dialect.name == "sqlite":
        file = Path(engine.url.database)
        files = list(file.parent.glob(f"{file.name}*"))
    else:
        with engine.connect() as connection:
            connection.exec_driver_sql("CHECKPOINT")
            directory_query = "SELECT current_setting('data_directory') || '/base/' || oid FROM pg_database"
            files = list(
                Path(
                    connection.exec_driver_sql(f"{directory_query} WHERE datname = current_database()").scalar()
                ).iterdir()
            )
    return b"".join(bytes(file) + file.read_bytes() for file in (*files, *home.rglob("*")) if file.is_file())


def ask_about_patient(cli, directory, patient, *questions):
    attributes = {"PatientID": f"id-{patient}", "PatientName": f"name{patient}^x", "AccessionNumber": f"acc-{patient}"}
    dataset = dicom_factories.make_radiograph(patch=(10, 20, 30, 40), **attributes)
    result = cli(
        "ask",
        dicom_factories.save_dataset(dataset, directory / f"file-{patient}.dcm"),
        *questions,
        "--json",
        "--key-image",
    )
    assert result.status == 0, result.err
    return dataset, [json.loads(line) for line in result.out.splitlines()]


@pytest.mark.parametrize("option", ["--patient", "--study", "--trail"])
def test_purge_erases_all_identifiers_and_keeps_the_chain_valid(engine, cli, home, tmp_path, option):
    dataset, results = ask_about_patient(cli, tmp_path, "zzgone", "Is there effusion?", "Is there a mass?")
    _, (kept,) = ask_about_patient(cli, tmp_path, "zzkept", "Is there effusion?")
    with begin_write_transaction(engine) as connection:
        trail = resolve_trail(connection, results[1]["trail_id"])
        record_verdict(connection, trail, "qa", Verdict("agree"), "zzgone had surgery")
        salt = connection.scalar(select(tables.subjects.c.salt).order_by("position"))
    cli("audit", "checkpoint", "--out", tmp_path / "checkpoint")
    private = [text.encode() for text in ("zzgone", dataset.StudyInstanceUID, dataset.SOPInstanceUID, salt)]
    before = read_stored_bytes(engine, home)
    assert all(text in before for text in private)

    selector = {"--patient": "id-zzgone", "--study": dataset.StudyInstanceUID, "--trail": results[0]["trail_id"]}[
        option
    ]
    assert json.loads(cli("audit", "purge", option, selector, "--yes", "--json").out)["trails"] == 2

    remaining = read_stored_bytes(engine, home)
    assert not [text for text in private if text in remaining]
    assert b"zzkept" in remaining and Path(kept["report"]).exists()
    assert not list(home.rglob(f"{Path(results[0]['report']).stem}*"))
    assert cli("audit", "verify", "--checkpoint", tmp_path / "checkpoint").status == 0
    with engine.connect() as connection:
        # The two patients' images are identical, and only one may be deleted.
        assert connection.scalar(select(func.count()).select_from(tables.views)) == 1
        assert load_image_png(connection, results[0]["trail_id"]) is None
        assert load_trail_image(connection, kept["trail_id"])
        assert connection.exec_driver_sql("SELECT count(*) FROM qa_events WHERE kind = 'purge'").scalar() == 1
    line = json.loads(cli("audit", "list", "--json", "--verdict", "agree").out)
    assert (line["purged"], line["patient_id"], line["answer"]) == (True, None, "yes")
    assert "Purged" in cli("audit", "show", line["trail_id"]).out


@pytest.mark.parametrize("selector", [("--patient", "id-zzgone"), ("--older-than", "0d")])
def test_purge_erases_a_study_that_the_node_received(engine, database_url, cli, home, selector):
    image = dicom_factories.make_radiograph(PatientID="id-zzgone", PatientName="zzgone^x", AccessionNumber="acc-zzgone")
    with Pacs() as pacs, NodeHarness(home, {"send_to": pacs.address}, database_url=database_url) as site:
        site.listen()
        assert store_datasets(site.port, image) == [0]
        wait_until(lambda: site.list_events("delivery"))
        assert "of 1 trail" in cli("audit", "purge", *selector, "--yes").out
    remaining = read_stored_bytes(engine, home)
    assert not [text for text in ("zzgone", image.StudyInstanceUID, image.SOPInstanceUID) if text.encode() in remaining]
    assert cli("audit", "verify").status == 0


def test_purge_by_age_runs_in_batches(engine, cli, monkeypatch):
    class PastDatetime(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.now(UTC) - timedelta(days=100)

    with monkeypatch.context() as patch:
        patch.setattr(append, "datetime", PastDatetime)
        for _ in range(5):
            add_trail(engine, report=None)
    recent = add_trail(engine, report=None)
    monkeypatch.setattr(purge, "BATCH_SIZE", 2)
    assert "of 0 trail" in cli("audit", "purge", "--older-than", "1y", "--yes").out
    assert "of 5 trail" in cli("audit", "purge", "--older-than", "90 days", "--yes", "--no-rewrite").out
    assert json.loads(cli("audit", "list", "--json", "--patient", "P1").out)["trail_id"] == recent.trail_id
    assert cli("audit", "verify").status == 0
    with engine.connect() as connection:
        assert load_trail_image(connection, recent.trail_id)  # Shared with the five purged trails.


def test_purge_requires_an_exact_selector_and_confirmation(engine, cli):
    add_trail(engine, patient="Ab1", report=None)
    assert "Would erase the identifiers and images of 1 " in cli("audit", "purge", "--patient", "Ab1", "--dry-run").out
    assert "Add --yes" in cli("audit", "purge", "--patient", "Ab1").err
    assert "Did you mean Ab1?" in cli("audit", "purge", "--patient", "AB1", "--yes").err
    assert "exactly one" in cli("audit", "purge", "--patient", "", "--yes").err
    assert "exactly one" in cli("audit", "purge", "--patient", "Ab1", "--older-than", "1y", "--yes").err
    assert "not an age" in cli("audit", "purge", "--older-than", "90", "--yes").err
    assert not json.loads(cli("audit", "list", "--json").out)["purged"]


def test_interrupted_purge_completes_when_repeated(engine, cli, home, tmp_path, monkeypatch):
    ask_about_patient(cli, tmp_path, "zzgone", "Is there effusion?")

    def raise_read_only(*_, **__):
        raise OSError("Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", raise_read_only)
        assert cli("audit", "purge", "--patient", "id-zzgone", "--yes").status == 1
    assert cli("audit", "purge", "--patient", "id-zzgone", "--yes").status == 0
    assert b"zzgone" not in read_stored_bytes(engine, home)


@pytest.mark.parametrize("option", ["--patient", "--study", "--older-than"])
def test_purge_erases_staged_reports(cli, home, option):
    purged, kept = (
        dicom_factories.make_radiograph(PatientID=name, PatientName=f"{name}^x") for name in ("zzgone", "zzkept")
    )
    directory, old_times = home / "reports" / "2026-01-01", (time.time() - 2 * 86400,) * 2
    stage_report(make_report(purged), directory, "SR-2.25.1")
    (complete,) = directory.iterdir()
    truncated = directory / ".SR-2.25.2-0.part"
    truncated.write_bytes(b"".join(complete.read_bytes().partition(b"zzgone^x")[:2]))
    for file in (complete, truncated):
        os.utime(file, old_times)
    staged = stage_report(make_report(kept), directory, "SR-2.25.3")
    (empty_partial := directory / ".SR-2.25.4-0.part").touch()

    selector = {"--patient": "zzgone", "--study": purged.StudyInstanceUID, "--older-than": "1d"}[option]
    assert cli("audit", "purge", option, selector, "--yes").status == 0
    assert {publish_report(staged), empty_partial} == set(directory.iterdir())


@pytest.mark.parametrize("option", ["--patient", "--study", "--trail", "--older-than"])
def test_partial_files_of_a_recent_crash_are_erased(cli, home, tmp_path, option):
    incoming, destination = home / "spool/incoming", home / "destination"
    incoming.mkdir(parents=True)
    (home / "config.toml").write_text('[peers.research]\nfolder = "destination"')
    purged, (result,) = ask_about_patient(cli, tmp_path, "zzgone", "Is there effusion?")
    kept, _ = ask_about_patient(cli, tmp_path, "zzkept", "Is there effusion?")
    for file in Path(result["report"]).parent.glob(f"{Path(result['report']).stem}*.dcm"):
        dataset = dcmread(file)
        stage_report(dataset, destination, f"{dataset.Modality}-{dataset.SOPInstanceUID}")
    for index, source in enumerate([tmp_path / "file-zzgone.dcm", Path(result["report"])]):
        content = source.read_bytes()
        for length in (content.index(b"acc-zzgone") + 10, content.index(b"id-zzgone") + 6, len(content) - 100):
            path = home / f"reports/.SR-2.25.{length}-{'0' * 16}.part" if index else incoming / str(length)
            path.write_bytes(content[:length])
    (other_transfer := incoming / "other").write_bytes((tmp_path / "file-zzkept.dcm").read_bytes()[:-100])
    other_report = stage_report(make_report(kept), destination)

    selector = {"--patient": purged.PatientID, "--study": purged.StudyInstanceUID, "--trail": result["trail_id"]}
    assert cli("audit", "purge", option, selector.get(option, "0d"), "--yes").status == 0
    assert [path for path in home.rglob("*") if path.is_file() and b"zzgone" in path.read_bytes()] == []
    assert other_transfer.exists() == publish_report(other_report).exists() == (option != "--older-than")


def test_transfer_that_a_kill_interrupts_is_erased(cli, home):
    image = dicom_factories.make_radiograph(1024, 1024, PatientID="zzgone")
    sent_pdus = itertools.count()

    def kill_listener(event):
        if isinstance(event.pdu, P_DATA_TF) and next(sent_pdus) == 1:  # The first PDU of the data set.
            wait_until(lambda: any(path.stat().st_size for path in (home / "spool/incoming").iterdir()))
            kill_process_group(listener)

    with NodeHarness(home) as site:
        listener = site.listen("--no-worker")
        assert store_datasets(site.port, image, evt_handlers=[(evt.EVT_PDU_SENT, kill_listener)]) == [None]
        assert b"zzgone" in next((home / "spool/incoming").iterdir()).read_bytes()
        assert cli("audit", "purge", "--patient", "zzgone", "--yes").status == 0
        assert b"zzgone" not in read_stored_bytes(site.engine, home)
