"""Comparing the headers of two copies of an instance."""

from collections.abc import Iterable

from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import STR_VR

from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.metadata import read_image_metadata
from cotbox_clinic.node.ingest.conditions import get_attribute_values
from cotbox_clinic.node.ingest.identifiers import hash_strings

# The attributes that determine where a report is filed and what the model is shown. Their digest is stored, so after a
# change to this list an identical copy passes for a corrected one.
REPORTED_KEYWORDS = (
    "AccessionNumber",
    "IssuerOfPatientID",
    "PatientBirthDate",
    "PatientAge",
    "PatientSex",
    "StudyDate",
    "SeriesInstanceUID",
    "PatientOrientation",
    "Laterality",
    "ImageLaterality",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "RescaleSlope",
    "RescaleIntercept",
    "WindowCenter",
    "WindowWidth",
    "PresentationLUTShape",
)
# An archive changes these when it transcodes or serves an instance.
TRANSPORT_TAGS = frozenset(
    Tag(keyword)
    for keyword in (
        "SpecificCharacterSet",
        "RetrieveAETitle",
        "InstanceAvailability",
        "DerivationDescription",
        "PhotometricInterpretation",
        "PlanarConfiguration",
        "LossyImageCompression",
        "LossyImageCompressionRatio",
        "LossyImageCompressionMethod",
    )
)


def compute_header_digest(header: Dataset) -> str:
    """Return a digest that changes if a correction of `header` requires a new report."""
    kind = read_image_metadata(header)
    is_inverted = read_text(header, "PhotometricInterpretation") == "MONOCHROME1"
    values = (read_text(header, keyword) for keyword in REPORTED_KEYWORDS)
    return hash_strings(kind.modality, kind.body_part, kind.view_position, str(is_inverted), *values)


def have_equal_attributes(first: Dataset, second: Dataset, rule_tags: Iterable[BaseTag]) -> bool:
    """Compare the public top-level attributes and `rule_tags`, except sequences, binary values and `TRANSPORT_TAGS`."""
    public_tags = {tag for tag in (*first.keys(), *second.keys()) if tag.element and not tag.is_private}
    text_tags = {tag for tag in public_tags - TRANSPORT_TAGS if _has_text_value(tag)}
    return all(
        get_attribute_values(first, tag) == get_attribute_values(second, tag) for tag in {*text_tags, *rule_tags}
    )


def _has_text_value(tag: BaseTag) -> bool:
    return dictionary_has_tag(tag) and dictionary_VR(tag) in STR_VR
