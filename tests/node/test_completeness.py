"""Transfers that end early, associations that stay open, and retrievals that bring part of a study."""

import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pynetdicom import AE, build_context, evt
from sqlalchemy.exc import OperationalError

from cotbox_clinic.config import Node
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.ingest.spool import Spool
from cotbox_clinic.node.network import query_retrieve
from cotbox_clinic.node.runtime.heartbeat import register_process
from tests.node.driver import PATCH, process_pending, send_and_process
from tests.reports.oracles import read_content_values
from tests.support.dicom_factories import make_item, make_radiograph, make_study_attributes
from tests.support.node_harness import QUESTION, allocate_port, open_sender_association, wait_until

SHORT_RETRY_WINDOW = {"timeout_seconds": 1.5}
DATABASE_ERROR = OperationalError("INSERT", {}, ConnectionError())


def send_and_abort(site, *datasets):
    with open_sender_association(site.port, datasets) as association:
        assert {association.send_c_store(each).Status for each in datasets} == {0}
        association.abort()


def get_answers(site):
    return [trail["answer"] for trail in site.list_trails()]


def test_aborted_association_withholds_the_negative_answer_until_the_study_is_sent_again(start_node, pacs):
    site, negative, positive = start_node(SHORT_RETRY_WINDOW), make_radiograph(), make_radiograph(patch=PATCH)
    send_and_abort(site, negative, positive)
    process_pending(site)
    assert [site.list_trails(each)[0]["answer"] for each in (negative, positive)] == [None, "yes"]
    assert "without a release" in read_content_values(pacs.of(negative)[0], "Reason for no answer")[0]

    send_and_process(site, negative)
    assert [read_content_values(each, "Answer") for each in pacs.of(negative)] == [[], ["no"]]

    send_and_abort(site, negative)
    process_pending(site)
    assert len(site.list_jobs(negative)) == 2


def test_transfer_that_is_resumed_within_the_timeout_gives_one_report(start_node):
    site, study = start_node(), make_study_attributes()
    send_and_abort(site, make_radiograph(ViewPosition="LL", **study))
    time.sleep(0.7)
    assert not site.list_jobs()
    send_and_process(site, make_radiograph(**study))
    assert get_answers(site) == ["no"]


def test_refused_instance_keeps_the_study_incomplete_until_it_arrives(start_node, monkeypatch):
    site, study = start_node(SHORT_RETRY_WINDOW), make_study_attributes()
    stored, refused = make_radiograph(**study), make_radiograph(ViewPosition="LL", **study)
    with open_sender_association(site.port, [stored]) as association:
        association.send_c_store(stored)
        with monkeypatch.context() as patch:
            patch.setattr("shutil.disk_usage", lambda _path: SimpleNamespace(free=0))
            assert association.send_c_store(refused).Status == 0xA700
    send_and_process(site, make_radiograph(ViewPosition="LL", **study))
    assert get_answers(site) == [None]
    send_and_process(site, refused)
    assert get_answers(site) == [None, "no"]


@pytest.mark.parametrize("failing_step", ["Spool.open_arrival", "read_identifiers"])
def test_instance_refused_before_its_study_has_an_arrival_keeps_the_study_incomplete(
    start_node, monkeypatch, failing_step
):
    site, study = start_node(SHORT_RETRY_WINDOW), make_study_attributes()
    refused, stored = make_radiograph(patch=PATCH, **study), make_radiograph(**study)
    with open_sender_association(site.port, [stored]) as association:
        with monkeypatch.context() as patch:
            patch.setattr(f"cotbox_clinic.node.ingest.spool.{failing_step}", Mock(side_effect=DATABASE_ERROR))
            assert association.send_c_store(refused).Status == 0xA700
        assert association.send_c_store(stored).Status == 0
    process_pending(site)
    assert get_answers(site) == [None]
    send_and_process(site, refused)
    assert get_answers(site) == [None, "yes"]


def test_instance_refused_in_a_database_outage_marks_only_its_own_study_in_a_later_association(start_node, monkeypatch):
    site, study, unrelated = start_node(SHORT_RETRY_WINDOW), make_study_attributes(), make_radiograph()
    with open_sender_association(site.port, [unrelated]) as association, monkeypatch.context() as patch:
        assert association.send_c_store(unrelated).Status == 0
        patch.setattr(Spool, "open_arrival", Mock(side_effect=DATABASE_ERROR))
        assert association.send_c_store(make_radiograph(patch=PATCH, **study)).Status == 0xA700
    send_and_process(site, stored := make_radiograph(**study))
    assert [site.list_trails(image)[0]["answer"] for image in (unrelated, stored)] == ["no", None]


