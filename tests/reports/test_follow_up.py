from dataclasses import replace

import pytest
from pydicom import dcmread

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.errors import ConflictError, InvalidInputError
from cotbox_clinic.reports.dicom.follow_up import (
    ReviewedAnswer,
    Verifier,
    build_verified_report,
    build_withdrawal_report,
    read_statements,
)
from tests.reports.factories import make_report, make_statement, save_report
from tests.reports.oracles import get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories

VERIFIER = Verifier("Prüfer^Test", "Test Hospital \\ " + "x" * 70)
SOURCE = dicom_factories.make_cine(3, PatientName="山田^太郎", SpecificCharacterSet="ISO_IR 192")
STATEMENTS = [
    make_statement(SOURCE, "1", frame=2),
    make_statement(SOURCE, "2", frame=3, question="any effusion?"),
    make_statement(SOURCE, "3", status="out_of_scope", answer=None, reason="blank", confidence=None, box=None),
]
CONFIRMATIONS = {each.trail_id: ReviewedAnswer(each.answer, each.box) for each in STATEMENTS}


@pytest.fixture
def validate_and_reload(tmp_path):
    def reload_dataset(dataset):
        path = save_report(dataset, tmp_path)
        assert get_validation_errors(path) == []
        return dcmread(path)

    return reload_dataset


@pytest.fixture
def original_report(validate_and_reload):
    return validate_and_reload(make_report(SOURCE, *STATEMENTS))


def read_predecessors(successor):
    series = successor.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    return [(each.SeriesInstanceUID, each.ReferencedSOPSequence[0].ReferencedSOPInstanceUID) for each in series]


def test_read_statements_round_trips(original_report):
    assert read_statements(original_report) == STATEMENTS


def test_verified_report_contains_corrections(original_report, validate_and_reload):
    reviews = CONFIRMATIONS | {
        "2": ReviewedAnswer("no", PixelBox(1, 2, 3, 4)),
        "3": ReviewedAnswer("yes", PixelBox(5, 6, 7, 8)),
    }
    verified = validate_and_reload(build_verified_report(original_report, VERIFIER, reviews))
    assert (verified.VerificationFlag, verified.PreliminaryFlag) == ("VERIFIED", "FINAL")
    assert verified.VerifyingObserverSequence[0].VerifyingObserverName == "Prüfer^Test"
    assert (verified.PatientName, verified.StudyInstanceUID) == ("山田^太郎", SOURCE.StudyInstanceUID)
    assert read_predecessors(verified) == [(original_report.SeriesInstanceUID, original_report.SOPInstanceUID)]
    assert verified.SeriesInstanceUID != original_report.SeriesInstanceUID
    assert [each[1:] for each in read_regions(verified)] == [
        (2, (10, 20, 31, 45)),
        (3, (1, 2, 3, 4)),
        (1, (5, 6, 7, 8)),
    ]
    assert read_content_values(verified, "Answer") == ["yes", "no", "yes"]
    assert read_content_values(verified, "Finding") == [
        "Pleural effusion",
        "Imaging Region of Interest",
        "Pleural effusion",
    ]
    assert read_content_values(verified, "Review") == ["confirmed", "corrected", "corrected"]
    assert len(read_content_values(verified, "Confidence")) == len(read_content_values(verified, "Algorithm Name")) == 1
    assert read_content_values(verified, "Reason for no answer") == []
    assert read_statements(original_report) == STATEMENTS and original_report.VerificationFlag == "UNVERIFIED"


def test_verified_report_requires_review_of_every_question(original_report):
    with pytest.raises(ConflictError, match=r'also answers "any effusion\?"'):
        build_verified_report(original_report, VERIFIER, {"1": CONFIRMATIONS["1"]})


def test_verifier_requires_organization():
    with pytest.raises(InvalidInputError, match="organization"):
        Verifier("Test^Verifier", " ")


def test_withdrawal_report_has_no_answer_or_box(original_report, validate_and_reload):
    verified = validate_and_reload(build_verified_report(original_report, VERIFIER, CONFIRMATIONS))
    withdrawn = validate_and_reload(build_withdrawal_report(verified, VERIFIER, "wrong patient\x1b"))
    assert read_predecessors(withdrawn) == [
        (each.SeriesInstanceUID, each.SOPInstanceUID) for each in (verified, original_report)
    ]
    assert (
        read_regions(withdrawn)
        == read_content_values(withdrawn, "Answer")
        == read_content_values(withdrawn, "Finding")
        == []
    )
    assert read_content_values(withdrawn, "Answer status") == ["Withdrawn"] * 3
    assert "WITHDRAWN" in withdrawn.SeriesDescription
    assert "wrong patient" in read_content_values(withdrawn, "Notice")[0]


def test_side_boxes_are_kept_only_by_confirmation(validate_and_reload):
    side_boxes = {"left": PixelBox(20, 20, 31, 45), "right": PixelBox(10, 20, 15, 45)}
    bilateral = make_statement(SOURCE, "1", frame=2, side="bilateral", side_boxes=side_boxes)
    original_report = validate_and_reload(make_report(SOURCE, bilateral, STATEMENTS[1]))

    def verify_review(review):
        return validate_and_reload(build_verified_report(original_report, VERIFIER, CONFIRMATIONS | {"1": review}))

    confirmed = verify_review(ReviewedAnswer("yes", bilateral.box, "present", "bilateral", comment="small"))
    assert read_statements(confirmed)[0] == replace(bilateral, review="confirmed", comment="small")
    assert len(read_regions(confirmed)) == len(read_content_values(confirmed, "Algorithm Name")) == 3
    for review, expected in (
        (ReviewedAnswer("yes", bilateral.box, "present", "left"), ("present", "left")),
        (ReviewedAnswer("yes", PixelBox(1, 2, 3, 4)), ("present", None)),
        (ReviewedAnswer("no", bilateral.box), ("absent", None)),
        (ReviewedAnswer("an artefact", bilateral.box), (None, None)),
    ):
        corrected, _ = read_statements(verify_review(review))
        assert (corrected.presence, corrected.side, corrected.side_boxes) == (*expected, {})
    withdrawn, _ = read_statements(validate_and_reload(build_withdrawal_report(confirmed, VERIFIER, "wrong patient")))
    assert (withdrawn.presence, withdrawn.side, withdrawn.comment, withdrawn.regions) == (None, None, None, [])
