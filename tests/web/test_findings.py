"""A reviewer's choice of presence and side, from the form to the coded items of the verified report."""

import csv
import html
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import dcmread

from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.reports.dicom.follow_up import read_statements
from tests.audit.factories import add_trail, add_verdict, make_trail
from tests.reports.oracles import get_validation_errors, read_content_values
from tests.support import dicom_factories

EFFUSION = "Pleural effusion"
# The fake model answers "yes" to every question.
# Question, form fields, then the expected answer, coded finding and laterality.
CASES = [
    ("Is there effusion?", {"verdict": "agree"}, "yes", EFFUSION, None),
    ("Any pleural fluid?", {"verdict": "agree", "presence": "present", "side": "left"}, "yes", EFFUSION, "left"),
    ("r/o effusion", {"verdict": "disagree", "presence": "absent", "side": "left"}, "no", None, None),
    ("Is there an effusion?", {"verdict": "disagree", "presence": "indeterminate"}, None, None, None),
    ("Is the chest free of effusion?", {"verdict": "agree"}, "yes", None, None),
    ("Is there no effusion?", {"verdict": "disagree", "presence": "present", "side": "right"}, "no", EFFUSION, "right"),
    ("Is the heart size normal?", {"verdict": "disagree", "presence": "present"}, "no", "Cardiomegaly", None),
    ("Left effusion?", {"verdict": "disagree", "presence": "present", "side": "right"}, "no", EFFUSION, "right"),
    ("Bilateral effusions?", {"verdict": "disagree", "side": "right"}, "no", EFFUSION, "right"),
    ("Right effusion?", {"verdict": "agree", "presence": "present", "side": "bilateral"}, "yes", EFFUSION, "bilateral"),
    ("Isn't there an effusion?", {"verdict": "disagree", "presence": "absent"}, "pleural effusion absent", None, None),
    ("Large effusion?", {"verdict": "disagree", "presence": "present", "answer": "no"}, "no", EFFUSION, None),
    ("Which side is the effusion on?", {"verdict": "disagree", "side": "left"}, "left", EFFUSION, "left"),
]


@pytest.fixture
def ask_about_radiograph(engine, cli, tmp_path):
    def ask_questions(*questions):
        image = dicom_factories.save_dataset(
            dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "in.dcm"
        )
        return [
            SimpleNamespace(**json.loads(line)) for line in cli("ask", image, *questions, "--json").out.splitlines()
        ]

    return ask_questions


def verify_report(client, trail):
    """Submit the page's own field values, as a browser does, and return the path of the verified report."""
    page = client.get(f"/trails/{trail.trail_id}").text
    fields = re.findall(r'<input name="(\w+)"[^>]* value="([^"]*)"', page)
    fields += re.findall(r'type="radio" name="(\w+)" value="(\w*)" checked', page)
    fields = {name: html.unescape(value) for name, value in fields}
    assert client.submit_trail_form(trail.trail_id, "report", action="verified", **fields).status_code == 200
    (path,) = Path(trail.report).parent.glob(f"{Path(trail.report).stem}-SR-*.dcm")
    return path


def test_choice_gives_the_answer_and_the_coded_finding_for_every_wording(ask_about_radiograph, make_client):
    trails, vera = ask_about_radiograph(*(case[0] for case in CASES)), make_client("vera", verifier=True)
    for trail, (question, fields, *_) in zip(trails, CASES, strict=True):
        assert vera.submit_trail_form(trail.trail_id, "verdict", **fields).status_code == 200, question
    path = verify_report(vera, trails[-1])
    assert get_validation_errors(path) == []
    report = dcmread(path)
    codes = [None if name == "Imaging Region of Interest" else name for name in read_content_values(report, "Finding")]
    actual = [
        (statement.answer, code, statement.side) for statement, code in zip(read_statements(report), codes, strict=True)
    ]
    assert actual == [case[2:] for case in CASES]


