"""Reading the header of a DICOM file, with or without a preamble, and locating its pixel data."""

import io
import logging
import stat
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset, FileMetaDataset, config, uid
from pydicom.dataelem import DataElement, RawDataElement, empty_value_for_VR
from pydicom.filereader import read_sequence_item
from pydicom.tag import BaseTag

from cotbox_clinic.imaging.dicom.attributes import read_first_item, read_text
from cotbox_clinic.imaging.dicom.deflate import InflatingReader
from cotbox_clinic.imaging.dicom.element_scanner import PIXEL_KEYWORDS, ElementScanner, ElementSpan
from cotbox_clinic.imaging.errors import ArchiveError, DicomReadError, NotAnImageError, translate_read_errors

PER_FRAME_GROUPS_TAG = 0x52009230
# zip, gzip, 7z and RAR.
ARCHIVE_SIGNATURES = (b"PK\3\4", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!")
FIRST_GROUPS = (b"\2\0", b"\x08\0", b"\0\x08", b"\0\0")

_tolerance_lock = threading.Lock()
_tolerance_depth = 0
_saved_settings = ExitStack()


@contextmanager
def tolerate_invalid_values() -> Iterator[None]:
    """Disable pydicom's read validation, warnings and log records, which quote values such as patient names.

    Every entry point that reads DICOM data runs inside this context. The settings are process-wide, so they apply to
    all threads. Contexts may nest or overlap, and the last one to exit restores the previous settings.
    """
    global _tolerance_depth
    with _tolerance_lock:
        if _tolerance_depth == 0:
            settings, logger = config.settings, logging.getLogger("pydicom")
            _saved_settings.enter_context(warnings.catch_warnings())
            _saved_settings.callback(setattr, settings, "reading_validation_mode", settings.reading_validation_mode)
            _saved_settings.callback(logger.setLevel, logger.level)
            settings.reading_validation_mode = config.IGNORE
            logger.setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
        _tolerance_depth += 1
    try:
        yield
    finally:
        with _tolerance_lock:
            _tolerance_depth -= 1
            if _tolerance_depth == 0:
                _saved_settings.close()


@dataclass(frozen=True)
class DicomFile:
    header: Dataset
    syntax: uid.UID
    stream: BinaryIO
    size: int | None
    """The length of `stream` in bytes, or None if it is deflated."""
    pixel_span: ElementSpan | None
    frame_items: Sequence[bytes | memoryview]

    @property
    def little_endian(self) -> bool:
        return self.syntax != uid.ExplicitVRBigEndian

    def read_frame_groups(self, frame_number: int) -> "FrameGroups":
        """Return the functional groups of the 1-based `frame_number`."""
        per_frame = None
        if frame_number <= len(self.frame_items):
            implicit = bool(self.header.original_encoding[0])
            per_frame = read_sequence_item(
                io.BytesIO(self.frame_items[frame_number - 1]), implicit, self.little_endian, "latin_1"
            )
        return FrameGroups(
            per_frame or Dataset(), read_first_item(self.header, "SharedFunctionalGroupsSequence"), self.header
        )


@dataclass(frozen=True)
class FrameGroups:
    per_frame: Dataset
    shared: Dataset
    header: Dataset

    def __getitem__(self, keyword: str) -> Dataset:
        """Return the per-frame or shared functional group `keyword`, or else the top level of the header."""
        return read_first_item(self.per_frame, keyword) or read_first_item(self.shared, keyword) or self.header


@contextmanager
def open_dicom_file(path: Path) -> Iterator[DicomFile]:
    """Open `path`. Read errors, also in the `with` body, are raised as UnreadableFileError."""
    with translate_read_errors(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NotAnImageError("it is a folder, not a file" if path.is_dir() else "it is not a regular file")
        if not status.st_size:
            raise DicomReadError("the file is empty")
        with path.open("rb") as stream:
            yield _parse_file(stream, status.st_size, path.suffix.lower() == ".dcm")


def read_header(path: Path) -> Dataset:
    """Return the elements that precede the pixel data. Raises UnreadableFileError."""
    with open_dicom_file(path) as file:
        return file.header


def _parse_file(stream: BinaryIO, size: int | None, has_dcm_suffix: bool) -> DicomFile:
    scanner = ElementScanner(stream, little_endian=True)
    starts_with_dataset = _is_dataset_start(scanner.peek_bytes(0, 8))
    # Without a preamble, offset 128 is inside a value, which may also contain "DICM".
    has_preamble = scanner.peek_bytes(128, 4) == b"DICM" and (
        not starts_with_dataset or scanner.peek_bytes(132, 2) in FIRST_GROUPS
    )
    offset = 132 if has_preamble else 4 if scanner.peek_bytes(0, 4) == b"DICM" else 0
    if not (offset or starts_with_dataset):
        if scanner.peek_bytes(0, 8).startswith(ARCHIVE_SIGNATURES):
            message = "it is a compressed archive, not a DICOM file"
            raise DicomReadError(message) if has_dcm_suffix else ArchiveError(message)
        raise (DicomReadError if has_dcm_suffix else NotAnImageError)("it is not a DICOM file")

    spans = list(scanner.iterate_spans(offset, scanner.is_implicit(offset), group=b"\2\0"))
    file_meta = FileMetaDataset(_read_elements(stream, spans, implicit=False, little_endian=True))
    offset = spans[-1].start + spans[-1].length if spans else offset
    syntax = uid.UID(read_text(file_meta, "TransferSyntaxUID") or _guess_syntax(scanner, offset))
    little_endian = syntax != uid.ExplicitVRBigEndian
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        stream.seek(offset)
        stream, offset, size = cast(BinaryIO, InflatingReader(stream)), 0, None

    scanner = ElementScanner(stream, little_endian, deflated=size is None)
    implicit = scanner.is_implicit(offset)
    spans = list(scanner.iterate_spans(offset, implicit))
    pixel_span = spans.pop() if spans and spans[-1].tag in PIXEL_KEYWORDS else None
    if not spans:
        raise DicomReadError("the file is truncated: it holds no data set")
    header = _read_elements(stream, spans, implicit, little_endian)
    file_meta.TransferSyntaxUID = syntax
    header.file_meta = file_meta
    return DicomFile(header, syntax, stream, size, pixel_span, _slice_frame_items(header, spans))


def _is_dataset_start(head: bytes) -> bool:
    """Return whether `head` starts a short element of group 0, 2 or 8, as a file without a preamble does."""
    if len(head) < 8 or head[:2] not in FIRST_GROUPS or not any(head):
        return False
    return min(head[2:4]) == 0 and (head[4:6].isupper() or head[5:].count(0) == 3 or head[4:7].count(0) == 3)


def _guess_syntax(scanner: ElementScanner, offset: int) -> str:
    head = scanner.peek_bytes(offset, 8)
    if head[:2] == b"\0\x08" or head == b"\0\0\0\0\0\0\0\4":
        return uid.ExplicitVRBigEndian
    return uid.ImplicitVRLittleEndian if scanner.is_implicit(offset) else uid.ExplicitVRLittleEndian


def _read_elements(stream: BinaryIO, spans: list[ElementSpan], implicit: bool, little_endian: bool) -> Dataset:
    elements: dict[BaseTag, DataElement | RawDataElement] = {}
    for tag, vr, start, length, _ in spans:
        stream.seek(start)
        value = stream.read(length) if length else cast(bytes | None, empty_value_for_VR(vr, raw=True))
        if value is not None and len(value) < length:
            raise DicomReadError("the file is truncated within its header")
        elements[BaseTag(tag)] = RawDataElement(BaseTag(tag), vr, length, value, start, implicit, little_endian)
    dataset = Dataset(elements)
    dataset.set_original_encoding(implicit, little_endian)
    return dataset


def _slice_frame_items(header: Dataset, spans: list[ElementSpan]) -> list[memoryview]:
    """Return the encoded functional groups of each frame, so that a frame can be parsed without the others."""
    span = next((span for span in spans if span.tag == PER_FRAME_GROUPS_TAG), None)
    if span is None or not span.items:
        return []
    encoded = memoryview(cast(bytes, header.get_item(PER_FRAME_GROUPS_TAG).value))
    starts = [offset - span.start for offset in span.items]
    return [encoded[start:end] for start, end in zip(starts, [*starts[1:], span.length], strict=True)]
