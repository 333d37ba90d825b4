"""Instances that the sender corrects, stores again under another patient, or rejects."""

from copy import deepcopy
from pathlib import Path

import pytest
from pydicom import uid

from cotbox_clinic.audit.query.search import list_trail_events
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.tables import images, jobs
from tests.node.driver import (
    PATCH,
    build_rejection_note,
    expire_spool,
    get_predecessor_uids,
    is_retraction,
    issue_follow_up,
    process_pending,
    send_and_process,
    wait_until_studies_closed,
)
from tests.reports.oracles import get_validation_errors, read_content_values
from tests.support.dicom_factories import make_radiograph, make_study_attributes, set_attributes
from tests.support.node_harness import QUESTION, Pacs, store_datasets

CHEST_RULES = [{"name": "chest", "match": {"BodyPartExamined": "CHEST"}, "questions": QUESTION}]
OTHER_PATIENT = {"PatientID": "P002", "PatientName": "Other^Patient"}


def copy_with(image, **attributes):
    return set_attributes(deepcopy(image), **attributes)


@pytest.mark.parametrize(
    ("incorrect", "report_count", "is_expired"),
    [
        ({"BodyPartExamined": "ABDOMEN"}, 1, False),
        ({"ViewPosition": "LL"}, 2, False),
        ({"AccessionNumber": "A999"}, 2, False),
        ({"AccessionNumber": "A999"}, 2, True),
    ],
)
def test_corrected_copy_is_answered_and_an_identical_one_is_not(start_node, pacs, incorrect, report_count, is_expired):
    site, image = start_node(rules=CHEST_RULES), make_radiograph(patch=PATCH)
    send_and_process(site, copy_with(image, **incorrect))
    if is_expired:
        expire_spool(site)
    send_and_process(site, image)
    *earlier, report = pacs.received
    assert (len(pacs.received), report.AccessionNumber, read_content_values(report, "Answer")) == (
        report_count,
        "A001",
        ["yes"],
    )
    assert get_predecessor_uids(report) == [each.SOPInstanceUID for each in earlier]

    expected_jobs = site.list_jobs()
    image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    send_and_process(site, image)
    assert site.list_jobs() == expected_jobs


def test_correction_of_an_attribute_that_no_report_uses_adds_no_report(start_node, pacs):
    site, image = start_node(), make_radiograph()
    send_and_process(site, image)
    send_and_process(site, copy_with(image, InstitutionName="Other"))
    assert len(pacs.received) == len(site.list_events("corrected")) == 1


def test_correction_from_another_sender_stays_under_the_first_senders_rule(start_node, pacs):
    site, image = start_node(rules=[{"name": "er", "sender": "ER", "questions": QUESTION}]), make_radiograph()
    send_and_process(site, image, ae_title="ER")
    send_and_process(site, copy_with(image, AccessionNumber="A002"), ae_title="PACS")
    assert [(each.AccessionNumber, is_retraction(each)) for each in pacs.received] == [("A001", False), ("A002", False)]


def test_correction_to_another_rule_also_reaches_the_first_rules_destination(start_node, pacs, stack):
    other_pacs = stack.enter_context(Pacs())
    rules = [*CHEST_RULES, {"name": "other", "questions": "is there a fracture?", "send_to": other_pacs.address}]
    site, image = start_node(rules=rules), make_radiograph()
    send_and_process(site, image)
    send_and_process(site, copy_with(image, BodyPartExamined="HAND"))
    assert pacs.received[1:] == other_pacs.received != []


def test_correction_that_no_rule_matches_retracts_the_report(start_node, pacs):
    site, image = start_node(rules=CHEST_RULES), make_radiograph()
    send_and_process(site, image)
    send_and_process(site, copy_with(image, BodyPartExamined="ABDOMEN"))
    assert [is_retraction(each) for each in pacs.received] == [False, True]
    assert "BodyPartExamined is 'ABDOMEN'" in site.list_jobs()[-1]["reason"]


@pytest.mark.parametrize("variant", ["same UIDs", "other study UID", "other syntax", "expired", "report deleted"])
def test_study_under_the_wrong_patient_is_retracted_and_answered_under_the_right_one(start_node, pacs, variant):
    site, image = start_node(), make_radiograph(patch=PATCH)
    send_and_process(site, image)
    corrected = copy_with(image, **OTHER_PATIENT, **(make_study_attributes() if variant == "other study UID" else {}))
    if variant == "other syntax":
        corrected.compress(uid.RLELossless, generate_instance_uid=False)
    elif variant == "expired":
        expire_spool(site)
    elif variant == "report deleted":
        Path(site.list_jobs()[0]["report"]).unlink()
    send_and_process(site, corrected)

    first, retraction, second = pacs.received
    assert is_retraction(retraction) and get_predecessor_uids(retraction) == [first.SOPInstanceUID]
    assert (retraction.PatientID, retraction.StudyInstanceUID) == ("P001", image.StudyInstanceUID)
    assert not any(text in str(retraction) for text in ("P002", "Other", image.SOPInstanceUID))
    assert (second.PatientID, read_content_values(second, "Answer")) == ("P002", ["yes"])
    (event,) = site.list_events("retracted")
    assert get_validation_errors(event["private"]["report_path"]) == []
    with site.engine.connect() as connection:
        kinds = [each["kind"] for each in list_trail_events(connection, site.list_trails()[0])]
    assert kinds == ["delivery", "retracted", "superseded", "delivery"]
    with pytest.raises(ClinicError):
        issue_follow_up(site, site.list_trails()[0], "verified")


