"""Chest studies with several exposures, incomplete studies, and several models, through `ask`."""

import json
from dataclasses import replace
from itertools import permutations

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageColor
from pydicom import dcmread, uid

from cotbox_clinic.audit import load_trail
from cotbox_clinic.database import begin_read_snapshot
from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.imaging.studies import find_studies
from cotbox_clinic.pipeline import StudyRequest, answer_study
from cotbox_clinic.reports.overlay import AMBER, BLUE, WHITE
from tests.imaging.encoding import encapsulate_frames
from tests.reports.oracles import (
    find_content_items,
    get_validation_errors,
    read_content_values,
    read_regions,
    run_executable,
)
from tests.support import dicom_factories
from tests.support.fake_model import FakeChestPredictor, FakePredictor, FakeRouter

QUESTION = "is there effusion?"
PATCH, LEFT_PATCH = (10, 20, 22, 28), (40, 44, 50, 56)
UNLABELED = {"ViewPosition": None, "BodyPartExamined": None}
DERIVED = {"ImageType": ["DERIVED", "PRIMARY"]}
EXPOSURES = {
    "positive": {"patch": PATCH},
    "positive_ap": {"patch": PATCH, "ViewPosition": "AP"},
    "positive_unlabeled": {"patch": PATCH, **UNLABELED},
    "positive_derived": {"patch": PATCH, **DERIVED},
    "positive_bone": {"patch": PATCH, "DerivationDescription": "Bone image"},
    "positive_decubitus": {"patch": PATCH, "ViewPosition": "LLD"},
    "negative": {},
    "negative_derived": DERIVED,
    "negative_unlabeled": UNLABELED,
    "cut_off": {"rows": 40},
    "lateral_unlabeled": {"columns": 40, **UNLABELED},
    "lateral_labeled_pa": {"columns": 40},
    "truncated": {},
    "truncated_lateral": {"ViewPosition": "LL"},
    "undecodable": {},
    "empty": {},
}


def write_study(directory, names):
    """Write the EXPOSURES of `names` in acquisition order, and return their SOP Instance UIDs by name."""
    study, uids = dicom_factories.make_study_attributes(), {}
    for index, name in enumerate(names):
        dataset = dicom_factories.make_radiograph(AcquisitionTime=f"12000{index}", **study, **EXPOSURES[name])
        if name == "undecodable":
            encapsulate_frames(
                dataset, uid.JPEGLSLossless, imagecodecs.jpegls_encode(dicom_factories.make_gradient())[:60]
            )
        path = dicom_factories.save_dataset(dataset, directory / f"{index}.dcm")
        if name.startswith(("truncated", "empty")):
            path.write_bytes(b"" if name == "empty" else path.read_bytes()[:-100])
        uids[name] = dataset.SOPInstanceUID
    return uids


def ask_router(clinic, path, *arguments):
    completed = clinic("ask", path, *arguments, "--json", "--model", "router")
    assert completed.status == 0, completed.err
    return [json.loads(line) for line in completed.out.splitlines()]


@pytest.mark.parametrize(
    ("key_name", "other_name", "expected_answer", "expected_code"),
    [
        ("positive", "negative", "yes", None),
        ("positive_ap", "negative", "yes", None),
        ("positive_unlabeled", "negative", "yes", None),
        ("positive", "cut_off", "yes", None),
        ("positive", "truncated", "yes", None),
        ("positive", "positive_derived", "yes", None),
        ("positive_unlabeled", "lateral_unlabeled", "yes", None),
        ("negative_unlabeled", "lateral_unlabeled", "no", None),
        ("negative_derived", "lateral_unlabeled", "no", None),
        ("negative", "negative_derived", "no", None),
        ("negative", "positive_bone", "no", None),
        ("negative", "positive_decubitus", "no", None),
        ("negative", "truncated_lateral", "no", None),
        ("negative", "positive_derived", None, "exposures_disagree"),
        ("negative", "cut_off", None, "unusable_exposure"),
        ("negative", "lateral_labeled_pa", None, "unusable_exposure"),
        ("negative", "truncated", None, "unexamined_exposure"),
        ("negative", "undecodable", None, "unexamined_exposure"),
        ("negative", "empty", None, "unexamined_exposure"),
        ("cut_off", "lateral_unlabeled", None, "lungs_cut_off"),
        ("positive_bone", "positive_decubitus", None, "subtraction_image"),
        ("positive_decubitus", "truncated", None, "no_frontal_view"),
    ],
)
def test_exposures_are_combined_in_any_order(clinic, tmp_path, key_name, other_name, expected_answer, expected_code):
    for index, names in enumerate(permutations([key_name, other_name])):
        uids = write_study(tmp_path / str(index), names)
        (result,) = ask_router(clinic, tmp_path / str(index), QUESTION)
        assert (result["answer"], result["reason_code"]) == (expected_answer, expected_code)
        assert (result["sop_instance_uid"], result["finding"]) == (uids[key_name], "pleural_effusion")


