"""The patient and study identifiers in a DICOM file that is truncated, damaged or only partly written."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from cotbox_clinic.domain.trail import Subject
from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.deflate import InflatingReader
from cotbox_clinic.imaging.dicom.element_scanner import ElementScanner
from cotbox_clinic.imaging.errors import DicomReadError

SUBJECT_KEYWORDS = {
    "patient_id": "PatientID",
    "patient_name": "PatientName",
    "accession_number": "AccessionNumber",
    "study_date": "StudyDate",
    "study_instance_uid": "StudyInstanceUID",
}
TAGS = {Tag(keyword) for keyword in ("SpecificCharacterSet", *SUBJECT_KEYWORDS.values())}
TRANSFER_SYNTAX_TAG, LAST_TAG = Tag("TransferSyntaxUID"), max(TAGS)
MAX_VALUE_BYTES = 1024


def read_subject(path: Path) -> Subject:
    """Return the identifiers that precede the first damage in `path`. Raises OSError if it cannot be read.

    A truncated value is left empty, because a prefix of one Patient ID can be another patient's.
    """
    with path.open("rb") as stream:
        header = Dataset()
        with suppress(DicomReadError, zlib.error):
            for element in _iterate_elements(stream):
                header[element.tag] = element
    values = {field: read_text(header, keyword) for field, keyword in SUBJECT_KEYWORDS.items()}
    return Subject(**{field: value.replace("\0", "").strip() for field, value in values.items()})


def read_common_subject(paths: Iterable[Path]) -> Subject:
    """Return the identifiers on which the readable files of `paths` agree; none if their Patient IDs differ."""
    subjects = []
    for path in paths:
        with suppress(OSError):
            subjects += [read_subject(path)] if path.is_file() else []
    values = {field: {getattr(subject, field) for subject in subjects} - {""} for field in SUBJECT_KEYWORDS}
    if len(values["patient_id"]) > 1:
        return Subject()
    return Subject(**{field: distinct.pop() for field, distinct in values.items() if len(distinct) == 1})


def _iterate_elements(stream: BinaryIO) -> Iterator[RawDataElement]:
    """Yield each complete top-level element in TAGS. Raises DicomReadError at the first damage."""
    scanner, syntax = ElementScanner(stream, little_endian=True), ""
    offset = 132 if scanner.peek_bytes(128, 4) == b"DICM" else 4 if scanner.peek_bytes(0, 4) == b"DICM" else 0
    for span in list(scanner.iterate_spans(offset, scanner.is_implicit(offset), group=b"\2\0")):
        offset = span.start + span.length
        if span.tag == TRANSFER_SYNTAX_TAG:
            stream.seek(span.start)
            syntax = stream.read(min(span.length, MAX_VALUE_BYTES)).decode("latin-1").strip("\0 ")
    is_deflated = syntax == uid.DeflatedExplicitVRLittleEndian
    is_little_endian = syntax != uid.ExplicitVRBigEndian if syntax else scanner.peek_bytes(offset, 2) != b"\0\x08"
    if is_deflated:
        stream.seek(offset)
        stream, offset = cast(BinaryIO, InflatingReader(stream)), 0
    scanner = ElementScanner(stream, is_little_endian, is_deflated)
    is_implicit = scanner.is_implicit(offset)
    for tag, vr, start, length, _ in scanner.iterate_spans(offset, is_implicit):
        if tag in TAGS and 0 < length <= MAX_VALUE_BYTES:
            stream.seek(start)
            if len(value := stream.read(length)) == length:
                yield RawDataElement(Tag(tag), vr, length, value, start, is_implicit, is_little_endian)
        if tag >= LAST_TAG:
            return