@pytest.mark.parametrize("sends_echo", [True, False])
def test_study_is_answered_while_its_association_stays_open(start_node, sends_echo):
    site, image = start_node({"quiet_seconds": 0.5, **({} if sends_echo else SHORT_RETRY_WINDOW)}), make_radiograph()
    with open_sender_association(site.port, [image]) as association:
        association.send_c_store(image)
        wait_until(lambda: (not sends_echo or association.send_c_echo().Status == 0) and site.list_jobs(), 10)
        assert association.is_established
        association.abort()
    process_pending(site)
    assert get_answers(site) == ["no"]


class Archive:
    """Sends `images` for any C-GET, C-MOVE or WADO-RS request. Unless `is_complete`, it reports a partial result."""

    def __init__(self, stack, images):
        self.images, self.is_complete, self.port, self.node_port = images, False, allocate_port(), None
        entity = AE("ARCHIVE")
        entity.add_supported_context(query_retrieve.STUDY_ROOT_GET)
        entity.add_supported_context(query_retrieve.STUDY_ROOT_MOVE)
        entity.add_supported_context(images[0].SOPClassUID, scu_role=False, scp_role=True)
        handlers = [(evt.EVT_C_GET, self._handle_get), (evt.EVT_C_MOVE, self._handle_move)]
        entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        stack.callback(entity.shutdown)
        archive = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                parts = (b"--B\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % encode_file(each) for each in images)
                self.send_response(200 if archive.is_complete else 206)
                self.send_header("Content-Type", 'multipart/related; type="application/dicom"; boundary=B')
                self.end_headers()
                self.wfile.write(b"".join(parts) + b"--B--")

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        address = f"ARCHIVE@127.0.0.1:{self.port}"
        self.peers = {
            "get": {"address": address},
            "move": {"address": address, "retrieve": "move"},
            "web": {"url": f"http://127.0.0.1:{server.server_port}"},
        }

    def _handle_get(self, _event):
        yield len(self.images) + (not self.is_complete)
        yield from ((0xFF00, each) for each in self.images)
        time.sleep(0.6)  # Longer than the node needs to close a quiet study.
        yield 0xB000, None

    def _handle_move(self, event):
        yield "127.0.0.1", self.node_port, {"contexts": [build_context(self.images[0].SOPClassUID)]}
        yield from self._handle_get(event)


def encode_file(dataset):
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def fetch_study(site, peer_name, image):
    study_match = query_retrieve.StudyMatch(image.StudyInstanceUID, (image.SOPClassUID,))
    with register_process(site.engine, site.config, "fetch") as process:
        return query_retrieve.retrieve_study(
            Spool(site.config, site.engine, process), site.config.get_peer(peer_name), study_match, "test"
        )


@pytest.mark.parametrize("peer_name", ["get", "move", "web"])
def test_partial_retrieval_withholds_the_negative_answer_until_one_succeeds(start_node, stack, peer_name):
    archive = Archive(stack, [image := make_radiograph()])
    site = start_node({"timeout_seconds": 2}, peers=archive.peers)
    archive.node_port = site.port
    with pytest.raises(ClinicError, match=r"the peer sent 1 object"):
        fetch_study(site, peer_name, image)
    process_pending(site)
    assert get_answers(site) == [None] and "did not send all" in site.list_trails()[0]["reason"]

    archive.is_complete = True
    assert fetch_study(site, peer_name, image) == 1
    process_pending(site)
    assert get_answers(site) == [None, "no"]


@pytest.mark.parametrize(
    ("counts", "is_complete"),
    [
        ({}, False),
        ({"NumberOfFailedSuboperations": 0}, False),
        ({"NumberOfFailedSuboperations": 0, "NumberOfWarningSuboperations": 2}, True),
    ],
)
def test_status_b000_is_complete_only_if_the_counts_show_no_failure(counts, is_complete):
    responses = [(make_item(Status=0xB000, **counts), None)]
    with nullcontext() if is_complete else pytest.raises(ClinicError, match="incomplete"):
        assert query_retrieve._count_completed_suboperations(responses, "C-MOVE", Node()) == 2


@pytest.mark.parametrize("peer_name", ["get", "move"])
def test_fetch_overrides_the_age_and_date_range_that_skipped_a_pushed_prior(start_node, stack, peer_name):
    archive = Archive(stack, [image := make_radiograph(StudyDate="20100102")])
    rule = {"name": "new", "match": {"StudyDate": "20240101-"}, "max_study_age_days": 7, "questions": QUESTION}
    site = start_node(rules=[rule], peers=archive.peers)
    archive.node_port, archive.is_complete = site.port, True
    send_and_process(site, image)
    assert [job["state"] for job in site.list_jobs()] == ["skipped"]
    fetch_study(site, peer_name, image)
    process_pending(site)
    assert get_answers(site) == ["no"]
