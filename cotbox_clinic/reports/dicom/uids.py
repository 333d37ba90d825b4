"""Derived UIDs for the objects written, and replacements for a source's unusable UIDs."""

import json
import re
import uuid

from pydicom import Dataset, uid

NAMESPACE = uuid.UUID("7f0c1d52-9b1e-4c57-a0a4-3d6f1c8e52b9")
# CR, DX, MG, intra-oral, CT, MR, US, Secondary Capture, visible light and PET.
SINGLE_FRAME_CLASS = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(1(\.[1-3](\.1)?)?|2|4|6(\.1)?|7|77\.1\.[1-4]|128)")


def derive_uuid(*parts: str) -> uuid.UUID:
    """Return a UUID that depends only on `parts`."""
    return uuid.uuid5(NAMESPACE, json.dumps(parts))


def derive_uid(*parts: str) -> str:
    """Return a UID under the root 2.25, which needs no registration (PS3.5 B.2)."""
    return f"2.25.{derive_uuid(*parts).int}"


def derive_series_uid(sop_instance_uid: str) -> str:
    """Each object has its own series, because OHIF shows only the last report of a series."""
    return derive_uid(sop_instance_uid, "series")


def repair_uids(header: Dataset, frame_count: int, study_seed: str, instance_seed: str) -> list[str]:
    """Replace each absent, overlong or non-numeric UID in `header`, and return the keywords of those replaced.

    A UID with a leading zero or an unregistered root is kept: archives accept it, and replacing it would separate the
    report from its image. A private SOP class is replaced, because DCMTK rejects a report that references one. So is a
    single-frame class if `frame_count` > 1, because a reference to that class cannot have a frame number.
    """
    repaired_keywords = []
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID"):
        value = str(header.get(keyword) or header.file_meta.get(f"MediaStorage{keyword}") or "")
        pattern = r"1\.2\.840\.10008(\.[0-9]+)+" if keyword == "SOPClassUID" else r"[0-9]+(\.[0-9]+)+"
        contradicts_frame_count = keyword == "SOPClassUID" and frame_count > 1 and SINGLE_FRAME_CLASS.fullmatch(value)
        if contradicts_frame_count or len(value) > 64 or not re.fullmatch(pattern, value):
            repaired_keywords.append(keyword)
            seed = (study_seed, instance_seed) if keyword == "SOPInstanceUID" else (study_seed,)
            value = derive_uid(keyword, value) if value else derive_uid(keyword, *seed)
            if keyword == "SOPClassUID":
                multi_frame = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
                value = multi_frame if frame_count > 1 else uid.SecondaryCaptureImageStorage
        header.add_new(keyword, "UI", value)
    return repaired_keywords
