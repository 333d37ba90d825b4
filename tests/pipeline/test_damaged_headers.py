import random

import pytest
from pydicom import dcmwrite, uid

from cotbox_clinic.domain.trail import Subject
from cotbox_clinic.pipeline.damaged_headers import read_common_subject, read_subject
from tests.imaging.conftest import invalid_value_tolerance  # noqa: F401
from tests.support.dicom_factories import make_item, make_radiograph, save_dataset

EXPECTED = {
    "study_date": "20260102",
    "accession_number": "ACC123",
    "patient_name": "Müller^Zoë",
    "patient_id": "P1234567",
    "study_instance_uid": "2.25.12345",
}
SYNTAXES = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian


def write_file(path, syntax=uid.ExplicitVRLittleEndian):
    dataset = make_radiograph(
        4,
        4,
        SpecificCharacterSet="ISO_IR 192",
        StudyDate="20260102",
        AccessionNumber="ACC123",
        PatientName="Müller^Zoë",
        PatientID="P1234567",
        StudyInstanceUID="2.25.12345",
        ReferencedStudySequence=[make_item(PatientID="NESTED")],
    )
    dataset.file_meta.TransferSyntaxUID = syntax
    dcmwrite(path, dataset, enforce_file_format=True)
    return path.read_bytes()


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_truncated_file_gives_exactly_its_complete_values(tmp_path, syntax):
    content = write_file(path := tmp_path / "image.dcm", syntax)
    for length in range(len(content)):
        path.write_bytes(content[:length])
        expected = {field: value for field, value in EXPECTED.items() if value.encode() in content[:length]}
        assert read_subject(path) == Subject(**expected), length


def test_truncated_deflated_file_is_read(tmp_path):
    content = write_file(path := tmp_path / "image.dcm", uid.DeflatedExplicitVRLittleEndian)
    path.write_bytes(content[:-20])
    assert read_subject(path) == Subject(**EXPECTED)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_random_damage_never_raises_and_keeps_the_values_before_it(tmp_path, syntax):
    content, generator = write_file(path := tmp_path / "image.dcm", syntax), random.Random(0)
    patient_id_end = content.index(b"P1234567") + 8
    for _ in range(300):
        offset = generator.randrange(len(content))
        path.write_bytes(content[:offset] + generator.randbytes(4) + content[offset + 4 :])
        subject = read_subject(path)
        assert offset < patient_id_end or (subject.patient_id, subject.accession_number) == ("P1234567", "ACC123")


def test_common_subject_has_only_the_values_on_which_all_files_agree(tmp_path):
    first, second, other = (
        save_dataset(make_radiograph(PatientID=patient_id, AccessionNumber=f"A{index}"), tmp_path / f"{index}.dcm")
        for index, patient_id in enumerate(["P1", "P1", "P2"])
    )
    (tmp_path / "notes.txt").write_text("Not a DICOM file.")
    assert read_common_subject([first, tmp_path / "notes.txt", tmp_path / "absent", tmp_path]).accession_number == "A0"
    subject = read_common_subject([first, second])
    assert (subject.patient_id, subject.accession_number) == ("P1", "")
    assert read_common_subject([first, other]) == Subject()
