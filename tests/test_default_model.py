"""The shipped model on its real weights."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps
from pydicom import dcmread

from cotbox_clinic.domain.inference import ImageMetadata, InputCheck, ModelSettings
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.imaging.rendering import render_frame
from cotbox_clinic.models.adapter import find_adapter
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.models.preparation import ViewPreparer
from cotbox_clinic.training.data.datasets import open_rgb_image, read_dataset
from tests.reports.oracles import get_validation_errors, read_regions
from tests.support.prerequisites import skip_or_fail


@pytest.fixture(scope="module")
def predictor():
    try:
        find_adapter(None).checkpoint.download_files()
    except ClinicError as error:
        skip_or_fail(str(error))
    return load_predictor(ModelSettings())


def render_sample(data, name):
    return render_frame(data / "dicom" / "files" / f"{name}.dcm")


def run_cli(*arguments):
    process = subprocess.run(
        [sys.executable, "-m", "cotbox_clinic", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_adapter_is_under_25_mb():
    assert 0 < sum(path.stat().st_size for path in find_adapter(None).directory.glob("*.safetensors")) <= 25e6


@pytest.mark.usefixtures("predictor")
def test_ask_gives_a_valid_report_with_the_printed_box_and_a_trail_that_replays(data):
    result = json.loads(run_cli("ask", data / "dicom/files/pd_RG1_J2KI.dcm", "is there effusion?", "--json"))
    assert result["status"] != "out_of_scope"
    assert get_validation_errors(result["report"]) == []
    assert read_regions(dcmread(result["report"])) == [(result["sop_instance_uid"], None, tuple(result["box"]))]
    run_cli("audit", "replay", result["trail_id"])


@pytest.mark.usefixtures("predictor")
def test_demo_receives_an_answer(tmp_path):
    assert "answered" in run_cli("demo", "--out", tmp_path / "demo")
    assert (tmp_path / "demo" / "picture.png").is_file()


@pytest.mark.parametrize("name", ["pd_RG1_J2KI", "lj_966_fixed", "fo_CR-MONO1-10-chest", "xrv_siim_chest"])
def test_other_hospitals_radiographs_are_in_scope_and_left_is_the_patients(predictor, data, name):
    view = render_sample(data, name)
    assert predictor.get_out_of_scope_reason(view.image, view.kind) is None
    unadapted = predictor.settings.model_copy(update={"epochs": 0})
    left, right = (
        predictor.predict_answer(view.image, f"where is the {side} lung?", view.kind, unadapted).box
        for side in ("left", "right")
    )
    assert right.x1 < 0.3 < right.x2 < 0.65
    assert 0.35 < left.x1 < 0.7 < left.x2


def test_ultrasound_mammograms_photographs_and_noise_are_refused_by_their_pixels_alone(predictor, data):
    with (data / "dicom" / "manifest.csv").open(encoding="utf-8") as lines:
        files = [row["file"] for row in csv.DictReader(lines) if row["modality"] in ("US", "MG")]
    views = [render_frame(data / "dicom" / file).image for file in files]
    views += [render_sample(data, name).image for name in ("fo_GH195", "pd_HTJ2K_08_RGB", "lj_RG2_JPLY")]
    views.append(Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)))
    assert all(predictor.get_out_of_scope_reason(view, ImageMetadata()) for view in views)


@pytest.mark.parametrize(
    "wordings",
    [
        ("is there effusion?", "any fluid in the pleural space", "?efusion on this CXR"),
        ("PTX?", "Is there a pneumothorax?"),
    ],
)
def test_equivalent_wordings_get_the_same_result(predictor, data, wordings):
    view = render_sample(data, "xrv_siim_chest")
    first, *others = (predictor.predict_answer(view.image, wording, view.kind) for wording in wordings)
    for other in others:
        assert other.model_dump(exclude={"parsed_question"}) == first.model_dump(exclude={"parsed_question"})


def test_unreliable_finding_is_withheld(predictor, data):
    view = render_sample(data, "xrv_siim_chest")
    result = predictor.predict_answer(view.image, "is there a nodule?", view.kind)
    assert result.status == "indeterminate"
    assert (result.reason_code, result.finding) == ("unreliable_finding", "nodule")
    assert 0 < result.probability < 1


@pytest.mark.parametrize("question", ["are the lungs healthy?", "Are there abnormalities in this image?"])
def test_normality_question_is_withheld(predictor, data, question):
    view = render_sample(data, "xrv_siim_chest")
    result = predictor.predict_answer(view.image, question, view.kind)
    assert result.status == "indeterminate"
    assert "can be asked: whether there is cardiomegaly or pleural effusion" in result.reason


def test_sign_question_is_withheld(predictor, data):
    view = render_sample(data, "xrv_siim_chest")
    result = predictor.predict_answer(view.image, "Is the cardiothoracic ratio increased?", view.kind)
    assert result.status == "indeterminate"
    assert "cardiomegaly" in result.reason


@pytest.mark.parametrize(
    ("question", "answer"), [("Is this a plain radiograph?", "yes"), ("Is this a CT scan?", "no"), ("an MRI?", "no")]
)
def test_baseline_recognizes_modality(predictor, data, question, answer):
    assert predictor.predict_baseline(render_sample(data, "pd_RG1_J2KI").image, question).answer == answer


@pytest.mark.parametrize("question", ["is the left lung collapsed?", "are the lungs hyperinflated?"])
def test_uncataloged_disease_question_is_withheld(predictor, data, question):
    findings = read_dataset("nih-chest", data / "nih-chest", "validate").findings
    unadapted = predictor.settings.model_copy(update={"epochs": 0})
    images = [open_rgb_image(path) for path, present in findings.items() if not present][:3]
    results = [predictor.predict_answer(image, question, ImageMetadata(), unadapted) for image in images]
    assert [result.reason_code for result in results] == ["question_not_understood"] * 3


@pytest.mark.parametrize(
    ("image", "header", "question"),
    [
        ("synpic32933", {"modality": "DX"}, "Is there free air under the diaphragm?"),
        ("synpic34449", {"modality": "DX"}, "Is there a rib fracture?"),
        ("synpic48714", {"modality": "CT", "body_part": "HEAD"}, "Is there hemorrhage?"),
        ("synpic48714", {"modality": "CT", "body_part": "HEAD"}, "Is the brain healthy?"),
        ("synpic48714", {"modality": "CT", "body_part": "HEAD"}, "Where is the liver?"),
        ("synpic39240", {"modality": "OT"}, "Is there effusion?"),
        ("synpic34449", {"modality": "DX", "view_position": "AP"}, "Is this a PA film?"),
    ],
)
def test_unmeasured_question_is_withheld(predictor, data, image, header, question):
    view = open_rgb_image(data / "vqa-rad" / "VQA_RAD Image Folder" / f"{image}.jpg")
    result = predictor.predict_answer(
        view, question, ImageMetadata(**header), predictor.settings.model_copy(update={"epochs": 0})
    )
    assert (result.status, result.answer) == ("indeterminate", None)


def test_negated_question_gets_opposite_answer_and_same_box(predictor, data):
    view = render_sample(data, "pd_RG1_J2KI")
    plain, negated = (
        predictor.predict_answer(view.image, question, view.kind) for question in ("effusion?", "Is there no effusion?")
    )
    assert {plain.answer, negated.answer} == {"yes", "no"}
    assert (negated.box, negated.finding) == (plain.box, "pleural_effusion")
    assert (negated.confidence, negated.probability) == pytest.approx((plain.confidence, plain.probability))
    assert predictor.predict_baseline(view.image, "Is there no effusion?") == negated.unadapted


def test_corrected_image_gets_upright_result_in_stored_pixels(predictor, data):
    view = render_sample(data, "pd_RG1_J2KI")
    expected = predictor.predict_answer(view.image, "Where is the left lung?", view.kind)
    assert (
        expected.answer
        == predictor.predict_baseline(view.image, "Where is the left lung?").answer
        == "on the patient's left"
    )

    stored = ImageOps.invert(Orientation.ROTATE_90.transform_image(Orientation.ROTATE_180.transform_image(view.image)))
    check = InputCheck(orientation=Orientation.ROTATE_180, is_negative=True)
    kind = view.kind.model_copy(update={"orientation": Orientation.ROTATE_270})
    actual = replace(predictor, preparer=ViewPreparer(lambda image: check)).predict_answer(
        stored, "Where is the left lung?", kind
    )
    assert (actual.answer, actual.confidence, actual.input_check) == (expected.answer, expected.confidence, check)
    assert actual.box.corners == pytest.approx(Orientation.ROTATE_270.transform_box(expected.box).corners)
