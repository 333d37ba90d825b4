"""The report that retracts a study's earlier reports after the sender has corrected or rejected their images."""

from collections.abc import Sequence

from highdicom import sr
from pydicom import Dataset

from cotbox_clinic.imaging.dicom.authorship import PRODUCT_NAME
from cotbox_clinic.reports.dicom import codes
from cotbox_clinic.reports.dicom.measurement_group import build_evaluations
from cotbox_clinic.reports.dicom.sr import build_container, create_measurement_report, set_predecessors
from cotbox_clinic.reports.dicom.uids import derive_uid


def build_retraction(source: Dataset, predecessor_uids: Sequence[str], reason: str) -> Dataset:
    """Return a TID 1500 report without answers, for the patient and study of `source`.

    It references no image, because the images now belong to another patient or were rejected.

    Args:
        source: The retracted report, or another data set with its patient and study attributes.
        predecessor_uids: The SOP Instance UIDs of the retracted reports, newest first.
        reason: The cause of the retraction, without patient identifiers.
    """
    notice = (
        f"RETRACTED. Disregard the earlier {PRODUCT_NAME} reports that this one replaces, and any presentation state "
        f"or key image that came with them. Not for diagnosis. Reason: {reason}."
    )
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid(PRODUCT_NAME), manufacturer_name=PRODUCT_NAME)
    evaluations = build_evaluations((codes.STATUS, codes.STATUSES["withdrawn"]), (codes.NOTICE, notice))
    content = [build_container(codes.QUALITATIVE_EVALUATIONS, evaluations)]
    uid = derive_uid(predecessor_uids[0], "retraction")
    report = create_measurement_report(source, uid, "AI answers RETRACTED", [device], content)
    report.PreliminaryFlag = "FINAL"
    set_predecessors(report, predecessor_uids)
    return report
