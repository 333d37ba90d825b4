"""Reports are published only after their trails are committed."""

import gc
import hashlib
from pathlib import Path

import imagecodecs
import psutil
import pytest
from pydicom import DataElement, dcmread, uid

from cotbox_clinic.audit import load_trail
from cotbox_clinic.database import begin_read_snapshot
from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.imaging import limits
from tests.imaging.encoding import encapsulate_frames
from tests.reports.oracles import get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories
from tests.support.fake_model import FakePredictor


@pytest.fixture
def path(tmp_path):
    return dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=(10, 20, 22, 28)), tmp_path / "chest.dcm")


def test_answer_study_writes_one_report_and_a_trail_per_question(answer, engine, path):
    outcome = answer(path, "is there effusion?", "are you unsure?")
    report = dcmread(outcome.report.path)
    assert read_content_values(report, "Tracking Identifier") == [trail.trail_id for trail in outcome.trails]
    assert read_content_values(report, "Answer") == ["yes"]
    assert hashlib.sha256(Path(outcome.report.path).read_bytes()).hexdigest() == outcome.report.sha256
    with begin_read_snapshot(engine) as connection:
        first, second = (load_trail(connection, trail.trail_id) for trail in outcome.trails)
    assert (first, second) == outcome.trails
    assert first.subject.pixel_sha256 == hashlib.sha256(dcmread(path).PixelData).hexdigest()
    assert first.image.rendering["voi"] == {"center": 2048, "width": 4096, "function": "LINEAR", "source": "file"}
    assert set(first.seconds) == {"render", "examine", "report"} and first.versions["pydicom"]
    assert (second.answer, second.examination.raw_answer) == (None, "yes")


def test_files_are_hidden_before_commit_and_removed_on_rollback(answer, path, tmp_path):
    output_directory = tmp_path / "out"

    def fail_commit(connection, outcome):
        assert len(list(output_directory.iterdir())) == 3 and not list(output_directory.glob("[!.]*"))
        raise ConnectionError

    with pytest.raises(ConnectionError):
        answer(path, out=output_directory, on_commit=fail_commit, presentation_state=True, key_image=True, picture=True)
    assert not list(output_directory.iterdir())


@pytest.fixture
def list_open_images():
    """Disables garbage collection, so that only the pipeline can close a file."""
    gc.collect()
    gc.disable()
    yield lambda: [file.path for file in psutil.Process().open_files() if file.path.endswith(".dcm")]
    gc.enable()


def test_answer_study_closes_image_file(answer, path, list_open_images):
    answer(path)
    assert list_open_images() == []


@pytest.mark.parametrize(
    "step",
    [
        "tests.support.fake_model.FakePredictor.predict_baseline",
        "cotbox_clinic.reports.statement.ImageReference.from_header",
    ],
)
def test_failure_between_frames_closes_image_file(answer, tmp_path, list_open_images, monkeypatch, step):
    monkeypatch.setattr(step, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as failure:
        answer(dicom_factories.save_dataset(dicom_factories.make_cine(3), tmp_path / "cine.dcm"))
    assert failure.tb and list_open_images() == []  # The traceback keeps every generator alive.


def test_report_omits_confidence_of_withheld_answer(answer, path):
    outcome = answer(path, "are you unsure?", "is there effusion?")
    assert read_content_values(dcmread(outcome.report.path), "Confidence") == ["0.93"]
    assert [trail.confidence for trail in outcome.trails] == [0.55, 0.93]
    uncalibrated = answer(path, "are you unsure?", examiner=FakePredictor(calibrated=False))
    assert read_content_values(dcmread(uncalibrated.report.path), "Confidence") == ["uncalibrated"]


def test_report_references_its_predecessor(answer, path):
    first = answer(path).report
    (study,) = dcmread(answer(path, predecessors=[first.sop_instance_uid]).report.path).PredecessorDocumentsSequence
    assert study.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID == first.sop_instance_uid


def test_positive_answer_is_given_despite_a_damaged_exposure(answer, tmp_path):
    study = dicom_factories.make_study_attributes()
    truncated = encapsulate_frames(
        dicom_factories.make_radiograph(**study),
        uid.JPEGLSLossless,
        imagecodecs.jpegls_encode(dicom_factories.make_gradient())[:60],
    )
    damaged = dicom_factories.save_dataset(truncated, tmp_path / "pa")
    dicom_factories.save_dataset(
        dicom_factories.make_radiograph(ViewPosition="AP", patch=(10, 20, 22, 28), **study), tmp_path / "ap"
    )
    outcome = answer(tmp_path)
    assert "1 of them could be examined" in outcome.examined and "1 file(s) could not be read" in outcome.examined
    assert (list(outcome.unreadable), outcome.trails[0].status) == ([damaged], "answered")


def test_unusable_source_uids_are_replaced_and_reported(answer, tmp_path):
    source = dicom_factories.make_radiograph(StudyInstanceUID=None, SeriesInstanceUID="ANONYMIZED")
    outcome = answer(dicom_factories.save_dataset(source, tmp_path / "1"))
    assert get_validation_errors(outcome.report.path) == []
    assert "no usable SeriesInstanceUID, StudyInstanceUID" in outcome.examined
    assert read_regions(dcmread(outcome.report.path))[0][0] == source.SOPInstanceUID


@pytest.mark.parametrize("sop_class", [uid.SecondaryCaptureImageStorage, uid.CTImageStorage, "1.3.46.670589.2.3.1.1"])
def test_frame_reference_is_valid_for_any_sop_class(answer, tmp_path, sop_class):
    source = dicom_factories.make_cine(3, patch_on=[1], SOPClassUID=sop_class)
    outcome = answer(dicom_factories.save_dataset(source, tmp_path / "1"), presentation_state=True, key_image=True)
    for file in (outcome.report, *outcome.presentation_states, *outcome.key_images):
        assert get_validation_errors(file.path) == []
    assert read_regions(dcmread(outcome.report.path))[0][:2] == (source.SOPInstanceUID, 2)
    assert "no usable SOPClassUID" in outcome.examined


def test_trail_identifiers_omit_gb2312_escape_sequence(answer, tmp_path):
    source = dicom_factories.make_radiograph(SpecificCharacterSet=["", "ISO 2022 IR 58"], PatientID="PLACEHOLDR")
    path = dicom_factories.save_dataset(source, tmp_path / "image.dcm")
    path.write_bytes(path.read_bytes().replace(b"PLACEHOLDR", b"\x1b$)A" + "患者12".encode("gb2312")))
    result = answer(path)
    assert result.trails[0].subject.patient_id == dcmread(result.report.path).PatientID == "患者12"


def test_oversized_accession_number_is_rejected_with_its_keyword(answer, tmp_path):
    source = dicom_factories.make_radiograph()
    source.add(DataElement("AccessionNumber", "UT", "1" * (limits.MAX_VALUE_BYTES + 2)))
    with pytest.raises(InvalidInputError, match="AccessionNumber is longer than the limit"):
        answer(dicom_factories.save_dataset(source, tmp_path / "image.dcm"))
