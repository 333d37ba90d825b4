"""Steps that run a node's jobs and a verifier's actions inside the test process."""

from types import SimpleNamespace

from pydicom import uid
from sqlalchemy import select

from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.ingest.retention import delete_expired_studies
from cotbox_clinic.node.jobs.repository import count_receiving_studies
from cotbox_clinic.node.jobs.runner import JobRunner
from cotbox_clinic.node.tables import deliveries, jobs
from cotbox_clinic.web.auth.accounts import Account
from cotbox_clinic.web.review.verification import issue_follow_up_report, load_review_state
from tests.audit.factories import add_verdict
from tests.reports.oracles import read_content_values
from tests.support.dicom_factories import make_instance, make_item
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import store_datasets, wait_until

PATCH = (10, 20, 22, 28)
VERIFIER = Account("verifier", "Test^Verifier", True)


def wait_until_studies_closed(site):
    def are_studies_closed():
        with site.engine.connect() as connection:
            return not count_receiving_studies(connection)

    wait_until(are_studies_closed, 30)


def wait_until_delivered(site):
    def is_delivered():
        with site.engine.connect() as connection:
            return not connection.scalar(select(deliveries.c.id).where(deliveries.c.state == "waiting"))

    wait_until(is_delivered, 30)


def run_queued_jobs(site, predictor=None):
    with begin_write_transaction(site.engine) as connection:
        claim = jobs.update().where(jobs.c.state.in_(("queued", "running"))).values(workflow=jobs.c.id)
        job_ids = connection.scalars(claim.returning(jobs.c.id)).all()
    for job_id in job_ids:
        JobRunner(site.config, site.engine, job_id, job_id).run_job(lambda _name: predictor or FakePredictor())


def process_pending(site):
    wait_until_studies_closed(site)
    run_queued_jobs(site)
    wait_until_delivered(site)


def send_and_process(site, *datasets, **options):
    assert set(store_datasets(site.port, *datasets, **options)) == {0}
    process_pending(site)


def expire_spool(site):
    delete_expired_studies(
        site.engine, site.config.model_copy(update={"node": site.config.node.model_copy(update={"keep_days": 0})})
    )
    assert not site.list_spooled_files()


def issue_follow_up(site, trail, action):
    """Verify or withdraw the report of `trail`, and return the UID of the new report."""
    if action == "verified":
        add_verdict(site.engine, SimpleNamespace(**trail), "agree")
    with site.engine.connect() as connection:
        version = load_review_state(connection, trail).version
    issue_follow_up_report(site.engine, trail["trail_id"], VERIFIER, "Test", action, version, "incorrect")
    return site.list_events("report")[-1]["details"]["report_uid"]


def get_predecessor_uids(report):
    elements = (each for study in report.get("PredecessorDocumentsSequence", ()) for each in study.iterall())
    return [each.value for each in elements if each.keyword == "ReferencedSOPInstanceUID"]


def is_retraction(report):
    return any(
        text.startswith("RETRACTED") for text in read_content_values(report, "Notice")
    ) and not read_content_values(report, "Answer")


def build_rejection_note(image, code_value="113001", **attributes):
    reference = make_item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
    series = make_item(SeriesInstanceUID=image.SeriesInstanceUID, ReferencedSOPSequence=[reference])
    note = {
        "SOPClassUID": uid.KeyObjectSelectionDocumentStorage,
        "Modality": "KO",
        "PatientID": image.PatientID,
        "PatientName": image.PatientName,
        "StudyInstanceUID": image.StudyInstanceUID,
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": [make_item(CodeValue=code_value, CodingSchemeDesignator="DCM", CodeMeaning="Title")],
        "CurrentRequestedProcedureEvidenceSequence": [
            make_item(StudyInstanceUID=image.StudyInstanceUID, ReferencedSeriesSequence=[series])
        ],
        "ContentSequence": [
            make_item(RelationshipType="CONTAINS", ValueType="IMAGE", ReferencedSOPSequence=[reference])
        ],
    }
    return make_instance(**note | attributes)
