"""The worklist, verdicts and follow-up reports, on both databases."""

import html
import json
import re
from pathlib import Path

import pytest
from pydicom import dcmread

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.query import search
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.reports.dicom.follow_up import read_statements
from cotbox_clinic.web.pages import worklist
from tests.audit.factories import SPECIAL_STRINGS, add_trail, add_verdict
from tests.support import dicom_factories

FAILED_FIELDS = dict.fromkeys(["answer", "confidence", "box", "image", "model", "examination", "report"]) | {
    "status": "failed"
}


def get_listed_questions(response):
    return re.findall(r"<a data-row [^>]*>(.*?)</a>", response.text)


def get_error_message(response, statuses=(400, 409)):
    assert response.status_code in statuses
    return html.unescape(re.search(r'role="alert">(.*?)</p>', response.text)[1])


def load_trail_json(cli, trail_id):
    return json.loads(cli("audit", "show", trail_id, "--json").out)


@pytest.fixture
def two_question_report(engine, cli, tmp_path):
    """Return the two trail ids and the path of a report with two questions."""
    file = dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "in.dcm")
    first_result, second_result = map(
        json.loads, cli("ask", file, "Is there effusion?", "An unsure mass?", "--json").out.splitlines()
    )
    return first_result["trail_id"], second_result["trail_id"], Path(first_result["report"])


def read_follow_up_reports(report_path):
    return [dcmread(file) for file in report_path.parent.glob(f"{report_path.stem}-SR-*.dcm")]


def test_worklist_sorts_reviewable_trails_by_ascending_confidence(engine, make_client, monkeypatch):
    for question, confidence in {"c": 0.9, "b": 0.6, "a": None}.items():
        add_trail(engine, question=question, confidence=confidence)
    add_verdict(engine, add_trail(engine, question="judged"), "agree")
    add_trail(engine, question="failed", **FAILED_FIELDS)
    ann = make_client("ann")
    assert get_listed_questions(ann.get("/")) == ["a", "b", "c"]
    assert get_listed_questions(ann.get("/?order=newest")) == ["failed", "judged", "a", "b", "c"]
    assert get_listed_questions(ann.get("/?max_confidence=70%25")) == ["b"]
    assert "is not a date" in get_error_message(ann.get("/?since=soon"))
    monkeypatch.setattr(worklist, "PAGE_SIZE", 2)
    assert get_listed_questions(
        ann.get(html.unescape(re.search(r'data-key="n" href="([^"]*)"', ann.get("/").text)[1]))
    ) == ["c"]


def test_trail_page_and_statistics_render_every_kind_of_trail(engine, make_client, cli):
    ann = make_client("ann", verifier=True)
    assert "No trail matches" in ann.get("/stats").text
    kinds = [
        FAILED_FIELDS,
        {"modality": "US"},
        {"modality": "US", "examination": None},
        {"question": "unsure"},
        {"box": None},
    ]
    kinds += [{"patient": text, "name": text, "question": text} for text in SPECIAL_STRINGS]
    trails = [add_trail(engine, **fields) for fields in (*kinds, {"patient": "gone", "name": "Purged^Name"})]
    add_verdict(engine, trails[-1], "agree", comment="Purged comment")
    assert cli("audit", "purge", "--patient", "gone", "--yes").status == 0
    pages = [ann.get(f"/trails/{trail.trail_id}") for trail in trails]
    assert {page.status_code for page in pages} == {200}
    assert not re.search("Purged, Name|Purged comment|image/png", pages[-1].text)
    assert "100% (21% to 100%), 1 of 1" in ann.get("/stats").text
    assert "There is no trail" in get_error_message(ann.get("/trails/nothing"), [404])
    for trail in (trails[0], trails[-1]):
        assert "nothing to review" in get_error_message(
            ann.submit_trail_form(trail.trail_id, "verdict", verdict="agree")
        )


def test_page_views_and_verdicts_are_logged_without_search_terms(engine, make_client, cli):
    trail_id, ann = add_trail(engine, name="Sought^Name").trail_id, make_client("ann")
    ann.get("/?patient=sought")
    ann.submit_trail_form(
        trail_id, "verdict", verdict="disagree", presence="absent", box="[1, 2, 3, 4]", comment="see the prior"
    )
    first_view, verdict, second_view = load_trail_json(cli, trail_id)["events"]
    assert [(event["kind"], event["actor"]) for event in (first_view, second_view)] == [("look", "ann")] * 2
    assert (verdict["actor"], verdict["details"]) == (
        "ann",
        {"verdict": "disagree", "answer": "no", "box": [1, 2, 3, 4], "presence": "absent", "side": None},
    )
    with engine.connect() as connection:
        page_views = connection.exec_driver_sql(
            "SELECT details FROM qa_events WHERE kind = 'look' ORDER BY position"
        ).all()
    assert json.loads(page_views[1].details) == {"page": "worklist", "filters": ["patient"], "trails": [trail_id]}
    assert cli("audit", "verify").status == 0


