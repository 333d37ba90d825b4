"""The Storage SCP: access control, durable storage and refusals."""

import os
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import config, dcmread, uid
from pydicom.data import get_testdata_file
from pynetdicom import build_context
from pynetdicom.dsutils import encode

from cotbox_clinic.config import AllowedSender
from cotbox_clinic.node.ingest.identifiers import StoreRejectedError, read_identifiers
from cotbox_clinic.node.network.association import MAX_PDU_LENGTH, Association, AssociationError, _negotiate_context
from cotbox_clinic.node.network.storage_scp import is_sender_allowed
from cotbox_clinic.node.server import run_listener
from tests.support.dicom_factories import make_ct_slice, make_instance, make_radiograph, make_study_attributes
from tests.support.node_harness import open_sender_association, store_datasets, wait_until

SAMPLES = (
    "MR_small_implicit.dcm",
    "MR_small_bigendian.dcm",
    "MR_small_RLE.dcm",
    "MR_small_jpeg_ls_lossless.dcm",
    "MR_small_jp2klossless.dcm",
    "JPEG2000.dcm",
    "JPGExtended.dcm",
    "SC_rgb_jpeg_gdcm.dcm",
    "SC_rgb_jpeg_dcmtk.dcm",
    "image_dfl.dcm",
    "waveform_ecg.dcm",
)


def wait_for_refusal_reasons(site):
    return [event["details"]["reason"] for event in wait_until(lambda: site.list_events("refused"))]


def test_scp_stores_each_common_transfer_syntax_unchanged(receiving):
    site = receiving(node={"quiet_seconds": 600})
    for name in SAMPLES:
        sent, before = dcmread(get_testdata_file(name, download=False)), set(site.list_spooled_files())
        assert store_datasets(site.port, sent) == [0]
        wait_until(lambda: not list(site.config.spool_dir.glob("*.open")))
        (path,) = set(site.list_spooled_files()) - before
        stored, syntax = dcmread(path), sent.file_meta.TransferSyntaxUID
        assert stored.file_meta.TransferSyntaxUID == (uid.ExplicitVRLittleEndian if syntax.is_deflated else syntax)
        assert (stored.SOPInstanceUID, stored.get("PixelData")) == (sent.SOPInstanceUID, sent.get("PixelData"))


def test_jpeg_xl_is_accepted_though_pydicom_does_not_know_it():
    syntax, image = uid.UID("1.2.840.10008.1.2.4.110"), make_radiograph()
    assert _negotiate_context(build_context(image.SOPClassUID, syntax)).result == 0
    assert (
        read_identifiers(BytesIO(encode(image, False, True)), syntax, is_complete=True).study_uid
        == image.StudyInstanceUID
    )


def test_scp_syncs_the_file_and_its_directories_before_responding(receiving, monkeypatch):
    site, steps = receiving(node={"quiet_seconds": 600}), []
    send_response = Association.send_response
    monkeypatch.setattr("os.fsync", lambda descriptor: steps.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Association, "send_response", lambda *args: (steps.append("response"), send_response(*args)))
    assert store_datasets(site.port, make_radiograph()) == [0]
    wait_until(lambda: not list(site.config.spool_dir.glob("*.open")))
    (file,) = site.list_spooled_files()
    assert set(steps[: steps.index("response")]) == {path.stat().st_ino for path in (file, *file.parents[:2])}


def test_scp_stores_everything_from_32_concurrent_senders_above_the_association_limit(receiving):
    site = receiving(node={"max_associations": 8})
    studies = [[make_ct_slice(z, **study) for z in range(3)] for study in (make_study_attributes() for _ in range(32))]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda slices: store_datasets(site.port, *slices), studies)) == [[0, 0, 0]] * 32
    wait_until(lambda: len(site.list_jobs(state="queued")) == 32)
    assert {dcmread(path).SOPInstanceUID for path in site.list_spooled_files()} == {
        each.SOPInstanceUID for slices in studies for each in slices
    }