def test_wrong_patient_gets_no_report_if_the_correction_precedes_the_job(start_node, pacs):
    site, image = start_node(), make_radiograph()
    store_datasets(site.port, image)
    wait_until_studies_closed(site)
    send_and_process(site, copy_with(image, **OTHER_PATIENT))
    assert [each.PatientID for each in pacs.received] == ["P002"]


def test_images_that_remain_under_the_first_patient_are_answered_only_on_retry(start_node, pacs):
    site, study = start_node(), make_study_attributes()
    reassigned, remaining = make_radiograph(patch=PATCH, **study), make_radiograph(**study)
    send_and_process(site, reassigned, remaining)
    send_and_process(site, copy_with(reassigned, **OTHER_PATIENT))
    assert is_retraction([each for each in pacs.received if each.PatientID == "P001"][-1])
    site.run("jobs", "retry", site.wait_for_job(remaining, "skipped")["job_id"])
    process_pending(site)
    assert (pacs.received[-1].PatientID, read_content_values(pacs.received[-1], "Answer")) == ("P001", ["no"])


def test_purge_of_the_wrong_patient_erases_the_retraction_and_keeps_the_right_report(start_node):
    site, image = start_node(), make_radiograph()
    send_and_process(site, image, build_rejection_note(make_radiograph(StudyInstanceUID=image.StudyInstanceUID)))
    send_and_process(site, copy_with(image, **OTHER_PATIENT))
    assert len(list(site.config.reports_dir.glob("*/*"))) == 3
    site.run("audit", "purge", "--patient", "P001", "--yes")
    assert [str(path) for path in site.config.reports_dir.glob("*/*")] == [job["report"] for job in site.list_jobs()]
    with site.engine.connect() as connection:
        assert not connection.exec_driver_sql("SELECT * FROM node_rejections").all()


@pytest.mark.parametrize(
    ("code_value", "attributes", "is_retracted"),
    [
        ("113001", {}, True),
        ("113037", {"PatientName": "Test^Respelled"}, True),
        ("113038", {}, True),
        ("113039", {}, False),  # Data Retention Policy Expired
        ("113000", {}, False),  # Of Interest
        ("113001", OTHER_PATIENT, False),
    ],
)
def test_rejection_note_retracts_the_report(start_node, pacs, code_value, attributes, is_retracted):
    site, image = start_node(), make_radiograph()
    send_and_process(site, image)
    send_and_process(site, build_rejection_note(image, code_value, **attributes))
    assert [is_retraction(each) for each in pacs.received] == [False, True][: 1 + is_retracted]


def test_study_is_answered_again_without_the_rejected_exposure(start_node, pacs):
    site, study = start_node(), make_study_attributes()
    rejected, lateral = make_radiograph(patch=PATCH, **study), make_radiograph(ViewPosition="LL", **study)
    send_and_process(site, rejected, lateral, make_radiograph(**study))
    send_and_process(site, build_rejection_note(lateral))
    assert [read_content_values(each, "Answer") for each in pacs.received] == [["yes"]]
    send_and_process(site, build_rejection_note(rejected))
    assert read_content_values(pacs.received[-1], "Answer") == ["no"]
    assert pacs.received[0].SOPInstanceUID in get_predecessor_uids(pacs.received[-1])


def test_image_that_follows_its_rejection_note_is_not_examined(start_node, pacs):
    site, image = start_node(), make_radiograph()
    send_and_process(site, build_rejection_note(image))
    send_and_process(site, image)
    assert not pacs.received and "rejected" in site.list_jobs()[-1]["reason"]


@pytest.mark.parametrize("is_expired", [False, True])
def test_report_from_before_migration_0004_follows_corrections(start_node, pacs, is_expired):
    site, image = start_node(), make_radiograph()
    send_and_process(site, image)
    if is_expired:
        expire_spool(site)
    with begin_write_transaction(site.engine) as connection:
        connection.execute(jobs.update().values(examined=None))
        connection.execute(images.update().values(header_digest=None, received_at=0))
    send_and_process(site, make_radiograph(ViewPosition="LL", StudyInstanceUID=image.StudyInstanceUID))
    send_and_process(site, copy_with(image, AccessionNumber="A002"))
    assert [each.AccessionNumber for each in pacs.received] == ["A001", "A002"]
