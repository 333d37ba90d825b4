"""The degree of post-processing of a radiograph (PS3.3 C.7.6.1.1.2)."""

import re
from enum import IntEnum

from pydicom import Dataset

from cotbox_clinic.imaging.dicom.attributes import read_first_item, read_text, read_values
from cotbox_clinic.imaging.metadata import read_normalized_text

SUBTRACTION_PATTERN = re.compile(r"\b(SUBTRACT\w*|BONE|SOFT ?TISSUE|CLEARREAD|RIBS? SUPPRESS\w*)\b")
ENHANCEMENT_PATTERN = re.compile(r"\b(ENHANCE\w*|EDGE|SHARPEN\w*|UNSHARP|COMPANION|INVERTED)\b")


class ProcessingLevel(IntEnum):
    ORIGINAL = 0
    DERIVED = 1
    """Image Type is DERIVED. Some devices label every image so, including a separate exposure."""
    ENHANCED = 2
    SUBTRACTED = 3
    """Bone or soft tissue was removed from the image."""


def read_processing_level(header: Dataset) -> ProcessingLevel:
    derivation_code = read_normalized_text(read_first_item(header, "DerivationCodeSequence"), "CodeMeaning")
    description = (
        f"{read_normalized_text(header, 'ImageType', 'SeriesDescription', 'DerivationDescription')} {derivation_code}"
    )
    if SUBTRACTION_PATTERN.search(description):
        return ProcessingLevel.SUBTRACTED
    # These attributes also hold presets and clinical notes, so a match lowers the priority but does not exclude.
    notes = read_normalized_text(header, "AcquisitionDeviceProcessingDescription", "ImageComments")
    if ENHANCEMENT_PATTERN.search(f"{description} {notes}") or SUBTRACTION_PATTERN.search(notes):
        return ProcessingLevel.ENHANCED
    return (
        ProcessingLevel.DERIVED
        if read_normalized_text(header, "ImageType").startswith("DERIVED")
        else ProcessingLevel.ORIGINAL
    )


def read_source_uids(header: Dataset) -> tuple[str, ...]:
    """Return the SOP Instance UIDs of the other images from which this image was derived."""
    items = (item for item in read_values(header, "SourceImageSequence") if isinstance(item, Dataset))
    uids = (read_text(item, "ReferencedSOPInstanceUID") for item in items)
    return tuple(uid for uid in uids if uid and uid != read_text(header, "SOPInstanceUID"))
