"""The pages after a real node has received late or corrected images."""

from copy import deepcopy
from types import SimpleNamespace

import pytest

from cotbox_clinic.config import Review
from cotbox_clinic.node.tables import deliveries
from cotbox_clinic.web.app import create_app
from cotbox_clinic.web.auth import accounts
from cotbox_clinic.web.dependencies import AppState
from tests.node.conftest import new_site, pacs, receiving, stack, start_node  # noqa: F401 (fixtures)
from tests.node.driver import PATCH, send_and_process
from tests.support.dicom_factories import make_radiograph, make_study_attributes, set_attributes
from tests.support.node_harness import wait_until
from tests.web.conftest import PASSWORD, WebClient
from tests.web.test_report_state import get_text


@pytest.fixture
def site(start_node):  # noqa: F811
    return start_node()


@pytest.fixture
def vera(site):
    accounts.add_account(site.engine, accounts.build_account("vera", None, True), PASSWORD, "test")
    client = WebClient(create_app(AppState(site.engine, Review(organization="Test Hospital"), deliveries)))
    client.sign_in("vera")
    return client


def get_newest_trail(site):
    return SimpleNamespace(**site.list_trails()[-1])


def verify_and_wait(client, trail):
    client.submit_trail_form(trail.trail_id, "verdict", verdict="agree")
    assert client.submit_trail_form(trail.trail_id, "report", action="verified").status_code == 200
    wait_until(lambda: get_text(client, trail, "report").startswith("Report verified Verified by"))


def test_decision_is_shown_as_standing_until_the_changed_report_is_signed(site, vera):
    study = make_study_attributes()
    send_and_process(site, make_radiograph(**study))
    verify_and_wait(vera, reviewed := get_newest_trail(site))
    for _ in range(2):
        send_and_process(site, make_radiograph(patch=PATCH, **study))
    pending = get_newest_trail(site)

    assert vera.get("/?held=on").text.count("images changed after review") == 1
    assert "That decision stands" in get_text(vera, pending, "report-link")
    assert get_text(vera, pending, "deliveries").endswith("is verified Last received: an earlier verified report")
    assert "This decision stands" in get_text(vera, reviewed, "report-link")
    assert f"?report={pending.report['sop_instance_uid']}" in vera.get(f"/trails/{reviewed.trail_id}").text
    assert get_text(vera, reviewed, "report").startswith("Report verified Verified by")

    verify_and_wait(vera, pending)
    assert get_text(vera, reviewed, "report").startswith("Report superseded")


def test_retracted_report_shows_its_retraction_and_cannot_be_verified(site, vera):
    send_and_process(site, image := make_radiograph(patch=PATCH))
    verify_and_wait(vera, retracted := get_newest_trail(site))
    send_and_process(site, set_attributes(deepcopy(image), PatientID="P002", PatientName="Other^Patient"))

    assert get_text(vera, retracted, "report-link").startswith("Retracted.")
    text = get_text(vera, retracted, "report")
    assert text.startswith("Report retracted Verified by") and "Retraction" in text and text.endswith(" delivered")
    vera.submit_trail_form(retracted.trail_id, "verdict", verdict="agree")
    seen = site.list_events("verdict")[-1]["position"]
    assert (
        "replaced or retracted"
        in vera.submit_trail_form(retracted.trail_id, "report", action="verified", seen=seen).text
    )
    moved = get_newest_trail(site)
    assert "has retracted it" in get_text(vera, moved, "report-link")
    assert "Last received" not in get_text(vera, moved, "deliveries")
