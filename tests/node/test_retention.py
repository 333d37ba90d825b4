"""Purging studies that have no report yet."""

import pytest
from pydicom import dcmread

from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.ingest.retention import purge_studies
from cotbox_clinic.node.jobs import runner
from cotbox_clinic.node.tables import jobs
from tests.support.dicom_factories import make_radiograph, write_ct_series
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import store_datasets, wait_until


def purge_patient(site, patient_id):
    purge_studies(site.engine, site.config, set(), set(), patient_id)


@pytest.mark.parametrize("purge_time", ["before reading", "while screening"])
def test_purge_of_a_running_job_leaves_no_trail_of_the_patient(receiving, tmp_path, monkeypatch, purge_time):
    site = receiving()
    slices = [dcmread(path) for path in write_ct_series(tmp_path, slices=3, PatientID="GONE")]
    store_datasets(site.port, *slices)
    job = site.wait_for_job(slices[0], "queued")
    with begin_write_transaction(site.engine) as connection:
        connection.execute(jobs.update().values(workflow="ours"))
    read_study, screened_questions = runner._load_study, []

    def read_after_purge(paths):
        purge_patient(site, "GONE")
        return read_study(paths)

    class PurgingPredictor(FakePredictor):
        def predict_baseline(self, view, question):
            screened_questions.append(question)
            if len(screened_questions) == len(slices):  # The key frame is then read again.
                purge_patient(site, "GONE")
            return super().predict_baseline(view, question)

    if purge_time == "before reading":
        monkeypatch.setattr(runner, "_load_study", read_after_purge)
    runner.JobRunner(site.config, site.engine, job["job_id"], "ours").run_job(lambda name: PurgingPredictor())
    assert (site.list_jobs(), site.list_spooled_files(), site.list_trails()) == ([], [], [])


def test_purge_includes_the_study_instances_without_a_patient_id(receiving):
    site = receiving()
    named = make_radiograph(PatientID="GONE")
    unnamed, other = (make_radiograph(PatientID=each, StudyInstanceUID=named.StudyInstanceUID) for each in ("", "KEPT"))
    store_datasets(site.port, named, unnamed, other, other_study := make_radiograph(PatientID=""))
    wait_until(lambda: len(site.list_jobs()) == 4)
    purge_patient(site, "GONE")
    assert {dcmread(path).SOPInstanceUID for path in site.list_spooled_files()} == {
        other.SOPInstanceUID,
        other_study.SOPInstanceUID,
    }
    assert len(site.list_jobs()) == 2


def test_purge_matches_a_patient_id_with_a_backslash(receiving):
    site = receiving()
    store_datasets(site.port, image := make_radiograph(PatientID="WARD\\7", AccessionNumber="A\\1"))
    job = site.wait_for_job(image, "queued")
    purge_patient(site, "WARD\\7")
    assert (site.list_jobs(), site.list_spooled_files()) == ([], [])
    assert job["accession_number"] == "A\\1"


@pytest.mark.parametrize("option", ["--trail", "--older-than"])
def test_purge_by_trail_or_age_deletes_a_parked_job(receiving, option):
    site = receiving()
    for name, age in (("GONE", 2 * 86400), ("KEPT", 0)):
        image = make_radiograph(PatientID=name)
        image.PixelData = image.PixelData[:1000]
        store_datasets(site.port, image)
        job = site.wait_for_job(image, "queued")["job_id"]
        with begin_write_transaction(site.engine) as connection:
            ours = jobs.update().where(jobs.c.id == job)
            connection.execute(ours.values(workflow=job, created_at=jobs.c.created_at - age))
        runner.JobRunner(site.config, site.engine, job, job).run_job(lambda name: FakePredictor())
    assert len(site.list_jobs(state="parked")) == 2

    site.run("audit", "purge", option, site.list_trails()[0]["trail_id"] if option == "--trail" else "1d", "--yes")
    assert [dcmread(path).PatientID for path in site.list_spooled_files()] == ["KEPT"]
    assert [each["job_id"] for each in site.list_jobs()] == [job]
    with site.engine.connect() as connection:
        assert "GONE" not in str(connection.exec_driver_sql("SELECT * FROM node_arrivals").all())
