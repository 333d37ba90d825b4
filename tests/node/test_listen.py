"""End-to-end tests of studies sent to one running node."""

import subprocess
from copy import deepcopy

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from pydicom import dcmread, uid

from tests.node.driver import issue_follow_up
from tests.support.dicom_factories import (
    make_instance,
    make_radiograph,
    make_study_attributes,
    set_attributes,
    write_ct_series,
)
from tests.support.node_harness import (
    QUESTION,
    NodeHarness,
    Pacs,
    allocate_port,
    run_server,
    store_datasets,
    wait_until,
)
from tests.support.prerequisites import require_executable

PATCH = (10, 20, 22, 28)


@pytest.fixture(scope="module")
def peers():
    with Pacs() as pacs, Pacs() as viewer, Pacs() as reviewed:
        yield {"pacs": pacs, "viewer": viewer, "reviewed": reviewed}


@pytest.fixture(scope="module")
def site(peers, tmp_path_factory):
    home, dcmtk_port = tmp_path_factory.mktemp("home"), allocate_port()
    tables = {
        "pacs": {"address": peers["pacs"].address},
        "viewer": {"address": peers["viewer"].address, "also_send": ["presentation_state", "key_image"]},
        "reviewed": {"address": peers["reviewed"].address, "hold_for_review": True},
        "dcmtk": {"address": f"STORESCP@127.0.0.1:{dcmtk_port}"},
        "folder": {"folder": str(home / "out")},
    }
    rules = [
        {"name": name, "sender": name, "questions": QUESTION, "send_to": send_to}
        for name, send_to in [
            ("DCMSEND", ["dcmtk"]),
            ("ALL", ["pacs", "viewer", "folder"]),
            ("QA", ["pacs", "reviewed"]),
        ]
    ] + [
        {"name": "ct", "match": {"Modality": "CT"}, "questions": QUESTION, "window": "1024,4096"},
        {"name": "chest", "match": {"Modality": "CR"}, "questions": [QUESTION, "is there a nodule?"]},
    ]
    with NodeHarness(home, {"send_to": "pacs", "status_port": allocate_port()}, peers=tables, rules=rules) as site:
        site.dcmtk_port = dcmtk_port
        site.listen()
        yield site


def get_first_box(report):
    (region, *_) = (each for each in report.iterall() if each.keyword == "GraphicData")
    return tuple(region.value[index] for index in (0, 1, 4, 5))


def get_first_predecessor_uid(report):
    series = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    return series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


def send_and_wait_for_report(site, peers, image, **options):
    assert store_datasets(site.port, image, **options) == [0]
    return wait_until(lambda: peers["pacs"].of(image))[0]


def test_node_reports_from_dcmsend_to_storescp(site, data, tmp_path):
    source = data / "dicom/files/pd_RG1_J2KI.dcm"
    image = dcmread(source)
    with run_server(
        "storescp", "--output-directory", tmp_path, site.dcmtk_port, port=site.dcmtk_port, directory=tmp_path
    ):
        subprocess.run([require_executable("dcmsend"), "127.0.0.1", str(site.port), source], check=True)
        site.wait_for_job(image, "done")
    (file,) = tmp_path.glob("SR*")
    (trail,) = site.list_trails(image)
    assert dcmread(file).StudyInstanceUID == image.StudyInstanceUID
    assert list(get_first_box(dcmread(file))) == trail["box"]
    assert trail["requester"] == {"via": "listen", "who": "DCMSEND", "address": "127.0.0.1"}
    assert trail["image"]["rendering"]["transfer_syntax"] == uid.JPEG2000


def test_report_answers_every_question_of_the_rule(site, peers):
    report = send_and_wait_for_report(site, peers, image := make_radiograph(patch=PATCH))
    assert get_first_box(report) == PATCH
    assert [(trail["question"], trail["answer"]) for trail in site.list_trails(image)] == [
        (QUESTION, "yes"),
        ("is there a nodule?", "yes"),
    ]


def test_series_with_a_document_is_one_study_rendered_in_the_rule_window(site, tmp_path):
    study = make_study_attributes()
    slices = [dcmread(path) for path in write_ct_series(tmp_path, 12, patch_on=[7], **study)]
    assert set(store_datasets(site.port, *slices[:5], make_instance(**study), *slices[5:])) == {0}
    site.wait_for_job(slices[0], "done")
    (trail,) = site.list_trails(slices[0])
    assert trail["subject"]["sop_instance_uid"] == slices[7].SOPInstanceUID
    assert trail["image"]["frames_in_series"] == 12
    assert trail["image"]["rendering"]["voi"]["source"] != "file"


def test_companions_reach_only_destinations_with_also_send(site, peers):
    report = send_and_wait_for_report(site, peers, image := make_radiograph(patch=PATCH), ae_title="ALL")
    site.wait_for_job(image, "done")
    assert [each.SOPClassUID for each in peers["viewer"].of(image)] == [
        report.SOPClassUID,
        uid.GrayscaleSoftcopyPresentationStateStorage,
        uid.SecondaryCaptureImageStorage,
    ]
    assert peers["pacs"].of(image) == [report]
    assert [file.name for file in (site.home / "out").iterdir()] == [f"SR-{report.SOPInstanceUID}.dcm"]

    assert store_datasets(site.port, *peers["viewer"].of(image)) == [0, 0, 0]
    send_and_wait_for_report(site, peers, make_radiograph())
    assert len(site.list_jobs(image)) == 1, "the node's own instances must not create a job"