def test_trail_records_each_exposure(answer, engine, tmp_path):
    write_study(tmp_path, ["negative", "cut_off", "negative"])
    outcome = answer(tmp_path, examiner=FakeRouter())
    with begin_read_snapshot(engine) as connection:
        trail = load_trail(connection, outcome.trails[0].trail_id)
    assert [exposure.raw_answer for exposure in trail.image.exposures] == ["no", None, "no"]
    assert trail.image.exposures[1].input_check.fault == "lungs_cut_off"
    assert (trail.status, trail.probability) == ("indeterminate", 0.05)
    report = dcmread(outcome.report.path)
    assert len(find_content_items(report, "Image Library Group")[0].ContentSequence) == 3
    assert read_content_values(report, "Confidence") == read_content_values(report, "Presence of the finding") == []


def test_indeterminate_exposure_withholds_a_negative_answer(answer, tmp_path):
    class UncertainOnApPredictor(FakePredictor):
        def predict_answer(self, view, question, kind, settings=None, on_epoch=None):
            return super().predict_answer(view, "unsure" if kind.view_position == "AP" else question, kind)

    study = dicom_factories.make_study_attributes()
    for view in ("PA", "AP"):
        dicom_factories.save_dataset(dicom_factories.make_radiograph(ViewPosition=view, **study), tmp_path / view)
    (trail,) = answer(tmp_path, examiner=UncertainOnApPredictor()).trails
    assert (trail.answer, trail.reason_code, trail.image.kind.view_position) == (None, "low_confidence", "AP")


def test_age_on_one_image_applies_to_the_study(answer, tmp_path):
    study = dicom_factories.make_study_attributes(PatientBirthDate="")
    dicom_factories.save_dataset(dicom_factories.make_radiograph(**study), tmp_path / "pa")
    dicom_factories.save_dataset(
        dicom_factories.make_radiograph(ViewPosition="LL", PatientAge="004Y", **study), tmp_path / "lateral"
    )
    assert answer(tmp_path).trails[0].image.kind.age_years == 4


def test_damaged_file_affects_only_the_study_in_its_directory(clinic, tmp_path):
    write_study(tmp_path / "in/a", ["negative", "empty"])
    write_study(tmp_path / "in/b", ["negative"])
    assert [result["answer"] for result in ask_router(clinic, tmp_path / "in", QUESTION)] == [None, "no"]


@pytest.mark.parametrize("is_series", [False, True])
@pytest.mark.parametrize("has_patch", [False, True])
def test_incomplete_study_withholds_only_negative_answers(engine, tmp_path, is_series, has_patch):
    if is_series:
        dicom_factories.write_ct_series(tmp_path / "in", 8, range(8 * has_patch))
    else:
        write_study(tmp_path / "in", ["positive" if has_patch else "negative"])
    study = replace(find_studies(tmp_path / "in").studies[0], incomplete_reason="the transfer was aborted")
    request = StudyRequest(
        [QUESTION, "are the lungs healthy?"], Requester(via="listen", who="test", address=""), tmp_path
    )
    outcome = answer_study(study, request, FakePredictor(), engine)
    expected_codes = [None, "incomplete_study"] if has_patch else ["incomplete_study", None]
    assert [trail.reason_code for trail in outcome.trails] == expected_codes
    assert (
        "incomplete (the transfer was aborted)"
        in read_content_values(dcmread(outcome.report.path), "Images examined")[0]
    )


def test_series_is_screened_in_the_conventional_orientation(answer, tmp_path):
    boxes = set()

    class RecordingPredictor(FakePredictor):
        def predict_baseline(self, view, question):
            boxes.add(self.find_bright_patch(view).to_pixels(64, 64).corners)
            return super().predict_baseline(view, question)

    dicom_factories.write_ct_series(tmp_path, 2, range(2), ImageOrientationPatient=[-1, 0, 0, 0, 1, 0])
    answer(tmp_path, examiner=RecordingPredictor())
    assert (42, 20, 54, 28) in boxes


