"""IHE IOCM rejection notes: Key Object Selection documents that declare instances invalid."""

from pydicom import Dataset
from pydicom.uid import KeyObjectSelectionDocumentStorage
from sqlalchemy import Connection, select

from cotbox_clinic.imaging.dicom.attributes import read_first_item, read_text, read_values
from cotbox_clinic.node.ingest.identifiers import hash_strings
from cotbox_clinic.node.tables import AnyRow, arrivals, rejections

# Document titles of DICOM CID 7010. Data Retention Policy Expired (113039) does not make an image invalid.
REASONS = {
    "113001": "the sender rejected an image for quality reasons",
    "113037": "the sender rejected an image for patient safety reasons",
    "113038": "the sender rejected an image for an incorrect modality worklist entry",
}


def read_rejections(header: Dataset) -> dict[str, str]:
    """Return the reason by `images.uid` for each instance that `header` rejects. Empty for any other object."""
    if read_text(header, "SOPClassUID") != KeyObjectSelectionDocumentStorage:
        return {}
    title = read_first_item(header, "ConceptNameCodeSequence")
    reason = REASONS.get(read_text(title, "CodeValue"))
    if reason is None or read_text(title, "CodingSchemeDesignator") != "DCM":
        return {}
    return {
        hash_strings(read_text(instance, "ReferencedSOPInstanceUID")): reason
        for study in read_values(header, "CurrentRequestedProcedureEvidenceSequence")
        for series in read_values(study, "ReferencedSeriesSequence")
        for instance in read_values(series, "ReferencedSOPSequence")
    }


def load_rejections(connection: Connection, arrival: AnyRow) -> dict[str, str]:
    """Return the recorded rejections for the Study Instance UID and Patient ID of `arrival`.

    They do not apply under another Patient ID, where the sender may store the same instances again as a correction.
    """
    query = select(rejections.c.uid, rejections.c.reason).join(arrivals, arrivals.c.id == rejections.c.arrival)
    same_study = (arrivals.c.study_uid == arrival.study_uid) & (arrivals.c.patient_id == arrival.patient_id)
    return {row.uid: row.reason for row in connection.execute(query.where(same_study))}
