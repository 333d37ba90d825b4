"""Each inbound and outbound transport, with Orthanc as the PACS."""

import pytest
from pydicom import dcmread, uid

from cotbox_clinic.node.ingest.spool import Spool
from cotbox_clinic.node.network import query_retrieve
from cotbox_clinic.node.runtime.heartbeat import register_process
from tests.node.orthanc import Orthanc
from tests.support.dicom_factories import make_radiograph, make_study_attributes
from tests.support.node_harness import QUESTION, NodeHarness, wait_until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with NodeHarness(tmp_path_factory.mktemp("home"), rules=[]) as site:
        yield site


@pytest.fixture(scope="module")
def orthanc(site):
    with Orthanc(site.home / "orthanc", site.port) as orthanc:
        site.settings["peers"] = {
            "get": {"address": orthanc.address},
            "move": {"address": orthanc.address, "retrieve": "move"},
            "web": {"url": orthanc.url},
        }
        site.settings["rules"] = [
            {"name": "by STOW-RS", "match": {"StudyDescription": "web"}, "questions": QUESTION, "send_to": "web"},
            {"name": "by C-STORE", "questions": QUESTION, "send_to": "get"},
        ]
        site.save()
        site.listen()
        yield orthanc


@pytest.mark.parametrize("transport", ["store", "web"])
def test_report_is_stored_in_the_study_that_orthanc_sent(site, orthanc, transport):
    study = orthanc.upload_dataset(
        image := make_radiograph(
            StudyDescription=transport, PatientName="Müller^Jörg", SpecificCharacterSet="ISO_IR 100"
        )
    )
    orthanc.send_request("POST", "/modalities/cotbox/store", data=study)
    (report,) = wait_until(lambda: orthanc.list_reports(study))
    assert report == dcmread(site.wait_for_job(image, "done")["report"])
    assert report.PatientName == "Müller^Jörg"

    log_count = site.log.count("received before")
    orthanc.send_request("POST", "/modalities/cotbox/store", data=study)  # Now with the report in it.
    wait_until(lambda: site.log.count("received before") == site.log.count("came back") == log_count + 1)
    assert len(site.list_jobs(image)) == 1


@pytest.mark.parametrize("peer", ["get", "move", "web"])
def test_fetch_retrieves_by_accession_number_and_by_study_uid(site, orthanc, peer):
    shared = make_study_attributes(AccessionNumber=f"A-{peer}")
    frontal = make_radiograph(patch=(10, 20, 22, 28), **shared)
    frontal.compress(uid.JPEG2000Lossless)
    study, _ = orthanc.upload_dataset(frontal), orthanc.upload_dataset(make_radiograph(ViewPosition="LL", **shared))
    other_study = orthanc.upload_dataset(other := make_radiograph())
    selectors = "--accession", f" A-{peer} ", "--study", other.StudyInstanceUID
    output = site.run("fetch", "--from", peer, *selectors)
    assert "Fetched 2 object(s)" in output and "Fetched 1 object(s)" in output
    wait_until(lambda: orthanc.list_reports(study) and orthanc.list_reports(other_study))
    (trail,) = site.list_trails(frontal)
    assert trail["box"] == [10, 20, 22, 28]
    assert trail["image"]["rendering"]["transfer_syntax"] == uid.JPEG2000Lossless
    assert trail["requester"]["via"] == ("listen" if peer == "move" else "fetch")


def test_c_get_works_without_sop_classes_in_study(site, orthanc):
    study = orthanc.upload_dataset(image := make_radiograph())
    study_match = query_retrieve.StudyMatch(image.StudyInstanceUID, ())
    with register_process(site.engine, site.config, "fetch") as process:
        assert (
            query_retrieve.retrieve_study(
                Spool(site.config, site.engine, process), site.config.get_peer("get"), study_match, "test"
            )
            == 1
        )
    wait_until(lambda: orthanc.list_reports(study))


@pytest.mark.parametrize("class_count", [1, 2, 5, 24, 63])
def test_c_get_offers_every_syntax_within_the_limit_on_contexts(class_count):
    contexts = list(query_retrieve.build_storage_contexts([f"1.2.{n}" for n in range(class_count)]))
    offered = [syntax for each in contexts if each.abstract_syntax == "1.2.0" for syntax in each.transfer_syntax]
    assert len(contexts) < 128 and offered == [*query_retrieve.UNCOMPRESSED_SYNTAXES, *query_retrieve.OTHER_SYNTAXES]


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "message"),
    [
        ("--from web --accession NONE", {}, 1, "Cannot fetch NONE from web: it has no such study"),
        ("--from get --accession A001", {"COTBOX_NODE__AE_TITLE": "STRANGER"}, 1, "the AE title STRANGER"),
        ("--from get --accession A*", {}, 2, "no wildcard"),
        ("--accession A001", {}, 2, "get, move, web"),
    ],
)
def test_fetch_failure_names_the_cause(site, orthanc, arguments, variables, status, message):
    assert message in site.run("fetch", *arguments.split(), status=status, **variables)


def test_doctor_checks_each_peer_while_the_node_runs(site, orthanc):
    output = site.run("doctor")
    assert all(text in output for text in ("answers C-ECHO", "answers QIDO-RS", "`listen` is running", "patch-finder"))
