"""Sending one instance to a destination: by C-STORE, by STOW-RS or into a directory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import build_context
from pynetdicom.status import STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from cotbox_clinic.config import Node, Peer
from cotbox_clinic.node.network.association import VERIFICATION_SOP_CLASS
from cotbox_clinic.node.network.clients import (
    PeerRejectedError,
    PeerUnreachableError,
    open_association,
    open_web_client,
)
from cotbox_clinic.node.network.stow import StowResponse, post_instance
from cotbox_clinic.reports import artifacts

SENT_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
DUPLICATE_SOP_INSTANCE, RESOURCE_LIMITATION = 0x0111, 0x0213


def send_instance(node: Node, peer: Peer, dataset: Dataset) -> str:
    """Store `dataset` at `peer`, and return the peer's warning, or an empty string if there is none.

    Raises:
        PeerUnreachableError: The peer is unavailable, and a retry may succeed.
        PeerRejectedError: The peer rejected this instance.
    """
    if peer.address:
        with open_association(node, peer, [build_context(dataset.SOPClassUID, [*SENT_SYNTAXES])]) as association:
            status = association.send_c_store(dataset).get("Status") if association.is_established else None
        return _check_dimse_status(status)
    if peer.folder:
        with _translate_write_errors(peer.folder):
            artifacts.publish_report(
                artifacts.stage_report(dataset, peer.folder, f"{dataset.Modality}-{dataset.SOPInstanceUID}")
            )
            artifacts.sync_directory(peer.folder)
        return ""
    return _check_stow_response(post_instance(node, peer, dataset))


def check_connectivity(node: Node, peer: Peer) -> str:
    """Test `peer` without sending a report, and return a description of the test. Raises as `send_instance` does."""
    if peer.address:
        with open_association(node, peer, [build_context(VERIFICATION_SOP_CLASS)]) as association:
            _check_dimse_status(association.send_c_echo().get("Status") if association.is_established else None)
        return "answers C-ECHO"
    if peer.folder:
        with _translate_write_errors(peer.folder):
            peer.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=peer.folder).close()
        return "can be written to"
    with open_web_client(node, peer) as client:
        client.search_for_studies(search_filters={"StudyInstanceUID": "2.25.1"})
    return "answers QIDO-RS"


def _check_dimse_status(status: int | None) -> str:
    """Classify `status` by PS3.7 Annex C: 0001, 0107, 0116 and Bxxx are warnings."""
    if status is None:
        raise PeerUnreachableError("the association ended without a response")
    if code_to_category(status) == STATUS_WARNING:
        return f"stored with warning {_describe_status(status)}"
    return _check_failure_status(status) if status else ""


def _check_stow_response(response: StowResponse) -> str:
    # A Failure Reason is a failure even in the range Bxxx, which servers use for codes of their own.
    if any(response.failure_reasons):
        return _check_failure_status(max(response.failure_reasons))
    if response.failure_reasons or response.http_status == 409:
        raise PeerRejectedError(f"the peer returned HTTP {response.http_status} without a Failure Reason; not stored")
    if not response.stored_reasons:
        raise PeerUnreachableError("the response does not confirm the instance; check the url")
    if reason := max(response.stored_reasons):
        return f"stored with warning {_describe_status(reason)}"
    return "stored with warning HTTP 202 and no Warning Reason" if response.http_status == 202 else ""


def _check_failure_status(status: int) -> str:
    """Raise, unless `status` means that the peer has the instance already."""
    if status == DUPLICATE_SOP_INSTANCE:
        return f"stored earlier: {_describe_status(status)}"
    if status >> 8 == 0xA7 or status == RESOURCE_LIMITATION:
        raise PeerUnreachableError(f"the peer is out of resources (status 0x{status:04X})")
    raise PeerRejectedError(f"the peer returned {_describe_status(status)}")


def _describe_status(status: int) -> str:
    # The peer's Error Comment is omitted: it may name the patient, and this text goes into the audit chain.
    _, meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", ""))
    return f"status 0x{status:04X}" + (f" ({meaning})" if meaning else "")


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerUnreachableError(f"cannot write into {directory}: {error.strerror}") from error