@pytest.mark.parametrize("is_series", [False, True])
def test_each_result_and_group_names_its_model(clinic, tmp_path, is_series):
    path = dicom_factories.save_dataset(
        dicom_factories.make_cine(7) if is_series else dicom_factories.make_radiograph(), tmp_path / "image.dcm"
    )
    results = ask_router(clinic, path, QUESTION, "which organ is this?")
    assert [(result["model"], result["probability"]) for result in results] == [
        ("fake-chest", 0.05),
        ("patch-finder", None),
    ]
    report = dcmread(results[0]["report"])
    assert get_validation_errors(results[0]["report"]) == []
    assert [text.split(":")[0] for text in read_content_values(report, "Algorithm Parameters")] == [
        "model fake-chest",
        "model patch-finder",
    ]
    equipment_names = [item.ManufacturerModelName for item in report.ContributingEquipmentSequence]
    assert equipment_names == ["fake-chest", "patch-finder"]


def test_text_output_shows_corrections_and_no_withheld_probability(clinic, tmp_path, monkeypatch):
    check = InputCheck(orientation=Orientation.ROTATE_90, is_negative=True)
    monkeypatch.setattr("tests.support.fake_model.InputCheck", lambda fault: check)
    path = dicom_factories.save_dataset(
        dicom_factories.make_radiograph(patch=PATCH, PatientOrientation=["R", "H"]), tmp_path / "image.dcm"
    )
    answered, withheld, _ = clinic("ask", path, QUESTION, "unsure effusion?", "--model", "router").out.split("\n\n")
    assert "applied rotate_180 from the header; applied rotate_90 from the pixels; inverted" in answered
    assert all(text in answered for text in ("pleural_effusion", "fake-chest", "probability 0.95", "right box"))
    assert "reason code low_confidence" in withheld and "probability" not in withheld


@pytest.mark.parametrize(
    ("question", "patch", "color", "layer", "label"),
    [
        ("Are the lungs healthy?", None, AMBER, "AI_FINDING", "No - abnormal:"),
        ("Are the lungs healthy?", PATCH, BLUE, "AI_EXAMINED", "Yes - region examined"),
        ("Is this an X-ray?", PATCH, WHITE, "AI", 'Yes - "Is'),
    ],
)
def test_box_color_and_label_follow_polarity(answer, tmp_path, question, patch, color, layer, label):
    path = dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=patch), tmp_path / "image.dcm")
    outcome = answer(path, question, key_image=True, presentation_state=True)
    x1, y1, _, _ = outcome.trails[0].box
    assert tuple(dcmread(outcome.key_images[0].path).pixel_array[10 * y1, 10 * x1]) == ImageColor.getrgb(color)
    annotation = dcmread(outcome.presentation_states[0].path).GraphicAnnotationSequence[1]
    assert annotation.GraphicLayer == layer and annotation.TextObjectSequence[0].UnformattedTextValue.startswith(label)
    assert read_content_values(dcmread(outcome.report.path), "Comment")[0].startswith(label)


def test_bilateral_finding_has_a_box_on_each_side(answer, tmp_path):
    source = dicom_factories.make_radiograph()
    source.PixelData = np.maximum(
        dicom_factories.make_gradient(patch=PATCH), dicom_factories.make_gradient(patch=LEFT_PATCH)
    ).tobytes()
    path = dicom_factories.save_dataset(source, tmp_path / "image.dcm")
    outcome = answer(path, examiner=FakeChestPredictor(), presentation_state=True, picture=True)
    report, (state,) = dcmread(outcome.report.path), outcome.presentation_states
    assert get_validation_errors(outcome.report.path) == get_validation_errors(state.path) == []
    assert [box for _, _, box in read_regions(report)] == [LEFT_PATCH, PATCH]
    assert read_content_values(report, "Laterality") == ["Left", "Right"]
    dump = run_executable("dcmp2pgm", "-v", "-p", state.path, path, tmp_path / "shown.pgm")[1]
    picture = Image.open(outcome.pictures[0])
    for x1, y1, x2, y2 in (PATCH, LEFT_PATCH):
        assert f"{x1}\\{y1}, {x2}\\{y1}, {x2}\\{y2}" in dump
        assert picture.getpixel((10 * x2 - 1, 10 * y1)) == ImageColor.getrgb(AMBER)