def test_free_text_and_contradictory_choices_are_refused_and_kept(ask_about_radiograph, make_client):
    (trail,), ann = ask_about_radiograph("Is there effusion?"), make_client("ann")
    for fields, message in (
        ({"verdict": "disagree"}, "Choose whether pleural effusion is present"),
        ({"verdict": "disagree", "answer": "small left effusion"}, "Words go in a comment"),
        ({"verdict": "disagree", "presence": "present"}, "Agree to save it"),
        ({"verdict": "agree", "presence": "absent"}, "Disagree to save it"),
        ({"verdict": "agree", "presence": "indeterminate"}, "Disagree to save it"),
        ({"verdict": "agree", "side": "upper"}, "side must be one of"),
    ):
        response = ann.submit_trail_form(trail.trail_id, "verdict", report_comment="my words", **fields)
        assert response.status_code == 400 and message in response.text and 'value="my words"' in response.text
        assert "presence" not in fields or f'value="{fields["presence"]}" checked' in response.text


def test_export_has_the_choice_and_the_data_set_has_only_real_answers(ask_about_radiograph, make_client, cli, tmp_path):
    trails, ann = ask_about_radiograph("Is there no effusion?", "Where is the effusion?"), make_client("ann")
    for trail in trails:
        ann.submit_trail_form(trail.trail_id, "verdict", verdict="disagree", presence="present", side="left")
    rows = csv.DictReader(cli("audit", "export", "--format", "csv").out.splitlines())
    assert [(row["corrected_answer"], row["reviewed_presence"], row["reviewed_side"]) for row in rows] == [
        ("no", "present", "left"),
        ("left pleural effusion present", "present", "left"),
    ]
    assert cli("audit", "export", "--format", "dataset", "--out", tmp_path / "site").status == 0
    lines = [line for path in (tmp_path / "site").glob("*.jsonl") for line in path.read_text().splitlines()]
    assert [json.loads(line)["answer"] for line in lines] == ["no"]


def test_page_shows_the_reason_code_and_the_input_check(engine, make_client):
    check = InputCheck(orientation="rotate_90", is_negative=True, is_side_certain=False)
    examination = make_trail().examination.model_copy(update={"input_check": check})
    withheld = {"status": "indeterminate", "answer": None, "reason": "Withheld.", "reason_code": "some_rule"}
    trail = add_trail(engine, examination=examination, **withheld)
    page = make_client("ann").get(f"/trails/{trail.trail_id}").text
    assert all(text in page for text in ("some_rule", "reoriented: rotate 90", "is a negative", "appears mirrored"))


def test_only_the_report_comment_is_sent_and_a_purge_erases_it(engine, ask_about_radiograph, make_client, cli):
    (trail,), vera = ask_about_radiograph("Is there effusion?"), make_client("vera", verifier=True)
    vera.submit_trail_form(trail.trail_id, "verdict", verdict="agree", report_comment="loculated", comment="internal")
    path = verify_report(vera, trail)
    (statement,) = read_statements(dcmread(path))
    assert (statement.comment, statement.review) == ("loculated", "confirmed")
    assert b"internal" not in path.read_bytes()
    assert cli("audit", "purge", "--patient", "P001", "--yes").status == 0
    assert "loculated" not in cli("audit", "show", trail.trail_id, "--json").out


def test_verdicts_without_a_choice_still_verify(engine, ask_about_radiograph, make_client):
    """Version 0.1.0 stored only the typed answer."""
    trails = ask_about_radiograph("Is there no effusion?", "Is there effusion?")
    add_verdict(engine, trails[0], "disagree", answer="No.", comment="internal")
    add_verdict(engine, trails[1], "disagree", answer="small left effusion")
    path = verify_report(make_client("vera", verifier=True), trails[1])
    actual = [(statement.answer, statement.presence, statement.comment) for statement in read_statements(dcmread(path))]
    assert actual == [("No.", "present", None), ("small left effusion", None, None)]