def test_study_stays_open_while_any_association_holds_it(receiving):
    site, study = receiving(node={"quiet_seconds": 0}), make_study_attributes()
    slices = [make_ct_slice(z, **study) for z in range(3)]
    with open_sender_association(site.port, slices) as open_association:
        open_association.send_c_store(slices[0])
        store_datasets(site.port, slices[1], other := make_radiograph())
        site.wait_for_job(other, "queued")
        assert not site.list_jobs(slices[0])
        open_association.send_c_store(slices[2])
    site.wait_for_job(slices[0], "queued")
    assert len(site.list_jobs(slices[0])) == 1


def test_scp_rejects_and_logs_an_unlisted_sender(receiving, caplog):
    site = receiving(node={"allow": ["PACS@127.0.0.1", "*@192.0.2.0/24"]})
    with open_sender_association(site.port, [], ae_title="STRANGER") as association:
        assert association.is_rejected
    assert "STRANGER@127.0.0.1: it is not among the allowed senders" in caplog.text
    assert wait_for_refusal_reasons(site) == ["it is not among the allowed senders"]
    assert store_datasets(site.port, make_radiograph(), ae_title="PACS") == [0]


@pytest.mark.parametrize(
    ("ae_title", "host", "allowed"),
    [
        ("PACS", "192.0.2.5", True),
        ("PACS", "::ffff:192.0.2.5", True),
        ("PACS", "192.0.2.6", False),
        ("pacs", "192.0.2.5", False),
        ("ANY", "2001:db8::1", True),
        ("ANY", "127.0.0.1", False),
    ],
)
def test_is_sender_allowed_requires_both_ae_title_and_address(ae_title, host, allowed):
    assert (
        is_sender_allowed(
            [AllowedSender.from_string("PACS@192.0.2.5"), AllowedSender.from_string("*@2001:db8::/32")], ae_title, host
        )
        == allowed
    )


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID"])
def test_scp_refuses_and_logs_a_uid_that_is_a_path(receiving, caplog, keyword):
    site = receiving()
    with config.disable_value_validation():
        assert store_datasets(site.port, make_radiograph(**{keyword: "../../x"}), make_radiograph()) == [0x0117, 0]
    assert "a UID is not" in caplog.text and len(wait_until(site.list_spooled_files)) == 1


@pytest.mark.parametrize(
    ("first_bytes", "reason"),
    [(b"", "association request timed out"), (b"GET / HTTP/1.0\r\n\r\n", "not a DICOM A-ASSOCIATE-RQ")],
)
def test_scp_disconnects_and_logs_an_idle_or_non_dicom_peer(receiving, first_bytes, reason):
    site = receiving(node={"timeout_seconds": 2})
    with socket.create_connection(("127.0.0.1", site.port), 60) as peer:
        peer.sendall(first_bytes)
        with open_sender_association(site.port, []) as other:
            assert other.send_c_echo().Status == 0
        assert peer.recv(1) == b""
    assert reason in wait_for_refusal_reasons(site)[0]


def test_scp_returns_out_of_resources_when_the_disk_is_full(receiving):
    site = receiving(node={"min_free_mb": 10**12})
    assert store_datasets(site.port, make_radiograph()) == [0xA700]
    assert not site.list_spooled_files()


