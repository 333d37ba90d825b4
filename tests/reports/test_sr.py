import re

import pytest
from highdicom import sr
from hypothesis import given
from hypothesis import strategies as st
from pydicom import DataElement, config, dcmread
from pydicom.data import get_charset_files
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code

from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.imaging.dicom.authorship import is_own_output
from cotbox_clinic.reports.dicom import codes
from cotbox_clinic.reports.dicom.text import escape_invalid_characters, to_long_string
from tests.reports.factories import MODEL, make_report, make_statement, save_report
from tests.reports.oracles import find_content_items, get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories

UNANSWERED = {"answer": None, "reason": "too unsure"}


def test_report_with_every_status_is_valid_and_readable_by_highdicom(tmp_path):
    source = dicom_factories.make_radiograph()
    statements = (
        make_statement(source, "1"),
        make_statement(source, "2", answer="No."),
        make_statement(source, "3", status="indeterminate", **UNANSWERED),
        make_statement(source, "4", status="out_of_scope", box=None, confidence=None, **UNANSWERED),
        make_statement(source, "5", question="Which lung?", answer="left", finding=None, confidence="uncalibrated"),
    )
    path = save_report(make_report(source, *statements), tmp_path)
    assert get_validation_errors(path) == []
    parsed = sr.srread(path)
    groups = parsed.content.get_planar_roi_measurement_groups()
    assert [group.tracking_identifier for group in groups] == ["1", "2", "3", "5"]
    assert groups[0].roi.value.tolist() == [[10, 20], [31, 20], [31, 45], [10, 45], [10, 20]]
    assert read_content_values(parsed, "Answer status") == [
        "Answered",
        "Answered",
        "Indeterminate",
        "Out of scope",
        "Answered",
    ]
    assert read_content_values(parsed, "Coded answer") == ["Yes", "No", "Undetermined", "Undetermined"]
    assert read_content_values(parsed, "Answer") == ["yes", "No.", "left"]
    assert read_content_values(parsed, "Confidence") == ["0.93", "0.93", "0.93", "uncalibrated"]
    assert read_content_values(parsed, "Finding Site") == ["Pleura"] * 4 + ["Lung"]
    assert (parsed.VerificationFlag, parsed.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
    assert "Not for diagnosis" in read_content_values(parsed, "Notice")[0]
    assert parsed.StudyInstanceUID == source.StudyInstanceUID
    assert is_own_output(parsed) and not is_own_output(source)


@pytest.mark.parametrize(
    ("question", "answer", "finding", "label"),
    [
        ("is there effusion?", "yes", "Pleural effusion", 'Yes - "is there effusion?" (AI, 0.93)'),
        ("is there effusion?", "no", None, 'No - region examined for "is there effusion?" (AI, 0.93)'),
        ("is there effusion?", None, None, 'Indeterminate - region examined for "is there effusion?" (AI)'),
        ("is it free of effusion?", "yes", None, 'Yes - region examined for "is it free of effusion?" (AI, 0.93)'),
        ("is it free of effusion?", "no", "Pleural effusion", 'No - abnormal: "is it free of effusion?" (AI, 0.93)'),
        ("is there effusion?", "cannot tell", None, 'cannot tell - "is there effusion?" (AI, 0.93)'),
        ("is there a large effusion?", "no", None, 'No - "is there a large effusion?" (AI, 0.93)'),
        ("is the effusion resolved?", "yes", None, 'Yes - "is the effusion resolved?" (AI, 0.93)'),
        ("where is the effusion?", "none", None, 'none - region examined for "where is the effusion?" (AI, 0.93)'),
    ],
)
def test_only_positive_answer_is_coded_as_finding(question, answer, finding, label):
    source = dicom_factories.make_radiograph()
    status = "answered" if answer else "indeterminate"
    written = make_report(source, make_statement(source, question=question, answer=answer, status=status))
    assert read_content_values(written, "Finding") == [finding or "Imaging Region of Interest"]
    assert read_content_values(written, "Finding asked about") == ["Pleural effusion"]
    assert read_content_values(written, "Comment") == [label]


@pytest.mark.parametrize(
    ("question", "modality", "body_part", "name"),
    [
        ("is there edema?", "CR", "CHEST", "pulmonary_edema"),
        ("is there edema?", "DX", "", "pulmonary_edema"),
        ("is there edema?", "CT", "HEAD", None),
        ("is there edema?", "MR", "", None),
        ("is there effusion?", "CR", "KNEE", None),
        ("is there pleural effusion?", "CT", "ABDOMEN", "pleural_effusion"),
        ("is there a mass?", "MR", "HEAD", "mass"),
        ("what is this?", "CR", "CHEST", None),
    ],
)
def test_thoracic_finding_code_applies_only_to_chest_images(question, modality, body_part, name):
    assert codes.find_coded_finding(question, ImageMetadata(modality=modality, body_part=body_part)) == name


def test_each_algorithm_is_identified(tmp_path):
    grounder = MODEL.model_copy(update={"name": "C:\\" + "模型" * 40, "weights": "other"})
    path = save_report(
        make_report(dicom_factories.make_radiograph(), model=MODEL.model_copy(update={"grounder": grounder})), tmp_path
    )
    assert get_validation_errors(path) == []
    first, second = dcmread(path).ContributingEquipmentSequence
    assert first.PurposeOfReferenceCodeSequence[0].CodeValue == "109102"
    assert (first.ManufacturerModelName, first.SoftwareVersions[2]) == (MODEL.name, MODEL.adapter_sha256)
    assert first.DeviceUID == find_content_items(dcmread(path), "Device Observer UID")[0].UID != second.DeviceUID


def test_frame_number_is_written_only_for_multi_frame_images(tmp_path):
    for source, frame in ((dicom_factories.make_cine(5), 4), (dicom_factories.make_radiograph(NumberOfFrames=1), None)):
        path = save_report(make_report(source, make_statement(source, frame=frame or 1)), tmp_path)
        assert get_validation_errors(path) == []
        assert read_regions(dcmread(path)) == [(source.SOPInstanceUID, frame, (10, 20, 31, 45))]


@pytest.mark.parametrize("text", ["≥5 mm? 胸水はありますか 🫁 هل يوجد", 'a\\b "c" <d> =e\r\nf', "長" * 1000])
def test_unicode_text_round_trips(text, tmp_path):
    source = dicom_factories.make_radiograph(SpecificCharacterSet="ISO_IR 100")
    path = save_report(make_report(source, make_statement(source, question=text, answer=text)), tmp_path)
    assert get_validation_errors(path) == []
    assert read_content_values(dcmread(path), "Question") == read_content_values(dcmread(path), "Answer") == [text]


def test_control_characters_are_escaped(tmp_path):
    source = dicom_factories.make_radiograph()
    text = "a\0\a\t\x1b[2J\x7f\x9b\udc80z"
    path = save_report(make_report(source, make_statement(source, question=text, answer=text, reason=" ")), tmp_path)
    assert get_validation_errors(path) == []
    assert read_content_values(dcmread(path), "Answer") == [r"a\x00\x07\t\x1b[2J\x7f\x9b\udc80z"]


@given(st.text(st.characters(exclude_categories=())))
def test_text_conversion_gives_valid_values(text):
    assert not re.search(r"[\x00-\x09\x0b\x0c\x0e-\x1f\x7f-\x9f]", escape_invalid_characters(text).encode().decode())
    assert len(to_long_string(text * 9).encode()) <= 64
    assert not re.search(r"[\x00-\x1f\\]", to_long_string(text))


@pytest.mark.parametrize("name", ["Arab", "Fren", "Greek", "H31", "H32", "Hbrw", "I2", "Russ", "X1", "X2"])
def test_patient_name_round_trips_in_every_character_set(name, tmp_path):
    source = dcmread(get_charset_files(f"chr{name}.dcm")[0])
    path = save_report(make_report(source), tmp_path)
    assert get_validation_errors(path) == []
    assert str(dcmread(path).PatientName) == str(source.PatientName).rstrip("=")
    assert not str(source.PatientName).isascii()


@pytest.mark.parametrize(
    ("keyword", "vr", "stored", "written"),
    [
        ("StudyDate", "DA", "00000000", ""),
        ("StudyDate", "DA", "1997.04.24", "19970424"),
        ("StudyDate", "DA", "20230230", ""),
        ("PatientBirthDate", "DA", "1970+1+1", ""),
        ("StudyTime", "TM", "14:04:38", "140438"),
        ("StudyTime", "TM", "250000", ""),
        ("PatientSex", "CS", "Male", ""),
        ("AccessionNumber", "SH", "1" * 17, ""),
        ("PatientName", "PN", "a^b^c^d^e^f", "a^b^c^d^e f"),
        ("PatientName", "PN", "a\\b", "a/b"),
        ("PatientID", "LO", "12\\34\a", "12/34/x07"),
        ("PatientID", "LO", None, ""),
    ],
)
def test_invalid_source_header_gives_valid_report(keyword, vr, stored, written, tmp_path):
    source = dicom_factories.make_radiograph(**{keyword: None})
    if stored is not None:
        source.add(DataElement(keyword, vr, stored, validation_mode=config.IGNORE))
    path = save_report(make_report(source), tmp_path)
    assert get_validation_errors(path) == []
    assert str(dcmread(path)[keyword].value) == written


def test_codes_match_pydicom_dictionary():
    used = {each for each in vars(codes).values() if isinstance(each, Code)} | set(codes.SITE_CODES.values())
    used |= {*codes.FINDING_CODES.values(), *codes.LATERALITIES.values(), *codes.PRESENCES.values()}
    unlisted = set()
    for code in used:
        if code.scheme_designator in ("DCM", "SCT", "NCIt"):
            concepts = getattr(standard, code.scheme_designator).concepts.values()
            meanings = {each.meaning.removesuffix(" (attribute)") for each in concepts if each.value == code.value}
            assert not meanings or code.meaning in meanings
            unlisted |= set() if meanings else {code}
    # SNOMED CT concepts that no DICOM context group has. Their last digit is a Verhoeff check.
    assert len(unlisted) <= 8 and all(_has_valid_verhoeff_digit(code.value) for code in unlisted), unlisted


def _has_valid_verhoeff_digit(digits):
    check = 0
    for index, digit in enumerate(map(int, reversed(digits))):
        for _ in range(index % 8):
            digit = int("1576283094"[digit])
        product = check + digit if check < 5 else check - digit
        check = product % 5 + 5 * ((check < 5) != (digit < 5))
    return check == 0
