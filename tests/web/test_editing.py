"""Unsaved input, concurrent reviewers and sign-out in Chromium, against one `review` process."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import dcmread
from selenium.webdriver import Keys

from cotbox_clinic.audit.query.search import list_trail_events, resolve_trail
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.reports.dicom.follow_up import read_statements
from cotbox_clinic.web.auth.accounts import add_account, build_account
from cotbox_clinic.web.auth.tables import sessions
from tests.audit.factories import add_verdict
from tests.support import dicom_factories
from tests.support.node_harness import NodeHarness, wait_until
from tests.web.conftest import PASSWORD

OPEN_QUESTION = "What is shown?"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with NodeHarness(tmp_path_factory.mktemp("review"), review={"organization": "Test Hospital"}) as site:
        add_account(site.engine, build_account("vera", "Verifier^Test", True), PASSWORD, "test")
        site.start("review", "--port", "0")
        site.url = wait_until(lambda: re.search(r"pages are at (\S+)", site.log))[1]
        yield site


@pytest.fixture
def open_trail(site, browser, cli, monkeypatch, tmp_path):
    """Return a function that asks a question and opens its trail in a signed-in tab."""
    monkeypatch.setenv("COTBOX_DATABASE_URL", site.config.database_url)

    def open_new_trail(question=OPEN_QUESTION, verdict=None, patch=(10, 20, 30, 40)):
        image = dicom_factories.save_dataset(
            dicom_factories.make_radiograph(100, 100, patch, PatientName="Secret^Name"), tmp_path / "in.dcm"
        )
        trail = SimpleNamespace(**json.loads(cli("ask", image, question, "--model", "router", "--json").out))
        trail.url = f"{site.url}trails/{trail.trail_id}"
        if verdict:
            add_verdict(site.engine, trail, verdict)
        browser.get(trail.url)
        if "/sign-in" in browser.current_url:
            submit_credentials(browser)
        return trail

    yield open_new_trail
    for handle in browser.window_handles[1:]:
        browser.switch_to.window(handle)
        browser.close()
    browser.switch_to.window(browser.window_handles[0])
    browser.get("about:blank")
    assert {entry["source"] for entry in browser.get_log("browser")} <= {"network"}


def submit_credentials(browser, password=PASSWORD):
    browser.query_selector("[name=name]").clear()
    browser.query_selector("[name=name]").send_keys("vera")
    with browser.wait_for_navigation():
        browser.query_selector("[name=password]").send_keys(password, Keys.ENTER)


def click_and_wait(browser, selector, confirm=False):
    with browser.wait_for_navigation():
        browser.query_selector(selector).click()
        if confirm:
            browser.switch_to.alert.accept()


def fill_fields(browser, **values):
    for name, value in values.items():
        browser.query_selector(f"[name={name}]").send_keys(value)


def get_values(browser, *names):
    return [browser.query_selector(f"[name={name}]").get_property("value") for name in names]


def get_verdicts(site, trail):
    with site.engine.connect() as connection:
        events = list_trail_events(connection, resolve_trail(connection, trail.trail_id))
    return [event["details"] | event["private"] for event in events if event["kind"] == "verdict"]


def read_issued_statements(trail):
    first = Path(trail.report)
    return [read_statements(dcmread(path))[0] for path in first.parent.glob(f"{first.stem}-SR-*.dcm")]


def expire_sessions(site):
    with begin_write_transaction(site.engine) as connection:
        connection.execute(sessions.update().values(expires_at=0))


def sign_in_from_new_tab(browser, site):
    original_tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    browser.get(site.url)
    submit_credentials(browser)
    browser.switch_to.window(original_tab)


def test_concurrent_verdict_is_shown_as_conflict_and_input_is_kept(site, browser, open_trail):
    trail = open_trail()
    fill_fields(browser, answer="a rib", comment="my note")
    add_verdict(site.engine, trail, "disagree", answer="a clavicle", box=(1, 2, 3, 4), comment="their note")
    click_and_wait(browser, "button.disagree[name=verdict]")
    assert len(get_verdicts(site, trail)) == 1
    assert "not saved" in browser.query_selector("[role=alert]").text
    assert all(
        text in browser.query_selector("#stored-verdict").text
        for text in ("reviewer", "a clavicle", "1 2 3 4", "their note")
    )
    assert get_values(browser, "answer", "comment") == ["a rib", "my note"]
    click_and_wait(browser, "button.disagree[name=verdict]")
    assert [verdict["answer"] for verdict in get_verdicts(site, trail)] == ["a clavicle", "a rib"]


def test_verification_is_refused_while_an_edit_is_unsaved(browser, open_trail):
    trail = open_trail(verdict="agree")
    fill_fields(browser, answer="a rib")
    click_and_wait(browser, "[value=verified]", confirm=True)
    assert read_issued_statements(trail) == []
    assert get_values(browser, "answer") == ["a rib"] and "unsaved" in browser.query_selector("[role=alert]").text

    browser.query_selector("#report summary").click()
    fill_fields(browser, reason="half a reason")
    click_and_wait(browser, "button.disagree[name=verdict]")
    assert get_values(browser, "reason") == ["half a reason"]
    click_and_wait(browser, "[value=verified]", confirm=True)
    assert [statement.answer for statement in read_issued_statements(trail)] == ["a rib"]


def test_side_and_both_boxes_are_shown_before_verification(browser, open_trail):
    trail = open_trail("Is there effusion?", "agree", patch=(20, 60, 80, 90))
    shown = browser.query_selector("#reviewed-answers").text
    assert "pleural effusion present, bilateral" in shown and len(browser.get_texts("#side-boxes rect")) == 2
    browser.press_keys("x", Keys.ENTER)
    click_and_wait(browser, "[value=verified]", confirm=True)
    assert read_issued_statements(trail) == [] and browser.query_selector("[value=absent]").is_selected()
    click_and_wait(browser, "#discard")
    click_and_wait(browser, "[value=verified]", confirm=True)
    (statement,) = read_issued_statements(trail)
    assert statement.side == "bilateral"
    assert [" ".join(map(str, region.box.corners)) for region in statement.regions] == re.findall(r"box (.*)", shown)


@pytest.mark.parametrize("text", ["a dense area", "dav", "no change", "mild"])
def test_typing_without_focus_goes_to_the_note_and_triggers_nothing(site, browser, open_trail, text):
    trail = open_trail(verdict="agree")
    browser.press_keys(text, Keys.ENTER)
    assert browser.current_url == trail.url and get_values(browser, "comment") == [f"{text}\n"]
    assert len(get_verdicts(site, trail)) == 1


def test_leaving_the_page_needs_confirmation_only_with_unsaved_input(browser, open_trail):
    # ChromeDriver accepts the real dialog by itself, so the handler is observed through a synthetic event.
    is_blocked = "return !dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    open_trail()
    assert not browser.execute_script(is_blocked)
    browser.drag_pointer("#full-image", (0.2, 0.2), (0.6, 0.6))
    assert browser.execute_script(is_blocked)
    fill_fields(browser, answer="a rib")
    click_and_wait(browser, "button.agree")
    assert browser.query_selector("[role=alert]") and browser.execute_script(is_blocked)
    click_and_wait(browser, "button.disagree[name=verdict]")
    assert not browser.execute_script(is_blocked)


@pytest.mark.parametrize("is_renewed_in_other_tab", [False, True])
def test_input_survives_an_expired_session(site, browser, open_trail, is_renewed_in_other_tab):
    trail = open_trail()
    input_values = {"answer": 'a "rib" & <b>', "box": "1 2 30 40", "comment": "première\nligne"}
    fill_fields(browser, **input_values)
    expire_sessions(site)
    if is_renewed_in_other_tab:
        sign_in_from_new_tab(browser, site)
    click_and_wait(browser, "button.disagree[name=verdict]")
    if not is_renewed_in_other_tab:
        submit_credentials(browser, "wrong password")
        submit_credentials(browser)
    assert get_values(browser, *input_values) == list(input_values.values())
    assert get_verdicts(site, trail) == []
    click_and_wait(browser, "button.disagree[name=verdict]")
    assert [verdict["answer"] for verdict in get_verdicts(site, trail)] == [input_values["answer"]]


@pytest.mark.parametrize("session_end", ["sign-out", "expiry"])
def test_back_after_the_session_ends_shows_no_patient_data(site, browser, open_trail, session_end):
    open_trail()
    click_and_wait(browser, "nav a[href='/?order=newest']")
    assert "Secret" in browser.page_source
    if session_end == "sign-out":
        click_and_wait(browser, "header button")
    else:
        expire_sessions(site)
    for _ in range(2 if session_end == "sign-out" else 1):
        browser.back()
        assert "Secret" not in browser.page_source
        browser.wait_for_script("document.querySelector('[name=password]')")


def test_sign_out_from_an_older_tab_ends_the_session_and_clears_other_tabs(site, browser, open_trail):
    trail = open_trail()
    expire_sessions(site)
    sign_in_from_new_tab(browser, site)
    older_tab, newer_tab = browser.window_handles
    browser.switch_to.window(newer_tab)
    browser.get(trail.url)
    fill_fields(browser, comment="unsaved note")
    browser.switch_to.window(older_tab)
    click_and_wait(browser, "header button")
    with site.engine.connect() as connection:
        assert connection.execute(sessions.select()).all() == []

    browser.switch_to.window(newer_tab)
    browser.wait_for_script("document.querySelector('[name=password]')")
    assert "Secret" not in browser.page_source
    submit_credentials(browser)
    assert get_values(browser, "comment") == ["unsaved note"]
