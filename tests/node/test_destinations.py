"""How the status of a C-STORE response or a STOW-RS response is classified and recorded."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cotbox_clinic.config import Node, Peer
from cotbox_clinic.node.network.clients import PeerRejectedError, PeerUnreachableError
from cotbox_clinic.node.outbox.destinations import send_instance
from tests.support.dicom_factories import make_instance
from tests.support.node_harness import Pacs

REFERENCED, FAILED, OTHER_FAILURES, WARNING, REASON = "00081199", "00081198", "0008119A", "00081196", "00081197"
JSON = "application/dicom+json"


@pytest.fixture(scope="module")
def storage_scp():
    with Pacs() as pacs:
        yield pacs


@pytest.fixture(scope="module")
def stow_server():
    """Answers each POST with `response`, a tuple of status, Content-Type and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, content_type, body = server.response
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.peer = Peer(url=f"http://127.0.0.1:{server.server_port}/dicom-web")
        yield server
        server.shutdown()


def encode_json(sequence, tag=None, code=None):
    item = {"00081155": {"vr": "UI", "Value": ["2.25.1"]}} | ({tag: {"vr": "US", "Value": [code]}} if tag else {})
    empty = {other: {"vr": "SQ"} for other in (REFERENCED, FAILED)}
    return json.dumps(empty | {sequence: {"vr": "SQ", "Value": [item]}})


def encode_xml(sequence, tag=None, code=None):
    attribute = f'<DicomAttribute tag="{tag}" vr="US"><Value number="1">{code}</Value></DicomAttribute>' if tag else ""
    return (
        '<NativeDicomModel xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM">'
        f'<DicomAttribute tag="{sequence}" vr="SQ"><Item number="1">{attribute}</Item></DicomAttribute>'
        "</NativeDicomModel>"
    )


def assert_outcome(peer, expected):
    """`expected` is an exception type, the code that the warning names, or "" for no warning."""
    if isinstance(expected, str):
        warning = send_instance(Node(), peer, make_instance()) or ""
        assert expected in warning and bool(warning) == bool(expected)
    else:
        with pytest.raises(expected):
            send_instance(Node(), peer, make_instance())


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0, ""),
        *((status, f"0x{status:04X}") for status in (0x0001, 0x0107, 0x0116, 0xB000, 0xB006, 0xB007, 0xBFFF, 0x0111)),
        *((status, PeerUnreachableError) for status in (0xA700, 0xA7FF, 0x0213)),
        *((status, PeerRejectedError) for status in (0x0110, 0x0122, 0x0124, 0xA900, 0xC000, 0xD000)),
    ],
)
def test_c_store_status_is_classified(storage_scp, status, expected):
    storage_scp.status = status
    assert_outcome(Peer(address=storage_scp.address), expected)


@pytest.mark.parametrize(
    ("content_type", "encode"),
    [
        (JSON, encode_json),
        (f"{JSON}; charset=utf-8", encode_json),
        ('Application/JSON;charset="UTF-8"', lambda *arguments: f"[{encode_json(*arguments)}]"),
        ("application/dicom+xml; charset=utf-8", encode_xml),
    ],
)
@pytest.mark.parametrize(
    ("status", "content", "expected"),
    [
        (200, [REFERENCED], ""),
        (200, [REFERENCED, WARNING, 0xB000], "0xB000"),
        (202, [REFERENCED, WARNING, 0xB006], "0xB006"),
        (202, [REFERENCED], "HTTP 202"),
        (409, [FAILED, REASON, 0x0111], "0x0111"),
        (409, [FAILED, REASON, 0xA700], PeerUnreachableError),
        (409, [OTHER_FAILURES, REASON, 0xA710], PeerUnreachableError),
        (202, [FAILED, REASON, 0xA700], PeerUnreachableError),
        (409, [FAILED, REASON, 0x0122], PeerRejectedError),
        (409, [FAILED, REASON, 0xB00F], PeerRejectedError),
        (409, [REFERENCED], PeerRejectedError),
        (200, [FAILED], PeerRejectedError),
    ],
)
def test_stow_response_is_classified(stow_server, content_type, encode, status, content, expected):
    stow_server.response = status, content_type, encode(*content)
    assert_outcome(stow_server.peer, expected)


@pytest.mark.parametrize(
    ("status", "content_type", "body", "expected"),
    [
        (200, "text/html", "<html>Sign in</html>", PeerUnreachableError),
        (200, JSON, "", PeerUnreachableError),
        (200, JSON, "[]", PeerUnreachableError),
        (200, JSON, f'{{"{REFERENCED}": 1}}', PeerUnreachableError),
        (409, "text/plain", "Conflict", PeerRejectedError),
        (409, JSON, "{", PeerRejectedError),
        (415, "text/plain", "", PeerRejectedError),
        (503, "text/plain", "", PeerUnreachableError),
    ],
)
def test_stow_response_without_a_confirmation_is_not_a_delivery(stow_server, status, content_type, body, expected):
    stow_server.response = status, content_type, body
    assert_outcome(stow_server.peer, expected)
