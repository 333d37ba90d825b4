"""The commands `ask` and `render`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

from cotbox_clinic.errors import ModelLoadError
from tests.imaging.encoding import encapsulate_frames
from tests.reports.oracles import get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories

QUESTION = "is there effusion?"
PATCH = (10, 20, 22, 28)


@pytest.fixture
def chest_path(tmp_path):
    return dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=PATCH), tmp_path / "in/chest ä.dcm")


def parse_json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_ask_answers_a_real_radiograph_in_a_subprocess(data, home):
    command = [sys.executable, "-m", "tests.support.fake_model", "ask", data / "dicom/files/pd_RG1_J2KI.dcm", QUESTION]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    (report,), (picture,) = home.glob("reports/*.dcm"), home.glob("reports/*.png")
    assert get_validation_errors(report) == []
    assert str([int(corner) for corner in read_regions(dcmread(report))[0][2]]) in result.stdout
    assert all(str(part) in result.stdout for part in (report, picture, "confidence  0.93", "Not for diagnosis"))
    assert "Adapting" in result.stderr


def test_ask_json_prints_only_one_object_per_question(clinic, chest_path, tmp_path):
    result = clinic("ask", chest_path, QUESTION, "are you unsure?", "--json", "--out", tmp_path / "new/directory")
    answered, unsure = parse_json_lines(result)
    assert result.status == 0
    assert answered == {
        "trail_id": answered["trail_id"],
        "question": QUESTION,
        "status": "answered",
        "reason": None,
        "answer": "yes",
        "confidence": 0.93,
        "box": list(PATCH),
        "sop_instance_uid": dcmread(chest_path).SOPInstanceUID,
        "frame": 1,
        "report": str(*tmp_path.glob("new/directory/*.dcm")),
        "finding": "pleural_effusion",
        "probability": None,
        "reason_code": None,
        "model": "patch-finder",
    }
    assert (unsure["status"], unsure["answer"], unsure["box"]) == ("indeterminate", None, list(PATCH))
    listed = parse_json_lines(clinic("audit", "list", "--json"))
    assert {each["trail_id"] for each in listed} == {answered["trail_id"], unsure["trail_id"]}


def test_ask_labels_a_withheld_answer(clinic, chest_path):
    output = clinic("ask", chest_path, "unsure?\x1b[2J").out
    assert "no answer   indeterminate: confidence 0.55" in output and "withheld    yes" in output
    assert "confidence  0.55 (of the withheld text)" in output
    assert "\x1b" not in output


def test_ask_gives_no_confidence_for_an_uncalibrated_model(clinic, chest_path):
    (record,) = parse_json_lines(clinic("ask", chest_path, QUESTION, "--json", "--model", "uncalibrated"))
    assert record["confidence"] is None
    assert read_content_values(dcmread(record["report"]), "Confidence") == ["uncalibrated"]


def test_ask_skips_its_own_output_files(clinic, chest_path):
    arguments = (
        "ask",
        chest_path.parent,
        QUESTION,
        "--json",
        "--out",
        chest_path.parent,
        "--key-image",
        "--presentation-state",
    )
    (first,), (second,) = parse_json_lines(clinic(*arguments)), parse_json_lines(clinic(*arguments))
    assert first["sop_instance_uid"] == second["sop_instance_uid"]
    assert len(list(chest_path.parent.glob("SR-*.dcm"))) == 6


def test_ask_answers_each_patient_and_lists_skipped_files(clinic, chest_path):
    disc = chest_path.parent
    slices = dicom_factories.write_ct_series(disc / "ct", 10, PatientID="P002")
    slices[3].write_bytes(slices[3].read_bytes()[:-9])
    (disc / "empty.dcm").touch()
    for number in range(20):
        (disc / f"viewer{number}.dll").write_text("MZ")
    result = clinic("ask", disc, QUESTION, "--json")
    assert result.status == 0
    assert [dcmread(each["report"]).PatientID for each in parse_json_lines(result)] == ["P001", "P002"]
    assert f"{slices[3]}: the pixel data is truncated" in result.err and "empty.dcm: the file is empty" in result.err
    assert result.err.count(".dll") == 5 and "15 more" in result.err


def test_ask_continues_after_a_failed_study(clinic, chest_path):
    dicom_factories.save_dataset(
        encapsulate_frames(dicom_factories.make_radiograph(PatientID="P002"), uid.JPEGBaseline8Bit, b"junk"),
        chest_path.parent / "a",
    )
    result = clinic("ask", chest_path.parent, QUESTION, "--json")
    assert (result.status, len(parse_json_lines(result))) == (1, 1)
    assert "1 of 2 studies could not be answered" in result.err
    assert [each["status"] for each in parse_json_lines(clinic("audit", "list", "--patient", "P002", "--json"))] == [
        "failed"
    ]


@pytest.mark.parametrize(
    ("write_file", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "the file is empty"),
        (lambda path: Image.new("L", (99, 99)).save(path, "PNG"), "not a DICOM file"),
        (lambda path: dicom_factories.save_dataset(dicom_factories.make_instance(), path), "no pixel data"),
        (
            lambda path: path.write_bytes(
                dicom_factories.save_dataset(dicom_factories.make_radiograph(), path).read_bytes()[:-2]
            ),
            "truncated",
        ),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_ask_and_render_report_an_unreadable_file_in_one_line(clinic, tmp_path, home, write_file, cause):
    write_file(path := tmp_path / "bad.dcm")
    for result in (clinic("ask", path, QUESTION), clinic("render", path, "--out", tmp_path / "out.png")):
        (line,) = result.err.splitlines()
        assert (result.status, result.out) == (1, "") and str(path) in line and cause in line
    assert [each["status"] for each in parse_json_lines(clinic("audit", "list", "--json"))] == ["failed"]
    assert not list(home.glob("reports/*")) and not (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "A question is empty"),
        ([QUESTION, " ? "], "A question is empty"),
        (["why " * 300], "the limit is 1000"),
        (["\udcff what?"], "UTF-8"),
        (QUESTION.split(), "Put each one in quotes"),
        ([__file__, QUESTION], "is a path, not a question"),
        ([QUESTION, "--frame", "2"], "there is no frame 2"),
        ([QUESTION, "--window", "liver"], "is not a window"),
        ([QUESTION, "--epochs", "-1"], "epochs"),
    ],
)
def test_ask_reports_a_usage_error_in_one_line(clinic, chest_path, arguments, cause):
    result = clinic("ask", chest_path, *arguments)
    (line,) = result.err.splitlines()
    assert result.status == 2 and cause in line


def test_ask_checks_the_output_directory_before_loading_the_model(clinic, chest_path):
    result = clinic("ask", chest_path, QUESTION, "--out", chest_path)
    assert result.status == 1 and result.err.startswith("Error: Cannot write reports into")


def test_ask_stops_and_records_a_trail_when_the_model_cannot_load(clinic, chest_path):
    def fail_to_load(settings):
        raise ModelLoadError("Cannot download the model.")

    dicom_factories.save_dataset(dicom_factories.make_radiograph(), chest_path.parent / "second")
    result = clinic("ask", chest_path.parent, QUESTION, model_loader=fail_to_load)
    assert (result.status, result.err) == (1, "Loading the model\nError: Cannot download the model.\n")
    assert [each["status"] for each in parse_json_lines(clinic("audit", "list", "--json"))] == ["failed"]


def test_render_writes_the_frame_at_its_stored_size(clinic, tmp_path):
    path = dicom_factories.save_dataset(
        dicom_factories.make_cine(3, patch_on=[1], rows=40, PixelSpacing=[2, 1]), tmp_path / "cine"
    )
    out = tmp_path / "new/frame.png"
    assert clinic("render", path, "--out", out, "--frame", 2, "--window", "3000,10").status == 0
    assert (
        np.asarray(Image.open(out))
        == 255 * (dicom_factories.make_gradient(40, 64, PATCH) == dicom_factories.PATCH_VALUE)
    ).all()


def test_render_overwrites_no_dicom_file(clinic, chest_path):
    content = chest_path.read_bytes()
    assert clinic("render", chest_path, "--out", chest_path).status == 2
    assert chest_path.read_bytes() == content


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "cotbox_clinic", "ask", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "pydicom", "sqlalchemy"}
