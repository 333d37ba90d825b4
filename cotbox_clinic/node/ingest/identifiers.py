"""Reading and validating the identifiers of an incoming instance, and encoding its File Meta Information."""

import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from pydicom.filereader import read_dataset
from pydicom.tag import BaseTag, Tag
from pydicom.uid import UID, ExplicitVRBigEndian, ImplicitVRLittleEndian

from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.authorship import is_own_output
from cotbox_clinic.imaging.metadata import read_normalized_text
from cotbox_clinic.node.network.association import IMPLEMENTATION_UID

INVALID_UID, OUT_OF_RESOURCES, SOP_CLASS_MISMATCH, CANNOT_UNDERSTAND = 0x0117, 0xA700, 0xA900, 0xC000
UID_KEYWORDS = ("SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
TEXT_KEYWORDS = ("PatientID", "AccessionNumber", "PatientName", "Manufacturer", "ManufacturerModelName")
IDENTIFIER_TAGS: list[BaseTag | int] = [Tag(keyword) for keyword in (*UID_KEYWORDS, *TEXT_KEYWORDS)]
LAST_IDENTIFIER_TAG = int(Tag("SeriesInstanceUID"))


class StoreRejectedError(Exception):
    """The instance was not stored. `status` is the C-STORE status. The message contains no patient identifier."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class InstanceIdentifiers(NamedTuple):
    study: str
    study_uid: str
    patient_id: str
    accession_number: str
    is_own_report: bool


def hash_strings(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:32]


def get_encoding_flags(syntax: UID) -> tuple[bool, bool]:
    """Return (is_implicit_vr, is_little_endian). pydicom's UID properties raise for an unknown transfer syntax."""
    return syntax == ImplicitVRLittleEndian, syntax != ExplicitVRBigEndian


def read_identifiers(stream: BinaryIO, syntax: UID, is_complete: bool) -> InstanceIdentifiers | None:
    """Read the identifiers from the start of an encoded data set. Raises StoreRejectedError if they are invalid.

    Returns None if `stream` ends before the last identifier and `is_complete` is False.
    """
    is_past_last_tag = False

    def should_stop(tag: BaseTag, _vr: str | None, _length: int) -> bool:
        nonlocal is_past_last_tag
        is_past_last_tag = int(tag) > LAST_IDENTIFIER_TAG
        return is_past_last_tag

    try:
        header = read_dataset(
            stream, *get_encoding_flags(syntax), stop_when=should_stop, defer_size=1024, specific_tags=IDENTIFIER_TAGS
        )
        sop_uid, study_uid, series_uid = (
            str(header.get(keyword) or "").replace("\0", "").strip() for keyword in UID_KEYWORDS
        )
        # Normalized as in a trail, so that a purge matches both with the same Patient ID.
        patient_id, accession_number = (
            read_text(header, keyword).replace("\0", "").strip() for keyword in TEXT_KEYWORDS[:2]
        )
        patient_name = read_normalized_text(header, "PatientName")
        is_own_report = is_own_output(header)
    except Exception as error:
        if is_complete or is_past_last_tag:
            raise StoreRejectedError(CANNOT_UNDERSTAND, "the data set cannot be read") from error
        return None
    if not (is_complete or is_past_last_tag):
        return None
    if not (sop_uid and study_uid):
        raise StoreRejectedError(SOP_CLASS_MISMATCH, "the data set lacks its Study or SOP Instance UID")
    validate_uids(sop_uid, study_uid, series_uid or "0")
    return InstanceIdentifiers(
        hash_strings(study_uid, patient_id, patient_name), study_uid, patient_id, accession_number, is_own_report
    )


def validate_uids(*uids: str) -> None:
    # Leading zeros violate PS3.5 9.1, but old equipment writes them and they are harmless.
    if not all(len(uid) <= 64 and re.fullmatch(r"[0-9]+(\.[0-9]+)*", uid) for uid in uids):
        raise StoreRejectedError(INVALID_UID, "a UID is not up to 64 digits and dots")


def inflate_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for chunk in chunks:
            while not decompressor.eof and (output := decompressor.decompress(chunk, 1 << 20)):
                yield output
                chunk = decompressor.unconsumed_tail
    except zlib.error as error:
        raise StoreRejectedError(CANNOT_UNDERSTAND, "the deflated data set is damaged") from error
    if not decompressor.eof:
        raise StoreRejectedError(CANNOT_UNDERSTAND, "the deflated data set is truncated")


def encode_file_meta(sop_class: str, sop_instance: str, syntax: UID) -> bytes:
    """Encode the preamble and group 0002 (PS3.10 7.1). pydicom's writer would double the time of a small C-STORE."""
    group = struct.pack("<HH2sxxL2s", 2, 1, b"OB", 2, b"\0\1")
    for element, uid in ((0x02, sop_class), (0x03, sop_instance), (0x10, syntax), (0x12, IMPLEMENTATION_UID)):
        value = uid.encode() + b"\0" * (len(uid) % 2)
        group += struct.pack("<HH2sH", 2, element, b"UI", len(value)) + value
    return struct.pack("<128x4sHH2sHL", b"DICM", 2, 0, b"UL", 4, len(group)) + group
