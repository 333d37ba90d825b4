"""The policy with the shipped calibration, without torch."""

import csv
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cotbox_clinic.cli import app
from cotbox_clinic.domain.answers import describe_position
from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.calibration import Calibration, Measurement
from cotbox_clinic.domain.capabilities import Capabilities, Capability, ImageClass
from cotbox_clinic.domain.header import resolve_finding_id
from cotbox_clinic.domain.inference import ImageMetadata, InputCheck
from cotbox_clinic.domain.policy import PolicyInput, apply_policy, format_rule_table
from cotbox_clinic.domain.questions import DISEASE_INTENTS, Intent, parse_question

ROOT = Path(__file__).parents[2]
CALIBRATION = Calibration.model_validate_json((ROOT / "adapters/compact/calibration.json").read_bytes())
DECISIONS = list(csv.DictReader(Path(__file__).with_name("decisions.csv").read_text().splitlines()))
CHEST, CT = ImageClass.CHEST_RADIOGRAPH, ImageClass.CT


def decide_case(question, answer, image_class=CHEST, header=None, capabilities=CALIBRATION.capabilities, **fields):
    kind = ImageMetadata(**header or {})
    return apply_policy(PolicyInput(kind, image_class, capabilities, parse_question(question), answer=answer, **fields))


@pytest.mark.parametrize("row", DECISIONS, ids=lambda row: f"{row['question']} {row['answer']}")
def test_pinned_decisions(row):
    uncertainty = "under the threshold" if float(row["probability"]) < CALIBRATION.threshold else None
    decision = decide_case(row["question"], row["answer"], ImageClass(row["image_class"]), uncertainty=uncertainty)
    assert (decision.reason_code or "") == row["reason_code"]


def test_the_only_disease_questions_of_the_shipped_model_are_two_chest_findings():
    actual = {each for each in CALIBRATION.capabilities.supported if each.intent in DISEASE_INTENTS}
    assert actual == {Capability(CHEST, Intent.PRESENCE, each) for each in ("cardiomegaly", "pleural_effusion")}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"modality": "DX", "body_part": "CHEST", "view_position": "AP", "age_years": 18}, None),
        ({"modality": "OT"}, None),
        ({"age_years": 17}, "patient_under_18"),
        ({"age_years": 0}, "patient_under_18"),
        *(({"view_position": view}, "non_frontal_view") for view in ("LL", "LLD", "LAO", "DECUBITUS", "AP LORDOTIC")),
        ({"modality": "CT"}, "header_pixel_mismatch"),
        ({"modality": "CR", "body_part": "ABDOMEN"}, "header_pixel_mismatch"),
    ],
)
def test_the_header_limits_a_chest_finding(header, expected):
    assert decide_case("effusion?", "no", header=header).reason_code == expected


@pytest.mark.parametrize(
    ("header", "question", "contradiction", "agreement"),
    [
        ({"view_position": "AP"}, "Is this a PA film?", "yes", "no"),
        ({"view_position": "AP"}, "Is this a frontal view?", "no", "yes"),
        ({"view_position": "LL"}, "What view is this?", "PA", "lateral"),
        ({"modality": "CT"}, "What modality is this?", "MRI", "CT"),
        ({"modality": "CT"}, "Is this T2 weighted?", "yes", "no"),
        ({"body_part": "CHESTABDOMEN"}, "What body part is this?", "head", "abdomen"),
        ({"body_part": "HEAD"}, "Is the liver visible?", "yes", "no"),
        ({"body_part": "HEAD"}, "What is the largest organ?", "lung", "brain"),
        ({"plane": "coronal"}, "What plane is this?", "transverse plane", "coronal plane"),
        ({"sex": "male"}, "Is the patient a woman?", "yes", "no"),
    ],
)
def test_not_even_an_uncalibrated_model_contradicts_the_header(header, question, contradiction, agreement):
    actual = [decide_case(question, each, header=header, capabilities=None) for each in (contradiction, agreement)]
    assert [each.reason_code for each in actual] == ["contradicts_header", None]


