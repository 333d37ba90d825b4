"""What the pages say about a report: its delivery, later verdicts, and images that changed after review."""

import html
import json
import re
from types import SimpleNamespace

import pytest
from pydicom import dcmread

from cotbox_clinic.audit.query.search import list_follow_up_events, resolve_trail
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.tables import deliveries
from tests.audit.factories import add_verdict
from tests.support import dicom_factories


@pytest.fixture
def create_trail(engine, cli, tmp_path):
    image = dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "in.dcm")

    def ask_question():
        trail = SimpleNamespace(**json.loads(cli("ask", image, "What is shown?", "--json").out))
        trail.report_uid = str(dcmread(trail.report).SOPInstanceUID)
        return trail

    return ask_question


def get_text(client, trail, element_id):
    """Return the text of the element with `element_id` on the trail's page."""
    markup = re.search(rf'<(\w+)[^>]* id="{element_id}".*?</\1>', client.get(f"/trails/{trail.trail_id}").text, re.S)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def issue_report(engine, client, trail, action):
    assert client.submit_trail_form(trail.trail_id, "report", action=action, reason="why").status_code == 200
    with engine.connect() as connection:
        return dcmread(list_follow_up_events(connection, trail.report_uid)[-1]["private"]["report_path"])


def set_delivery(engine, report_uid, destination, state, reason="", file_uid=None):
    key = {"report_uid": str(report_uid), "destination": destination}
    row = {"job": "job", "file": {"sop_instance_uid": file_uid or str(report_uid)}, "state": state, "reason": reason}
    with begin_write_transaction(engine) as connection:
        if not file_uid:
            connection.execute(deliveries.delete().filter_by(**key))
        connection.execute(deliveries.insert().values(**key, **row, attempts=0, created_at=0, due_at=0))


def test_each_destination_shows_the_state_of_the_newest_report(engine, make_client, create_trail):
    trail, vera = create_trail(), make_client("vera", verifier=True)
    assert "no destination" in get_text(vera, trail, "report")
    set_delivery(engine, trail.report_uid, "archive", "held")
    set_delivery(engine, trail.report_uid, "pacs", "delivered")
    set_delivery(engine, trail.report_uid, "pacs", "parked", file_uid="2.25.1")  # A key image.
    assert get_text(vera, trail, "deliveries").endswith("archive held until it is verified pacs delivered")

    add_verdict(engine, trail, "agree")
    verified_uid = issue_report(engine, vera, trail, "verified").SOPInstanceUID
    text = get_text(vera, trail, "report")
    assert text.startswith("Report verified, not delivered") and text.count("waiting for the node") == 2

    set_delivery(engine, verified_uid, "archive", "delivered")
    for state, label in {"waiting": "not delivered yet", "parked": "delivery failed", "cancelled": "cancelled"}.items():
        set_delivery(engine, verified_uid, "pacs", state, "status A700")
        assert get_text(vera, trail, "report").startswith("Report verified, not delivered")
        assert get_text(vera, trail, "deliveries").endswith(f"{label} status A700 Last received: the unverified report")
    set_delivery(engine, verified_uid, "pacs", "delivered")
    assert get_text(vera, trail, "report").startswith("Report verified Verified by vera")

    issue_report(engine, vera, trail, "withdrawn")
    text = get_text(vera, trail, "report")
    assert text.startswith("Report withdrawn, not delivered") and text.count("an earlier verified report") == 2


def test_withdrawal_is_not_owed_to_a_destination_that_received_nothing(engine, make_client, create_trail):
    trail, vera = create_trail(), make_client("vera", verifier=True)
    issue_report(engine, vera, trail, "withdrawn")
    set_delivery(engine, trail.report_uid, "archive", "withheld")
    text = get_text(vera, trail, "report")
    assert text.startswith("Report withdrawn Withdrawn by") and "archive not sent" in text


def test_report_is_outdated_only_while_a_later_verdict_changes_its_content(engine, make_client, create_trail):
    trail, vera = create_trail(), make_client("vera", verifier=True)
    add_verdict(engine, trail, "disagree", answer="a rib")
    issue_report(engine, vera, trail, "verified")
    for changes, is_outdated in (
        ({"answer": "a lung"}, True),
        ({"box": (1, 2, 3, 4)}, True),
        ({"comment": "x"}, False),
    ):
        add_verdict(engine, trail, "disagree", **{"answer": "a rib"} | changes)
        text = get_text(vera, trail, "report")
        assert text.startswith("Report changed since verification") == ("Verified as: a rib" in text) == is_outdated


def test_repeated_request_is_recorded_once_and_a_different_one_conflicts(engine, make_client, create_trail):
    trail, ann, bob = create_trail(), make_client("ann"), make_client("bob")
    clients_and_verdicts = ((ann, "agree"), (ann, "agree"), (ann, "disagree"), (bob, "agree"))
    responses = [
        client.submit_trail_form(trail.trail_id, "verdict", verdict=verdict, verdict_version=0)
        for client, verdict in clients_and_verdicts
    ]
    assert [response.status_code for response in responses] == [200, 200, 409, 409]
    invalid = bob.submit_trail_form(trail.trail_id, "verdict", verdict="agree", verdict_version=0, box="1")
    assert "four whole numbers" in invalid.text and "Another verdict was saved" in invalid.text
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM qa_verdicts").scalar() == 1
        assert resolve_trail(connection, trail.trail_id)["verdict"] == "agree"
