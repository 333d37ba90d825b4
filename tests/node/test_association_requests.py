"""Nonconformant A-ASSOCIATE-RQ PDUs, with DCMTK's storescp as the oracle for which ones to accept."""

import socket
import struct
import threading

import pytest
from pynetdicom.pdu import A_ASSOCIATE_AC

from cotbox_clinic.node.server import run_listener
from tests.support.node_harness import NodeHarness, allocate_port, run_server

CR_STORAGE, IMPLICIT = b"1.2.840.10008.5.1.4.1.1.1", b"1.2.840.10008.1.2"
ACCEPT, REJECT = 2, 3


def encode_item(item_type, value):
    return struct.pack(">BxH", item_type, len(value)) + value


def encode_context(context_id=1, abstract_syntax=CR_STORAGE, transfer_syntaxes=(IMPLICIT,)):
    items = encode_item(0x30, abstract_syntax) + b"".join(encode_item(0x40, uid) for uid in transfer_syntaxes)
    return encode_item(0x20, bytes([context_id, 0, 0, 0]) + items)


def encode_request(calling=b"MODALITY", called=b"COTBOX", contexts=None, class_uid=b"2.25.1", sub_items=b""):
    user_information = encode_item(0x51, struct.pack(">L", 16384)) + encode_item(0x52, class_uid) + sub_items
    body = (
        struct.pack(">H2x16s16s32x", 1, called.ljust(16), calling.ljust(16))
        + encode_item(0x10, b"1.2.840.10008.3.1.1.1")
        + (encode_context() if contexts is None else contexts)
        + encode_item(0x50, user_information)
    )
    return struct.pack(">BxL", 1, len(body)) + body


def exchange_pdus(port, request):
    """Return the response PDU, or b"" if the acceptor closes the connection."""
    with socket.create_connection(("127.0.0.1", port), 30) as connection, connection.makefile("rb") as stream:
        connection.sendall(request)
        header = stream.read(6)
        return header + stream.read(int.from_bytes(header[2:]))


def get_accepted_context_ids(response):
    assert response[:1] == bytes([ACCEPT])
    pdu = A_ASSOCIATE_AC()
    pdu.decode(response[:10] + b"A" * 32 + response[42:])  # pynetdicom validates the echoed AE titles.
    return [context.context_id for context in pdu.presentation_context if context.result == 0]


@pytest.fixture(scope="module")
def storescp_port(tmp_path_factory):
    port = allocate_port()
    with run_server("storescp", port, port=port, directory=tmp_path_factory.mktemp("storescp")):
        yield port


@pytest.fixture(scope="module")
def node_port(tmp_path_factory):
    with (
        NodeHarness(tmp_path_factory.mktemp("home")) as site,
        run_listener(site.config, threading.Event(), with_worker=False),
    ):
        yield site.port


REQUESTS = {
    "conformant": {},
    "NUL-padded titles": {"calling": b"MODALITY".ljust(16, b"\0"), "called": b"COTBOX".ljust(16, b"\0")},
    "uninitialized bytes after NUL": {"calling": b"MODALITY\0\xcc\xcc\x07"},
    "Latin-1 title": {"calling": b"R\xd6NTGEN"},
    "backslash in title": {"called": b"A\\B"},
    "long version name": {"sub_items": encode_item(0x55, b"VENDOR_TOOLKIT_10.2.3")},
    "NUL-padded version name": {"sub_items": encode_item(0x55, b"VENDOR\0\0")},
    "empty version name": {"sub_items": encode_item(0x55, b"")},
    "unknown sub-item": {"sub_items": encode_item(0x5F, b"abcd")},
    "role out of range": {"sub_items": encode_item(0x54, struct.pack(">H", 6) + b"2.25.1\2\0")},
    "empty class UID": {"class_uid": b""},
    "NUL-padded UIDs": {"contexts": encode_context(1, CR_STORAGE + b"\0", [IMPLICIT + b"\0"])},
    "invalid transfer syntax": {"contexts": encode_context(1, CR_STORAGE, [b"\xff\xfe", b"", IMPLICIT])},
    "invalid abstract syntax": {"contexts": encode_context() + encode_context(3, b"\xff\xfe")},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_request_that_dcmtk_accepts_is_accepted(storescp_port, node_port, name):
    request = encode_request(**REQUESTS[name])
    assert get_accepted_context_ids(exchange_pdus(storescp_port, request)) == [1]
    response = exchange_pdus(node_port, request)
    assert get_accepted_context_ids(response) == [1]
    assert response[10:42] == request[10:42], "PS3.8 9.3.3: the AE title fields are echoed"


def test_allow_list_applies_to_the_title_without_padding(receiving):
    port = receiving(node={"allow": "MODALITY@127.0.0.1"}).port
    titles = b"MODALITY\0\0", b" MODALITY", b"MODALITY2\0", b"MODALITY\xd6", b"\0MODALITY", b""
    responses = [exchange_pdus(port, encode_request(calling=title))[0] for title in titles]
    assert responses == [ACCEPT, ACCEPT, REJECT, REJECT, REJECT, REJECT]


@pytest.mark.parametrize("contexts", [b"", encode_item(0x20, b""), b"\x20\0\xff\xff\1\0\0\0"])
def test_request_without_a_complete_presentation_context_is_refused(node_port, contexts):
    assert exchange_pdus(node_port, encode_request(contexts=contexts)) == b""
