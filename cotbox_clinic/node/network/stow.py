"""The STOW-RS request for one instance, and its Store Instances Response Module (PS3.18 10.5 and Annex I).

dicomweb-client discards the payload of a 409 response, and of any response whose media type has a parameter.
"""

import json
import secrets
from io import BytesIO
from typing import NamedTuple
from xml.etree import ElementTree

from pydicom import Dataset

from cotbox_clinic.config import Node, Peer
from cotbox_clinic.node.network.clients import open_web_session

REFERENCED_SOP_SEQUENCE, FAILED_SOP_SEQUENCE, OTHER_FAILURES_SEQUENCE = "00081199", "00081198", "0008119A"
WARNING_REASON, FAILURE_REASON = "00081196", "00081197"


class StowResponse(NamedTuple):
    """The lists hold one reason code for each sequence item, or 0 for an item that has none."""

    http_status: int
    stored_reasons: list[int]
    failure_reasons: list[int]


def post_instance(node: Node, peer: Peer, dataset: Dataset) -> StowResponse:
    """Post `dataset` to `peer.url`. An HTTP error status other than 409 raises as in `open_web_session`."""
    dataset.save_as(buffer := BytesIO())
    boundary = secrets.token_hex(16)
    prefix, suffix = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n", f"\r\n--{boundary}--\r\n"
    headers = {
        "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
        "Accept": "application/dicom+json",
    }
    with open_web_session(peer) as session:
        response = session.post(
            f"{(peer.url or '').rstrip('/')}/studies",
            data=prefix.encode() + buffer.getvalue() + suffix.encode(),
            headers=headers,
            timeout=node.timeout_seconds,
        )
        if response.status_code != 409:
            response.raise_for_status()
    is_xml = response.headers.get("Content-Type", "").partition(";")[0].strip().lower().endswith("xml")
    read_reasons = _read_xml_reasons if is_xml else _read_json_reasons
    try:
        stored = read_reasons(response.content, REFERENCED_SOP_SEQUENCE, WARNING_REASON)
        failed = read_reasons(response.content, FAILED_SOP_SEQUENCE, FAILURE_REASON)
        failed += read_reasons(response.content, OTHER_FAILURES_SEQUENCE, FAILURE_REASON)
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError):  # Not a Store Instances Response Module.
        stored, failed = [], []
    return StowResponse(response.status_code, stored, failed)


def _read_json_reasons(payload: bytes, sequence_tag: str, reason_tag: str) -> list[int]:
    module = json.loads(payload)
    items = (module[0] if isinstance(module, list) else module).get(sequence_tag, {}).get("Value") or []
    return [int((item.get(reason_tag, {}).get("Value") or [0])[0] or 0) for item in items]


def _read_xml_reasons(payload: bytes, sequence_tag: str, reason_tag: str) -> list[int]:
    items = ElementTree.fromstring(payload).findall(f"*[@tag='{sequence_tag}']/{{*}}Item")
    return [int(item.findtext(f"*[@tag='{reason_tag}']/{{*}}Value") or 0) for item in items]
