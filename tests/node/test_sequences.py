"""Random sequences of arrivals, repeats, corrections, reviews, outages and restarts, checked at the destinations.

COTBOX_TEST_SEQUENCES=COUNT[,FIRST_SEED] sets the number of sequences on SQLite. PostgreSQL runs a quarter of them.
The node's steps are called one at a time, so a seed always gives the same interleaving.
"""

import os
import random
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace

import pytest
from pydicom import uid
from pynetdicom.dsutils import encode

from cotbox_clinic.audit.chain.verify import find_first_violation
from cotbox_clinic.database import begin_read_snapshot
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.node.ingest.routing import compile_routes
from cotbox_clinic.node.ingest.spool import IngestSession, Spool
from cotbox_clinic.node.ingest.study_completion import StudyCompletionMonitor
from cotbox_clinic.node.outbox.dispatcher import DeliveryWorker
from cotbox_clinic.node.outbox.repository import poll_follow_ups
from cotbox_clinic.web.review.verification import load_review_state
from tests.audit.factories import add_verdict
from tests.node.driver import (
    PATCH,
    build_rejection_note,
    get_predecessor_uids,
    is_retraction,
    issue_follow_up,
    run_queued_jobs,
)
from tests.reports.oracles import read_content_values
from tests.support.dicom_factories import make_radiograph, make_study_attributes, set_attributes
from tests.support.fake_model import FakePredictor
from tests.support.node_harness import Pacs

SEQUENCE_COUNT, FIRST_SEED, *_ = map(int, f"{os.environ.get('COTBOX_TEST_SEQUENCES', '8')},0".split(","))
STEP_COUNT = 24
PATIENT_IDS = ("P001", "P002")
OUT_OF_RESOURCES = 0xA700


class SimulatedCrash(BaseException):
    pass


class CrashingPredictor(FakePredictor):
    def predict_baseline(self, view, question):
        raise SimulatedCrash