def test_scp_leaves_no_file_after_a_failed_write(receiving, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError(28, "No space left on device")

    site, study = receiving(), make_study_attributes()
    with open_sender_association(site.port, [make_radiograph()]) as association:
        assert association.send_c_store(make_radiograph(**study)).Status == 0
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", raise_disk_full)
            response = association.send_c_store(make_radiograph(**study))
        assert (response.Status, "No space left" in response.ErrorComment) == (0xA700, True)
        assert len(list(site.config.spool_dir.glob("*/*"))) == 1


def test_scp_returns_out_of_resources_during_a_database_outage(receiving, postgres, postgres_url):
    site, image = receiving(database_url=postgres_url), make_radiograph()
    postgres.stop()
    try:
        assert store_datasets(site.port, image) == [0xA700]
    finally:
        postgres.start()
    assert store_datasets(site.port, image) == [0]
    site.wait_for_job(image, "queued")


def test_unmatched_study_is_skipped_and_can_be_retried_under_new_rules(new_site):
    site, image = new_site(rules=[{"name": "mr", "match": {"Modality": "MR"}, "questions": "ok?"}]), make_radiograph()
    with run_listener(site.config, threading.Event(), with_worker=False):
        store_datasets(site.port, image, document := make_instance())
        assert (
            site.wait_for_job(image, "skipped")["reason"]
            == 'no rule matches: rule "mr": Modality is \'CR\', expected "MR"'
        )
        assert site.wait_for_job(document, "skipped")["reason"] == "it has no image to ask about"
    assert len(site.list_events("skipped")) == 2
    site.settings["rules"][0]["match"] = {"Modality": "CR"}
    site.save()
    site.run("jobs", "retry", site.wait_for_job(image, "skipped")["job_id"])
    with run_listener(site.config, threading.Event(), with_worker=False):
        site.wait_for_job(image, "queued")


def test_shutdown_lets_an_active_association_finish(new_site, monkeypatch):
    monkeypatch.setattr("cotbox_clinic.node.network.storage_scp.DRAIN_IDLE_SECONDS", 60)
    site, study = new_site(), make_study_attributes()
    node = run_listener(site.config, threading.Event(), with_worker=False)
    node.__enter__()
    with open_sender_association(site.port, [make_ct_slice()]) as association, ThreadPoolExecutor() as pool:
        association.send_c_store(make_ct_slice(**study))
        stopped = pool.submit(node.__exit__, None, None, None)
        time.sleep(0.1)
        assert association.send_c_store(make_ct_slice(1, **study)).Status == 0
    stopped.result()
    assert len(site.list_spooled_files()) == 2


def encode_pdu(control, content):
    return struct.pack(">BxLLBB", 4, len(content) + 6, len(content) + 2, 1, control) + content


def read_data_set(encoded_pdus):
    acceptor_socket, sender_socket = socket.socketpair()

    def send_pdus():
        with sender_socket, suppress(OSError):
            sender_socket.sendall(encoded_pdus)

    threading.Thread(target=send_pdus).start()
    with acceptor_socket:
        receiver = Association(acceptor_socket)
        receiver._syntaxes = {1: uid.ExplicitVRLittleEndian}
        message = receiver.read_message()
        return message and b"".join(message.data)


COMMAND = encode_pdu(3, b"".join(struct.pack("<HHLH", 0, element, 2, 1) for element in (0x0100, 0x0110, 0x0800)))


@given(
    st.lists(
        st.sampled_from([0, 1, 2, 1000, MAX_PDU_LENGTH - 1, MAX_PDU_LENGTH, MAX_PDU_LENGTH + 1]), min_size=1, max_size=3
    )
)
def test_association_reassembles_fragments_of_any_size(sizes):
    fragments = [bytes([index]) * size for index, size in enumerate(sizes)]
    encoded_pdus = (
        COMMAND + b"".join(encode_pdu(0, fragment) for fragment in fragments[:-1]) + encode_pdu(2, fragments[-1])
    )
    assert read_data_set(encoded_pdus) == b"".join(fragments)


@given(st.integers(0, len(COMMAND) + 111))
def test_association_raises_for_a_truncated_data_set(length):
    with pytest.raises(AssociationError):
        read_data_set((COMMAND + encode_pdu(2, bytes(100)))[:length])


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 400), st.binary(max_size=8))
def test_read_identifiers_raises_or_returns_valid_values_for_a_damaged_header(offset, damage):
    encoded = encode(
        make_radiograph(StudyInstanceUID="1.2.3", SOPInstanceUID="1.2.4", SeriesInstanceUID="1.2.5"), False, True
    )
    damaged = encoded[:offset] + damage + encoded[offset + len(damage) :]
    with suppress(StoreRejectedError):
        identifiers = read_identifiers(BytesIO(damaged), uid.ExplicitVRLittleEndian, is_complete=True)
        assert (
            set(identifiers.study_uid) <= set("0123456789.")
            and "\0" not in identifiers.patient_id + identifiers.accession_number
        )