def test_invalid_verdict_keeps_the_input(engine, make_client, cli):
    trail_id, ann = add_trail(engine, question="Is this a radiograph?").trail_id, make_client("ann")
    for fields, message in (
        ({"verdict": "agree", "answer": "no"}, "To correct the answer"),
        ({"verdict": "disagree", "answer": "Yes."}, "differs from the model's"),
        ({"verdict": "agree", "box": "1 2 3"}, "four whole numbers"),
        ({"verdict": "agree", "box": "0 0 801 600"}, "within the image"),
        ({"verdict": "disagree", "answer": "x" * 1001}, "at most 1000"),
    ):
        response = ann.submit_trail_form(trail_id, "verdict", comment="my comment", **fields)
        assert message in get_error_message(response) and ">my comment</textarea>" in response.text
    assert load_trail_json(cli, trail_id)["verdict"] is None


def test_verification_requires_all_verdicts_and_the_verifier_role(two_question_report, make_client, cli):
    (first_id, second_id, report_path), ann, vera = (
        two_question_report,
        make_client("ann"),
        make_client("vera", verifier=True),
    )
    ann.submit_trail_form(first_id, "verdict", verdict="disagree", presence="absent")
    assert "1 to go" in get_error_message(vera.submit_trail_form(first_id, "report", action="verified"))
    ann.submit_trail_form(second_id, "verdict", verdict="agree")
    assert "verifier role" in get_error_message(ann.submit_trail_form(first_id, "report", action="verified", seen=0))
    assert "changed while the page was open" in get_error_message(
        vera.submit_trail_form(first_id, "report", action="verified", seen=1)
    )
    assert read_follow_up_reports(report_path) == []

    assert vera.submit_trail_form(first_id, "report", action="verified").status_code == 200
    assert "already says this" in get_error_message(
        vera.submit_trail_form(second_id, "report", action="verified", seen=get_latest_report_position(cli, first_id))
    )
    (verified,) = read_follow_up_reports(report_path)
    assert [statement.answer for statement in read_statements(verified)] == ["no", "yes"]
    assert len(cli("audit", "list", "--json", "--report", verified.SOPInstanceUID).out.splitlines()) == 2

    ann.submit_trail_form(first_id, "verdict", verdict="agree")
    vera.submit_trail_form(first_id, "report", action="verified")
    (second,) = (item for item in read_follow_up_reports(report_path) if item.SOPInstanceUID != verified.SOPInstanceUID)
    assert [statement.answer for statement in read_statements(second)] == ["yes", "yes"]
    assert verified.SOPInstanceUID in str(second.PredecessorDocumentsSequence[0])


def get_latest_report_position(cli, trail_id):
    return [event["position"] for event in load_trail_json(cli, trail_id)["events"] if event["kind"] == "report"][-1]


def test_withdrawal_requires_reason_and_organization_and_is_purged(two_question_report, make_client, cli):
    (first_id, second_id, report_path), vera = two_question_report, make_client("vera", verifier=True, organization="")
    assert "organization" in get_error_message(
        vera.submit_trail_form(first_id, "report", action="withdrawn", reason="Wrong patient")
    )
    assert "Say why" in get_error_message(
        vera.submit_trail_form(first_id, "report", action="withdrawn", organization="Typed")
    )
    vera.submit_trail_form(first_id, "report", action="withdrawn", reason="Wrong patient", organization="Typed")
    (withdrawal,) = read_follow_up_reports(report_path)
    assert withdrawal.VerifyingObserverSequence[0].VerifyingOrganization == "Typed"
    assert {(item.status, item.answer) for item in read_statements(withdrawal)} == {("withdrawn", None)}
    assert "Wrong patient" in cli("audit", "show", second_id).out

    cli("audit", "purge", "--patient", "P001", "--yes")
    assert list(report_path.parent.iterdir()) == []
    assert "Wrong patient" not in cli("audit", "show", second_id).out


def test_superseded_report_cannot_be_signed(engine, two_question_report, make_client):
    (first_id, _, report_path), vera = two_question_report, make_client("vera", verifier=True)
    with begin_write_transaction(engine) as connection:
        append_event(connection, "superseded", {"report_uid": str(dcmread(report_path).SOPInstanceUID), "by": "2.25.7"})
    for action in ("verified", "withdrawn"):
        response = vera.submit_trail_form(first_id, "report", action=action, reason="x", seen=0)
        assert "replaced or retracted" in get_error_message(response) and 'href="/?report=2.25.7"' in response.text


def test_modified_report_file_cannot_be_signed(two_question_report, make_client):
    (first_id, _, report_path), vera = two_question_report, make_client("vera", verifier=True)
    report_path.write_bytes(report_path.read_bytes().replace(b"effusion", b"fracture"))
    assert "has changed since" in get_error_message(
        vera.submit_trail_form(first_id, "report", action="withdrawn", reason="x"), [500]
    )
    assert read_follow_up_reports(report_path) == []


def test_only_a_missing_record_returns_404(engine, make_client, monkeypatch):
    trail_ids = [add_trail(engine, trail_id=trail_id).trail_id for trail_id in ("abc1", "abc2")]
    client = make_client("ann")
    for path, expected_status in {"abd": 404, "abd/next": 404, "abc": 400, "abc1/next?since=soon": 400}.items():
        assert client.get(f"/trails/{path}").status_code == expected_status, path
    monkeypatch.setattr(search, "merge_identifiers", lambda *_: json.loads("corrupt"))
    assert "is damaged" in get_error_message(client.get(f"/trails/{trail_ids[0]}"), [500])
