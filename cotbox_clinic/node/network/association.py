"""The acceptor of a DICOM association (PS3.8), on a blocking socket.

pynetdicom's classes negotiate. Data sets are streamed here, because its acceptor polls on two threads, reads 4 kB
at a time, and buffers each instance in memory or in the temporary directory.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader, BytesIO

from pydicom.filereader import data_element_generator
from pydicom.uid import UID, AllTransferSyntaxes, ExplicitVRLittleEndian
from pynetdicom.pdu import A_ASSOCIATE_AC
from pynetdicom.pdu_primitives import (
    A_ASSOCIATE,
    ImplementationClassUIDNotification,
    ImplementationVersionNameNotification,
    MaximumLengthNotification,
)
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import ServiceClass, StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from cotbox_clinic import __version__
from cotbox_clinic.node.network.association_request import AE_TITLES, decode_request

IMPLEMENTATION_UID = UID("2.25.290661585572802770349733901073153815451")
IMPLEMENTATION_NAME = f"COTBOX_{__version__}"[:16]
VERIFICATION_SOP_CLASS = UID("1.2.840.10008.1.1")
MAX_PDU_LENGTH = 1 << 20
# JPIP and SMPTE instances contain only a reference to their pixel data.
TRANSFER_SYNTAXES = {uid: uid.name for uid in AllTransferSyntaxes if not uid.name.startswith(("JPIP", "SMPTE"))} | {
    # Newer than pydicom's dictionary.
    UID("1.2.840.10008.1.2.4.110"): "JPEG XL Lossless",
    UID("1.2.840.10008.1.2.4.111"): "JPEG XL JPEG Recompression",
    UID("1.2.840.10008.1.2.4.112"): "JPEG XL",
}
# pynetdicom returns the base ServiceClass for unknown SOP classes: private, retired and new ones.
SUPPORTED_SERVICE_CLASSES = (VerificationServiceClass, StorageServiceClass, ServiceClass)

ASSOCIATE_RQ, ASSOCIATE_AC, ASSOCIATE_RJ, P_DATA_TF, RELEASE_RQ, RELEASE_RP, ABORT = 1, 2, 3, 4, 5, 6, 7
C_STORE, C_ECHO = 0x0001, 0x0030
# Elements of group 0000 (PS3.7 E.1).
SOP_CLASS, COMMAND_FIELD, MESSAGE_ID, RESPONDED_MESSAGE_ID, DATA_SET_TYPE = 0x0002, 0x0100, 0x0110, 0x0120, 0x0800
STATUS, ERROR_COMMENT, SOP_INSTANCE = 0x0900, 0x0902, 0x1000
NO_DATA_SET = b"\x01\x01"
MAX_COMMAND_BYTES = 1 << 16
TLS_HANDSHAKE_RECORD = 0x16


class AssociationError(OSError):
    """The connection failed, or the peer violated the upper layer protocol."""


@dataclass(frozen=True)
class DimseMessage:
    context_id: int
    transfer_syntax: UID
    command: dict[int, bytes]
    data: Iterator[bytes]

    @property
    def command_field(self) -> int:
        return int.from_bytes(self.command[COMMAND_FIELD], "little")

    def get_uid(self, element: int) -> str:
        return self.command.get(element, b"").decode("latin-1").rstrip("\0 ")


class Association:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._stream = BufferedReader(socket.SocketIO(connection, "rb"), 1 << 16)
        self._syntaxes: dict[int, UID] = {}
        self._ae_titles = b""
        self._fragments = self._read_fragments()

    def close(self) -> None:
        self._stream.close()

    def read_request(self) -> A_ASSOCIATE | None:
        """Return None if the peer closes the connection without sending data, as a TCP health check does."""
        if not self._stream.peek(1):
            return None
        pdu_type, length = struct.unpack(">BxL", self._read_exactly(6))
        if pdu_type == TLS_HANDSHAKE_RECORD:
            raise AssociationError("it spoke TLS to a port without TLS")
        if pdu_type != ASSOCIATE_RQ or length > MAX_PDU_LENGTH:
            raise AssociationError("the first PDU is not a DICOM A-ASSOCIATE-RQ")
        body = self._read_exactly(length)
        self._ae_titles = body[AE_TITLES]
        try:
            return decode_request(body)
        except ValueError as error:
            raise AssociationError(f"malformed A-ASSOCIATE-RQ: {error}") from error

    def accept_request(self, request: A_ASSOCIATE) -> None:
        results = [_negotiate_context(context) for context in request.presentation_context_definition_list]
        self._syntaxes = {result.context_id or 0: result.transfer_syntax[0] for result in results if result.result == 0}
        length, implementation = MaximumLengthNotification(), ImplementationClassUIDNotification()
        version = ImplementationVersionNameNotification()
        length.maximum_length_received = MAX_PDU_LENGTH
        implementation.implementation_class_uid = IMPLEMENTATION_UID
        version.implementation_version_name = IMPLEMENTATION_NAME
        response = A_ASSOCIATE()
        response.application_context_name = UID("1.2.840.10008.3.1.1.1")
        response.presentation_context_definition_results_list = results
        response.user_information = [length, implementation, version]
        body = bytearray(A_ASSOCIATE_AC(response).encode()[6:])
        body[AE_TITLES] = self._ae_titles  # PS3.8 9.3.3: identical to the fields of the request.
        self._send_pdu(ASSOCIATE_AC, bytes(body))

    def reject_request(self, result: int, source: int, reason: int) -> None:
        self._send_pdu(ASSOCIATE_RJ, bytes([0, result, source, reason]))

    def send_abort(self) -> None:
        with suppress(OSError):
            self._send_pdu(ABORT, bytes(4))

    def read_message(self) -> DimseMessage | None:
        """Return the next message, or None once the peer has released the association."""
        encoded = b""
        for context_id, is_command, is_last, fragment in self._fragments:
            encoded += fragment
            if not is_command:
                raise AssociationError(f"expected a command PDV, got a data set PDV in context {context_id}")
            if context_id not in self._syntaxes:
                raise AssociationError(f"presentation context {context_id} was not accepted")
            if len(encoded) > MAX_COMMAND_BYTES:
                raise AssociationError(f"the command set exceeds MAX_COMMAND_BYTES={MAX_COMMAND_BYTES}")
            if is_last:
                command = _decode_command(encoded)
                data = iter(()) if command[DATA_SET_TYPE] == NO_DATA_SET else self._read_data_set()
                return DimseMessage(context_id, self._syntaxes[context_id], command, data)
        return None

    def send_response(self, message: DimseMessage, status: int, comment: str = "") -> None:
        for _ in message.data:  # Discard the remainder of a data set that was rejected before its end.
            pass
        elements = {
            SOP_CLASS: message.command.get(SOP_CLASS, b""),
            COMMAND_FIELD: struct.pack("<H", message.command_field | 0x8000),
            RESPONDED_MESSAGE_ID: message.command[MESSAGE_ID],
            DATA_SET_TYPE: NO_DATA_SET,
            STATUS: struct.pack("<H", status),
            ERROR_COMMENT: comment.encode("ascii", "replace")[:64],
            SOP_INSTANCE: message.command.get(SOP_INSTANCE, b""),
        }
        body = b"".join(_encode_element(element_number, value) for element_number, value in elements.items() if value)
        command = _encode_element(0, struct.pack("<L", len(body))) + body
        self._send_pdu(P_DATA_TF, struct.pack(">LBB", len(command) + 2, message.context_id, 0b11) + command)

    def _read_data_set(self) -> Iterator[bytes]:
        for _, is_command, is_last, fragment in self._fragments:
            if is_command:
                break
            yield fragment
            if is_last:
                return
        raise AssociationError("the data set ended before its last fragment")

    def _read_fragments(self) -> Iterator[tuple[int, bool, bool, bytes]]:
        """Yield (context_id, is_command, is_last, fragment). A PDV above MAX_PDU_LENGTH is split."""
        while True:
            pdu_type, remaining_bytes = struct.unpack(">BxL", self._read_exactly(6))
            if pdu_type == RELEASE_RQ:
                self._read_exactly(4)
                self._send_pdu(RELEASE_RP, bytes(4))
                return
            if pdu_type != P_DATA_TF:
                raise AssociationError(
                    "the peer sent A-ABORT" if pdu_type == ABORT else f"unexpected PDU type {pdu_type}"
                )
            while remaining_bytes:
                length, context_id, control = struct.unpack(">LBB", self._read_exactly(6))
                remaining_bytes -= length + 4
                if length < 2 or remaining_bytes < 0:
                    raise AssociationError(f"invalid PDV length {length} in a P-DATA-TF PDU")
                for size in range(length - 2, -1, -MAX_PDU_LENGTH):
                    is_last = bool(control & 2) and size < MAX_PDU_LENGTH
                    yield context_id, bool(control & 1), is_last, self._read_exactly(min(size, MAX_PDU_LENGTH))

    def _read_exactly(self, size: int) -> bytes:
        try:
            content = self._stream.read(size)
        except OSError as error:  # Callers treat any other OSError as a disk error.
            raise AssociationError(
                "read timed out" if isinstance(error, TimeoutError) else "connection lost"
            ) from error
        if len(content) < size:
            raise AssociationError("the peer closed the connection")
        return content

    def _send_pdu(self, pdu_type: int, body: bytes) -> None:
        self.connection.sendall(struct.pack(">BxL", pdu_type, len(body)) + body)
        # With Nagle's algorithm, a sender would wait 40 ms per instance for the delayed ACK.
        if quick_ack := getattr(socket, "TCP_QUICKACK", None):
            self.connection.setsockopt(socket.IPPROTO_TCP, quick_ack, 1)


def _negotiate_context(proposed: PresentationContext) -> PresentationContext:
    """Accept the first supported transfer syntax, which is usually the instance's own, to avoid transcoding."""
    supported_syntaxes = [uid for uid in proposed.transfer_syntax if uid in TRANSFER_SYNTAXES]
    result = PresentationContext()
    result.context_id, result.abstract_syntax = proposed.context_id, proposed.abstract_syntax or UID("")
    result.transfer_syntax = [supported_syntaxes[0] if supported_syntaxes else ExplicitVRLittleEndian]
    is_supported = (
        proposed.abstract_syntax and uid_to_service_class(proposed.abstract_syntax) in SUPPORTED_SERVICE_CLASSES
    )
    result.result = 3 if not is_supported else 0 if supported_syntaxes else 4
    return result


def _decode_command(encoded: bytes) -> dict[int, bytes]:
    try:
        command = {
            raw.tag.element: bytes(raw.value or b"") for raw in data_element_generator(BytesIO(encoded), True, True)
        }
    except Exception as error:
        raise AssociationError("the command set cannot be decoded") from error
    if any(len(command.get(element, b"")) != 2 for element in (COMMAND_FIELD, MESSAGE_ID, DATA_SET_TYPE)):
        raise AssociationError("the command set lacks Command Field, Message ID or Command Data Set Type")
    return command


def _encode_element(element_number: int, value: bytes) -> bytes:
    value += b" " * (len(value) % 2)
    return struct.pack("<HHL", 0, element_number, len(value)) + value
