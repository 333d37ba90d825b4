"""Classification of an image from its header. Sites populate different attributes, so each value has fallbacks."""

import re
from typing import Literal

from pydicom import Dataset, uid

from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.domain.projections import find_named_view, is_unknown_view
from cotbox_clinic.imaging.age import read_age_years
from cotbox_clinic.imaging.dicom.attributes import read_first_item, read_text, read_values
from cotbox_clinic.imaging.dicom.reader import FrameGroups
from cotbox_clinic.imaging.geometry import read_plane
from cotbox_clinic.imaging.orientation import read_orientation

RADIOGRAPH_MODALITIES = ("CR", "DX", "RG")
SEXES: dict[str, Literal["", "female", "male"]] = {"F": "female", "M": "male"}

CHEST_PATTERN = re.compile(r"\b(CHEST|TH?[OÓ]RAX|TORACE|CXR|LUNGS?)\b")
LOCALIZER_PATTERN = re.compile(
    r"\b(LOCALI[SZ]ER|(AAHEAD |AA)?SCOUT|TOPOGRAM|SURVIEW|SCANOGRAM|SURVEY|3 ?PL(ANE)? LOC)\b"
)
DOSE_REPORT_PATTERN = re.compile(
    r"\b(DOSE ?(REPORT|INFO|RECORD|SUMMARY|SHEET)|PATIENT PROTOCOL|CT SOM\d PROT|EXAM PROTOCOL)\b"
)
COMPANION_PATTERN = re.compile(r"\b(SUPPRESS\w*|SUBTRACT\w*|CLEARREAD|SOFT TISSUE|BONE|ENHANCE\w*)\b")
SLIDE_ANCILLARY_PATTERN = re.compile(r"\b(LABEL|OVERVIEW|THUMBNAIL)\b")


def read_normalized_text(header: Dataset, *keywords: str) -> str:
    """Return the values of `keywords` in upper case, with each run of non-alphanumeric characters as one space."""
    # Not `read_text`, which removes escape sequences: stored study keys are digests of this function's result.
    text = " ".join(str(value) for keyword in keywords for value in read_values(header, keyword))
    return " ".join(re.findall(r"[^\W_]+", text.upper()))


def read_image_metadata(header: Dataset, groups: FrameGroups | None = None) -> ImageMetadata:
    """Read the metadata. A radiograph's empty body part or view is inferred from its codes and descriptions.

    `groups` selects the frame whose orientation is read. The default is the top level of `header`.
    """
    modality = read_text(header, "Modality").upper()
    body_part = read_text(header, "BodyPartExamined").upper()
    body_part = body_part or read_normalized_text(read_first_item(header, "AnatomicRegionSequence"), "CodeMeaning")
    view = read_text(header, "ViewPosition").upper()
    if modality in RADIOGRAPH_MODALITIES:
        if CHEST_PATTERN.search(
            body_part or read_normalized_text(header, "SeriesDescription", "ProtocolName", "StudyDescription")
        ):
            body_part = "CHEST"
        if is_unknown_view(view):
            view = _infer_view_position(header) or view
    groups = groups or FrameGroups(Dataset(), Dataset(), header)
    plane = read_plane(groups) if modality in ("CT", "MR") else None
    return ImageMetadata(
        modality=modality,
        body_part=body_part,
        view_position=view,
        orientation=read_orientation(groups, modality in RADIOGRAPH_MODALITIES),
        age_years=read_age_years(header),
        plane=plane.axis if plane else "",
        sex=SEXES.get(read_text(header, "PatientSex").upper(), ""),
    )


def _infer_view_position(header: Dataset) -> str:
    for description in (
        read_text(read_first_item(header, "ViewCodeSequence"), "CodeMeaning"),
        read_text(header, "SeriesDescription"),
        read_text(header, "AcquisitionDeviceProcessingDescription"),
    ):
        if view := find_named_view(description):
            return view
    directions = {direction[0] for direction in read_normalized_text(header, "PatientOrientation").split()}
    if directions & {"H", "F"}:
        return "LATERAL" if directions & {"A", "P"} else "FRONTAL" if directions & {"L", "R"} else ""
    return ""


def describe_ancillary_image(header: Dataset) -> str | None:
    """Return the type of a non-diagnostic image, such as "a localizer", or None for a diagnostic one."""
    modality, image_type = read_text(header, "Modality").upper(), read_normalized_text(header, "ImageType")
    description = f"{image_type} {read_normalized_text(header, 'SeriesDescription')}"
    if DOSE_REPORT_PATTERN.search(description):
        return "a dose report"
    # A "survey" or "scout" radiograph is diagnostic.
    if LOCALIZER_PATTERN.search(description) if modality in ("CT", "MR") else "LOCALIZER" in image_type:
        return "a localizer"
    if modality == "SM" and SLIDE_ANCILLARY_PATTERN.search(image_type):
        return "a slide's label or overview"
    return None


def is_low_priority_image(header: Dataset) -> bool:
    """Return True for a secondary capture, a FOR PROCESSING image, or a radiograph's processed copy."""
    if f"{read_text(header, 'SOPClassUID')}.".startswith(f"{uid.SecondaryCaptureImageStorage}."):
        return True
    companion = read_text(header, "Modality") in RADIOGRAPH_MODALITIES and COMPANION_PATTERN.search(
        read_normalized_text(header, "SeriesDescription")
    )
    return bool(companion) or read_normalized_text(header, "PresentationIntentType") == "FOR PROCESSING"


def read_scanner_name(header: Dataset) -> str:
    return " ".join(
        filter(None, (read_text(header, name) for name in ("Manufacturer", "ManufacturerModelName", "StationName")))
    )