def test_late_image_creates_a_report_that_references_its_predecessor(site, peers):
    study = make_study_attributes()
    first = send_and_wait_for_report(site, peers, lateral := make_radiograph(ViewPosition="LL", **study))
    store_datasets(site.port, make_radiograph(patch=PATCH, **study))
    (second,) = wait_until(lambda: peers["pacs"].of(lateral)[1:])
    assert get_first_predecessor_uid(second) == first.SOPInstanceUID
    assert get_first_box(second) == PATCH


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_duplicate_instance_creates_no_job_in_any_transfer_syntax(site, peers, syntax):
    send_and_wait_for_report(site, peers, image := make_radiograph())
    duplicate, spooled, log_count = deepcopy(image), site.list_spooled_files(), site.log.count("received before")
    if syntax.is_compressed:
        duplicate.compress(syntax, generate_instance_uid=False)
    assert store_datasets(site.port, duplicate) == [0]
    wait_until(lambda: site.log.count("received before") > log_count)
    assert (len(site.list_jobs(image)), site.list_spooled_files()) == (1, spooled)


@pytest.mark.parametrize("other", [{}, {"PatientID": "P002"}])
def test_uid_conflict_is_parked_until_retried(site, peers, other):
    send_and_wait_for_report(site, peers, image := make_radiograph())
    spooled = {path: path.read_bytes() for path in site.list_spooled_files()}
    assert store_datasets(
        site.port, set_attributes(deepcopy(image), PixelData=make_radiograph(patch=PATCH).PixelData, **other)
    ) == [0]
    job = site.wait_for_job(image, "parked")
    assert "other pixels or another patient" in job["reason"]
    assert len(site.list_spooled_files()) == len(spooled) + 1 and all(
        path.read_bytes() == spooled[path] for path in spooled
    )
    assert len(peers["pacs"].of(image)) == 1

    site.run("jobs", "retry", job["job_id"][:8])
    (second,) = wait_until(lambda: peers["pacs"].of(image)[1:])
    assert second.PatientID == other.get("PatientID", "P001") and "PredecessorDocumentsSequence" not in second


def test_damaged_image_is_parked_with_a_trail_and_an_intact_copy_is_answered(site, peers):
    image = make_radiograph()
    store_datasets(site.port, set_attributes(deepcopy(image), PixelData=image.PixelData[:1000]))
    site.wait_for_job(image, "parked")
    assert {trail["status"] for trail in site.list_trails(image)} == {"failed"}
    send_and_wait_for_report(site, peers, image)
    assert site.list_jobs(image)[0]["state"] == "superseded"


def issue_first_follow_up(site, image, action):
    issue_follow_up(site, site.list_trails(image)[0], action)


def test_held_destination_receives_only_the_verified_report_and_its_withdrawal(site, peers):
    first = send_and_wait_for_report(site, peers, image := make_radiograph(patch=PATCH), ae_title="QA")
    site.wait_for_job(image, "held")
    assert not peers["reviewed"].of(image)

    issue_first_follow_up(site, image, "verified")
    site.wait_for_job(image, "done")
    (verified,) = peers["reviewed"].of(image)
    assert (verified.VerificationFlag, get_first_predecessor_uid(verified)) == ("VERIFIED", first.SOPInstanceUID)

    issue_first_follow_up(site, image, "withdrawn")
    (withdrawal,) = wait_until(lambda: peers["reviewed"].of(image)[1:])
    site.wait_for_job(image, "done")
    assert get_first_predecessor_uid(withdrawal) == verified.SOPInstanceUID
    assert peers["pacs"].of(image) == [first, verified, withdrawal]


def test_held_destination_receives_nothing_after_withdrawal_before_review(site, peers):
    send_and_wait_for_report(site, peers, image := make_radiograph(), ae_title="QA")
    issue_first_follow_up(site, image, "withdrawn")
    site.wait_for_job(image, "done")
    assert (len(peers["pacs"].of(image)), peers["reviewed"].of(image)) == (2, [])


def test_health_and_metrics_count_work_without_patient_identifiers(site, peers):
    image = make_radiograph(PatientName="Secret^Name", PatientID="SECRET1", AccessionNumber="SECRET2")
    send_and_wait_for_report(site, peers, image)
    with requests.Session() as session:
        session.trust_env = False
        root = f"http://127.0.0.1:{site.config.node.status_port}"
        assert session.get(f"{root}/health").json() == {"healthy": True, "problems": []}
        text = session.get(f"{root}/metrics").text
    families = text_string_to_metric_families(text)
    metrics = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert metrics["cotbox_processes", "worker"] == 1
    assert metrics["cotbox_objects_received_total",] >= 1
    assert metrics["cotbox_stage_seconds", "report"] > 0
    assert metrics["cotbox_jobs", "queued"] == metrics["cotbox_oldest_job_seconds",] == 0
    assert "secret" not in (text + site.log).lower() and image.StudyInstanceUID not in text + site.log


def test_trail_purge_erases_the_patient_from_node_tables_and_spool(site, peers):
    send_and_wait_for_report(site, peers, image := make_radiograph(PatientID="ERASEME", AccessionNumber="ERASEME"))
    site.wait_for_job(image, "done")
    site.run("audit", "purge", "--trail", site.list_trails(image)[0]["trail_id"], "--yes")
    assert not site.list_jobs(image)
    # Read by another program: closing a handle on the database here would drop this process's locks.
    assert subprocess.run(["grep", "-rl", "ERASEME", site.home], capture_output=True).stdout == b""