class Sequence:
    """One study of three images, and what the sender and the reviewers know about it."""

    def __init__(self, site, destinations, seed):
        self.site, self.destinations, self.random = site, destinations, random.Random(seed)
        study = make_study_attributes()
        self.positive_image = make_radiograph(patch=PATCH, **study)
        self.images = [self.positive_image, make_radiograph(**study), make_radiograph(ViewPosition="LL", **study)]
        self.sent = {}  # The newest copy, by SOP Instance UID.
        self.rejected = set()  # (Patient ID, SOP Instance UID)
        self.decision_uids = defaultdict(list)  # By Patient ID, oldest first.
        self.verified_patient_ids = set()
        self.patient_id, self.accession_number = PATIENT_IDS[0], "A001"
        self.was_split = self.was_interrupted = False
        self.restart_listener()

    def run_steps(self):
        weights = {
            self.send_new_image: 5,
            self.repeat_image: 2,
            self.correct_accession_number: 2,
            self.correct_patient: 2,
            self.reassign_one_image: 0.5,
            self.reject_image: 1,
            self.give_verdict: 1,
            self.verify_report: 4,
            self.withdraw_report: 2,
            self.toggle_outage: 2,
            self.restart_listener: 1,
            self.crash_listener: 0.5,
            self.crash_worker: 1,
        }
        for step in [self.send_new_image, *self.random.choices(list(weights), list(weights.values()), k=STEP_COUNT)]:
            print(step.__name__)
            step()
            for stage in (self.close_studies, self.run_jobs, self.deliver_reports):
                if self.random.random() < 0.6:
                    print(" ", stage.__name__)
                    stage()
        for pacs in self.destinations.values():
            pacs.status = 0
        for stage in (self.close_studies, self.run_jobs, self.deliver_reports):
            stage()

    def store_instances(self, datasets, releases=True):
        session = IngestSession(self.monitor.spool, Requester(via="listen", who="MODALITY", address="127.0.0.1"))
        for each in datasets:
            time.sleep(0.01)  # The order of copies is that of their files' modification times.
            session.store_instance(
                each.SOPClassUID, each.SOPInstanceUID, uid.ExplicitVRLittleEndian, [encode(each, False, True)]
            )
            if "PixelData" in each:
                self.sent[each.SOPInstanceUID] = each
        if releases:
            session.close()

    def copy_with_current_header(self, image):
        return set_attributes(deepcopy(image), PatientID=self.patient_id, AccessionNumber=self.accession_number)

    def choose_sent_image(self):
        return self.random.choice(list(self.sent.values()))

    def send_new_image(self):
        if unsent := [image for image in self.images if image.SOPInstanceUID not in self.sent]:
            self.store_instances([self.copy_with_current_header(self.random.choice(unsent))])

    def repeat_image(self):
        self.store_instances([self.choose_sent_image()])

    def correct_accession_number(self):
        self.accession_number = f"A{self.random.randrange(1000):03}"
        self.store_instances([self.copy_with_current_header(image) for image in self.sent.values()])

    def correct_patient(self):
        self.patient_id = PATIENT_IDS[self.patient_id == PATIENT_IDS[0]]
        self.store_instances([self.copy_with_current_header(image) for image in self.sent.values()])

    def reassign_one_image(self):
        image, self.was_split = self.choose_sent_image(), True
        self.store_instances(
            [set_attributes(deepcopy(image), PatientID=PATIENT_IDS[image.PatientID == PATIENT_IDS[0]])]
        )

    def reject_image(self):
        image = self.choose_sent_image()
        self.rejected.add((image.PatientID, image.SOPInstanceUID))
        self.store_instances([build_rejection_note(image)])

    def choose_trail(self):
        """Mostly the newest, and sometimes one on a page that has been open for long."""
        trails = self.site.list_trails(self.positive_image)
        return trails and (trails[-1] if self.random.random() < 0.8 else self.random.choice(trails))

    def give_verdict(self):
        if trail := self.choose_trail():
            add_verdict(self.site.engine, SimpleNamespace(**trail), "disagree")

    def verify_report(self, action="verified"):
        if not (trail := self.choose_trail()):
            return
        with self.site.engine.connect() as connection:
            review_state = load_review_state(connection, trail)
        if review_state.links.superseded_by or review_state.state == action == "withdrawn":
            return
        patient_id = trail["subject"]["patient_id"]
        self.decision_uids[patient_id].append(issue_follow_up(self.site, trail, action))
        if action == "verified":
            self.verified_patient_ids.add(patient_id)

    def withdraw_report(self):
        self.verify_report("withdrawn")

    def toggle_outage(self):
        pacs = self.random.choice(list(self.destinations.values()))
        pacs.status = 0 if pacs.status else OUT_OF_RESOURCES

    def restart_listener(self):
        self.site.engine.dispose()
        # The wait for a sender's retry is shortened for study completion only. Deliveries keep their network timeout.
        node = self.site.config.node.model_copy(update={"timeout_seconds": 0, "quiet_seconds": 0})
        spool = Spool(self.site.config.model_copy(update={"node": node}), self.site.engine, uuid.uuid4().hex)
        self.monitor = StudyCompletionMonitor(spool, compile_routes(self.site.config))

    def crash_listener(self):
        self.was_interrupted = True
        unsent = [self.copy_with_current_header(each) for each in self.images if each.SOPInstanceUID not in self.sent]
        self.store_instances(unsent[:1] or [self.choose_sent_image()], releases=False)
        self.restart_listener()

    def crash_worker(self):
        with suppress(SimulatedCrash):
            run_queued_jobs(self.site, CrashingPredictor())

    def close_studies(self):
        self.monitor.seal_arrivals()
        self.monitor.close_idle_studies()

    def run_jobs(self):
        run_queued_jobs(self.site)

    def deliver_reports(self):
        poll_follow_ups(self.site.engine)
        for name in self.destinations:
            worker = DeliveryWorker(self.site.config, self.site.engine, self.monitor.spool.process, name)
            worker.start_if_idle()
            worker.thread.join()

    def check_chart(self, destination, patient_id):
        pacs, decision_uids = self.destinations[destination], self.decision_uids[patient_id]
        reports = [each for each in pacs.of(self.positive_image) if each.PatientID == patient_id]
        report_uids = [each.SOPInstanceUID for each in reports]
        valid_images = {
            key: image
            for key, image in self.sent.items()
            if image.PatientID == patient_id and (patient_id, key) not in self.rejected
        }
        is_model_report = [each.VerificationFlag == "UNVERIFIED" and not is_retraction(each) for each in reports]
        assert len(set(report_uids)) == len(reports)
        assert not (destination == "reviewed" and any(is_model_report))

        if reports and not is_retraction(newest := reports[-1]):
            evidence = newest.CurrentRequestedProcedureEvidenceSequence[0].iterall()
            assert {
                each.value for each in evidence if each.keyword == "ReferencedSOPInstanceUID"
            } <= valid_images.keys()
        if reports:
            assert set(report_uids[:-1]) <= set(get_predecessor_uids(reports[-1]))

        # A withdrawal is not sent to a destination for which every earlier report was held.
        if decision_uids and (reports or patient_id in self.verified_patient_ids):
            assert report_uids[-1] == decision_uids[-1] or (
                is_retraction(reports[-1]) and decision_uids[-1] in get_predecessor_uids(reports[-1])
            )
        frontal_images = [image for image in valid_images.values() if image.ViewPosition == "PA"]
        if destination == "direct" and frontal_images and not (self.was_split or any(self.decision_uids.values())):
            expected = [["yes"]] if self.positive_image.SOPInstanceUID in valid_images else [["no"]]
            expected += [[]] if self.was_interrupted else []
            assert read_content_values(reports[-1], "Answer") in expected and not is_retraction(reports[-1])
            assert reports[-1].AccessionNumber == self.accession_number


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_each_destination_ends_with_the_newest_decision_under_the_right_patient(
    database, request, new_site, stack, caplog
):
    destinations = {name: stack.enter_context(Pacs()) for name in ("direct", "reviewed")}
    peers = {
        name: {"address": pacs.address, "hold_for_review": name == "reviewed"} for name, pacs in destinations.items()
    }
    settings = {"database_url": request.getfixturevalue("postgres_url")} if database == "postgresql" else {}
    site = new_site(node={"send_to": list(peers), "attempts": STEP_COUNT}, peers=peers, **settings)
    for seed in range(FIRST_SEED, FIRST_SEED + SEQUENCE_COUNT // (4 if settings else 1)):
        print(f"Seed {seed}")
        sequence = Sequence(site, destinations, seed)
        sequence.run_steps()
        assert not [record.message for record in caplog.records if record.levelname == "ERROR"]
        assert {job["state"] for job in site.list_jobs()} <= {"done", "held", "skipped", "superseded"}
        for destination in destinations:
            for patient_id in PATIENT_IDS:
                sequence.check_chart(destination, patient_id)
        with begin_read_snapshot(site.engine) as connection:
            assert find_first_violation(connection) is None
