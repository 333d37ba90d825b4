"""Cornerstone, the library that the OHIF viewer uses, must parse each box with its corners and label."""

import json
from pathlib import Path

import pytest

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.reports.dicom.follow_up import (
    ReviewedAnswer,
    Verifier,
    build_verified_report,
    build_withdrawal_report,
)
from tests.reports.factories import make_report, make_statement, save_report
from tests.reports.oracles import run_executable
from tests.support import dicom_factories
from tests.support.prerequisites import skip_or_fail

PROJECT = Path(__file__).parent / "cornerstone"


@pytest.fixture(scope="module")
def parse_rectangles(tmp_path_factory):
    if not (PROJECT / "node_modules").exists():
        skip_or_fail("run `npm ci --prefix tests/reports/cornerstone`")
    directory = tmp_path_factory.mktemp("cornerstone")
    bundle = directory / "rectangles.cjs"
    status, output = run_executable("npm", "run", "--prefix", PROJECT, "bundle", "--", f"--outfile={bundle}")
    assert status == 0, output

    def parse_report(dataset):
        status, output = run_executable("node", bundle, save_report(dataset, directory))
        assert status == 0, output
        return json.loads(next(line for line in output.splitlines() if line.startswith(("[{", "[]"))))

    return parse_report


def test_each_box_is_a_labeled_rectangle_on_its_frame(parse_rectangles):
    source = dicom_factories.make_cine(5, rows=80, columns=120)
    yes, no = parse_rectangles(
        make_report(
            source,
            make_statement(source, "0", status="out_of_scope", answer=None, reason="blank", box=None),
            make_statement(source, "1", frame=4),
            make_statement(
                source,
                "2",
                frame=2,
                question="over 5 mm?",
                answer="no",
                box=PixelBox(0, 3, 120, 80),
                finding=None,
                presence="absent",
            ),
        )
    )
    assert yes == {
        "image": f"{source.SOPInstanceUID}:4",
        "label": 'Yes - "is there effusion?" (AI, 0.93)',
        "finding": "Pleural effusion",
        "corners": [[10, 20], [31, 20], [10, 45], [31, 45]],
    }
    assert no == {
        "image": f"{source.SOPInstanceUID}:2",
        "label": 'No - region examined for "over 5 mm?" (AI, 0.93)',
        "finding": "Imaging Region of Interest",
        "corners": [[0, 3], [120, 3], [0, 80], [120, 80]],
    }


def test_corrected_box_is_drawn_and_withdrawn_box_is_not(parse_rectangles):
    source = dicom_factories.make_radiograph()
    original, verifier = make_report(source), Verifier("Test^Verifier", "Test Hospital")
    (drawn,) = parse_rectangles(
        build_verified_report(original, verifier, {"a" * 32: ReviewedAnswer("yes", PixelBox(1, 2, 30, 40))})
    )
    assert (drawn["image"], drawn["corners"]) == (f"{source.SOPInstanceUID}:1", [[1, 2], [30, 2], [1, 40], [30, 40]])
    assert parse_rectangles(build_withdrawal_report(original, verifier, "wrong patient")) == []


def test_bilateral_finding_is_two_rectangles(parse_rectangles):
    source = dicom_factories.make_radiograph()
    side_boxes = {"left": PixelBox(40, 30, 60, 50), "right": PixelBox(5, 30, 25, 50)}
    drawn = parse_rectangles(
        make_report(source, make_statement(source, side="bilateral", side_boxes=side_boxes, comment="small"))
    )
    assert [rectangle["corners"][0] for rectangle in drawn] == [[40, 30], [5, 30]]
    assert {rectangle["label"] for rectangle in drawn} == {'Yes - "is there effusion?" (AI, 0.93)'}
