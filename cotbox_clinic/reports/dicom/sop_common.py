"""The modules common to every object written: the source's patient and study, a new series, and the equipment.

highdicom's SOP classes are not used for these. They copy the source's header unchanged, so they raise or write an
invalid object for half of the real headers, and they load a 22 MB table.
"""

import re
from datetime import datetime, tzinfo
from functools import partial

from pydicom import DataElement, Dataset, FileMetaDataset, config
from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import DA, TM

from cotbox_clinic import __version__
from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.authorship import PRODUCT_NAME
from cotbox_clinic.reports.dicom.text import to_long_string, to_single_value
from cotbox_clinic.reports.dicom.uids import derive_series_uid

SERIES_NUMBERS = {"SR": 9001, "PR": 9002, "OT": 9003}


def create_instance(source: Dataset, sop_class_uid: str, modality: str, uid: str, description: str) -> Dataset:
    """Return an instance with SOP Instance UID `uid`, in a new series of the patient and study of `source`."""
    now = datetime.now().astimezone(_read_timezone(source))
    instance = Dataset()
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    instance.SpecificCharacterSet = "ISO_IR 192"
    instance.SOPClassUID = sop_class_uid
    instance.SOPInstanceUID = uid
    instance.InstanceNumber = 1
    instance.InstanceCreationDate = instance.SeriesDate = f"{now:%Y%m%d}"
    instance.InstanceCreationTime = instance.SeriesTime = f"{now:%H%M%S.%f}"
    instance.TimezoneOffsetFromUTC = f"{now:%z}"
    instance.ContentQualification = "RESEARCH"
    instance.Modality = modality
    instance.SeriesInstanceUID = derive_series_uid(uid)
    instance.SeriesNumber = SERIES_NUMBERS[modality]
    instance.SeriesDescription = description
    instance.Manufacturer = instance.ManufacturerModelName = PRODUCT_NAME
    instance.SoftwareVersions = __version__
    _copy_patient_and_study(source, instance)
    return instance


def build_item(**attributes: object) -> Dataset:
    """Return a sequence item with `attributes`, which are named by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def to_person_name(name: str) -> str:
    """Return a valid PN with all words of `name`: extra components join the fifth, and extra groups the third."""
    groups = to_single_value(name).rstrip("^= ").split("=", 2)
    components = (group.replace("=", " ").split("^", 4) for group in groups)
    return "=".join("^".join(part.replace("^", " ") for part in parts) for parts in components)


def _read_timezone(source: Dataset) -> tzinfo | None:
    """Return the zone that `source` states, or None for the local one.

    One offset applies to every time in an instance (PS3.3 C.12.1.1.8), including the Study Time copied from `source`.
    """
    offset = read_text(source, "TimezoneOffsetFromUTC")
    if re.fullmatch(r"[+-][01][0-9][0-5][0-9]", offset) and -1200 <= int(offset) <= 1400:
        return datetime.strptime(offset, "%z").tzinfo
    return None


def _copy_patient_and_study(source: Dataset, instance: Dataset) -> None:
    read_source_text = partial(read_text, source)

    def read_if_valid(pattern: str, keyword: str) -> str:
        """Return "" for an invalid value: a truncated or repaired one could identify another study."""
        return read_source_text(keyword) if re.fullmatch(pattern, read_source_text(keyword)) else ""

    # An archive indexes the object by these, so they are not truncated even if they exceed the VR's length.
    for keyword, vr, value in (
        ("PatientName", "PN", to_person_name(read_source_text("PatientName"))),
        ("PatientID", "LO", to_single_value(read_source_text("PatientID"))),
        ("StudyInstanceUID", "UI", read_source_text("StudyInstanceUID")),
        ("ReferringPhysicianName", "PN", to_person_name(read_source_text("ReferringPhysicianName"))),
    ):
        instance.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    instance.PatientBirthDate = _normalize_date_or_time(DA, read_source_text("PatientBirthDate"))
    instance.PatientSex = read_if_valid("[MFO]", "PatientSex")
    instance.StudyDate = _normalize_date_or_time(DA, read_source_text("StudyDate"))
    instance.StudyTime = _normalize_date_or_time(TM, read_source_text("StudyTime"))
    for keyword in ("AccessionNumber", "StudyID"):
        setattr(instance, keyword, read_if_valid(r"[^\\\x00-\x1f]{0,16}", keyword))
    for keyword in ("IssuerOfPatientID", "StudyDescription"):
        if value := read_source_text(keyword):
            setattr(instance, keyword, to_long_string(value))


def _normalize_date_or_time(value_type: type[DA] | type[TM], value: str) -> str:
    """Remove legacy separators from `value`. Return "" if it is not a valid date or time, such as 00000000."""
    value = re.sub(r"[-./]" if value_type is DA else ":", "", value)
    try:
        value_type(value)
    except ValueError:
        return ""
    return value if re.fullmatch(r"[12][0-9]{7}" if value_type is DA else r"[0-9]+(\.[0-9]+)?", value) else ""