@pytest.mark.parametrize(
    ("question", "answer", "image_class", "header", "expected"),
    [
        ("Is there effusion on the lateral view?", "no", CHEST, {}, "unconfirmed_premise"),
        ("Is there effusion on this PA chest x-ray?", "no", CHEST, {}, None),
        ("Is this a head CT?", "yes", CT, {}, "unconfirmed_premise"),
        ("Is this a head CT?", "yes", CT, {"body_part": "HEAD"}, None),
        ("Is this a CT?", "yes", CHEST, {}, "unexpected_answer"),
        ("Is this a CT?", "lung", CHEST, {}, "unexpected_answer"),
        ("What is the MR weighting?", "t2", CT, {}, "unmeasured_question"),
        ("Is the liver visible?", "yes", CT, {"plane": "coronal"}, "unmeasured_plane"),
        ("Is the liver visible?", "yes", CT, {"modality": "MR"}, "header_pixel_mismatch"),
        ("T1 or T2?", "t2", ImageClass.MR, {}, None),
        ("T2 or FLAIR?", "t2", ImageClass.MR, {}, "unmeasured_question"),
        ("Isn't there an effusion?", "yes", CHEST, {}, "ambiguous_polarity"),
        ("Is there a large effusion?", "yes", CHEST, {}, "unmeasured_qualifier"),
    ],
)
def test_question_and_answer_rules(question, answer, image_class, header, expected):
    assert decide_case(question, answer, image_class, header).reason_code == expected


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("not_frontal_chest", "out_of_scope"),
        ("lungs_cut_off", "out_of_scope"),
        ("uncertain_orientation", "indeterminate"),
        ("uncertain_polarity", "indeterminate"),
    ],
)
def test_an_input_fault_withholds_the_answer(fault, expected):
    decision = decide_case("effusion?", "no", input_check=InputCheck(fault=fault))
    assert (decision.status, decision.reason_code) == (expected, fault)


def test_another_model_reuses_the_rules_with_its_own_capabilities():
    questions = {"ptx?": "yes", "left ptx?": "yes", "which side is the ptx?": "left", "normal or abnormal?": "normal"}
    capabilities = Capabilities(frozenset(Capability.from_question(parse_question(each), CHEST) for each in questions))

    def list_reason_codes(**fields):
        return [decide_case(*pair, capabilities=capabilities, **fields).reason_code for pair in questions.items()]

    assert list_reason_codes() == [None] * 4
    mirrored = InputCheck(is_side_certain=False)
    assert list_reason_codes(input_check=mirrored) == [None, "uncertain_side", "uncertain_side", None]
    assert "whether there is pneumothorax" in decide_case("effusion?", "no", capabilities=capabilities).message


@pytest.mark.parametrize(
    ("question_count", "correct_count", "positive_count", "true_positive_count", "expected"),
    [(40, 28, 20, 14, True), (39, 39, 20, 20, False), (99, 99, 19, 19, False), (200, 193, 20, 13, False)],
)
def test_a_disease_needs_20_cases_of_each_class_read_well(
    question_count, correct_count, positive_count, true_positive_count, expected
):
    measurement = Measurement(
        image_class=CT,
        intent=Intent.PRESENCE,
        subject="hemorrhage",
        question_count=question_count,
        correct_count=correct_count,
        positive_count=positive_count,
        true_positive_count=true_positive_count,
    )
    calibration = Calibration(weights=(), threshold=0.7, findings={}, measurements=(measurement,))
    assert (decide_case("any bleed?", "no", CT, capabilities=calibration.capabilities).status == "answered") is expected


def test_a_calibration_of_0_1_0_answers_its_measured_findings():
    finding = {"positives": 54, "sensitivity": 0.85, "specificity": 0.73, "slope": 1, "intercept": 0, "threshold": 0.8}
    stored = json.dumps({"weights": [0] * 7, "threshold": 0.7, "findings": {"pleural effusion": finding}})
    capabilities = Calibration.model_validate_json(stored).capabilities
    assert capabilities.supported == {Capability(CHEST, Intent.PRESENCE, "pleural_effusion")}


def test_edema_on_a_head_ct_is_not_the_chest_finding():
    kinds = (ImageMetadata(body_part="CHEST"), ImageMetadata(modality="CT", body_part="HEAD"))
    assert [resolve_finding_id(parse_question("edema?"), kind) for kind in kinds] == ["pulmonary_edema", None]


def test_a_position_names_a_side_only_for_a_box_that_is_clearly_on_it():
    actual = [describe_position(NormalizedBox(x1, 0, x2, 1)) for x1, x2 in ((0.1, 0.52), (0.07, 0.63), (0.6, 0.7))]
    assert actual == ["on the patient's right", "across the midline", "on the patient's left"]


def test_models_questions_prints_the_allow_list():
    def run_command(*arguments):
        return CliRunner().invoke(app, ["models", "questions", *arguments], catch_exceptions=False).stdout

    assert "whether there is cardiomegaly or pleural effusion" in run_command("compact")
    assert len(json.loads(run_command("compact", "--json"))["capabilities"]) == len(CALIBRATION.capabilities.supported)
    assert "not calibrated" in run_command("smolvlm")


def test_the_manual_lists_the_rules():
    assert format_rule_table() in (ROOT / "docs/method.md").read_text()
