"""The review workflow in Chromium, against real `listen`, `review` and PACS processes."""

import re

import pytest
from selenium.webdriver import Keys

from cotbox_clinic.domain.inference import Epoch
from cotbox_clinic.reports.dicom.follow_up import read_statements
from cotbox_clinic.web.auth.accounts import add_account, build_account
from tests.audit.factories import SPECIAL_STRINGS, add_trail, add_verdict, make_trail
from tests.support import dicom_factories
from tests.support.node_harness import NodeHarness, Pacs, store_datasets, wait_until

WHITE, AMBER, GREEN, BLUE = (255, 255, 255), (255, 176, 0), (63, 208, 160), (108, 188, 240)
PASSWORD = "correct horse"


@pytest.fixture(autouse=True)
def assert_empty_console(browser):
    """Fail on a script error, a missing file or a blocked cross-origin asset."""
    yield
    assert browser.get_log("browser") == []


def start_and_sign_in(browser, site):
    add_account(site.engine, build_account("vera", "Verifier^Test", True), PASSWORD, "test")
    site.start("review", "--port", "0")
    url = wait_until(lambda: re.search(r"pages are at (\S+)", site.log))[1]
    browser.sign_in(url, "Vera", PASSWORD)
    return url


def approx_box(box, columns=1, rows=1):
    return pytest.approx([corner / size for corner, size in zip(box, (columns, rows) * 2, strict=True)], abs=0.008)


def test_review_workflow_delivers_verified_and_withdrawal_reports(browser, home):
    # Larger than the stored rendering, and with non-square pixels.
    patch, size = (300, 180, 750, 420), (1500, 600)
    image = dicom_factories.make_radiograph(600, 1500, patch, PatientName="Sought^Patient", PixelSpacing=[0.4, 0.2])
    with Pacs() as pacs, Pacs() as holding_pacs:
        peers = {"holding": {"address": holding_pacs.address, "hold_for_review": True}}
        node, review = {"send_to": [pacs.address, "holding"]}, {"organization": "Test Hospital"}
        with NodeHarness(home, node, peers=peers, review=review) as site:
            site.listen()
            assert store_datasets(site.port, image, dicom_factories.make_radiograph(PatientID="OTHER")) == [0, 0]
            wait_until(lambda: len(pacs.received) == 2)
            (first,) = pacs.of(image)
            url = start_and_sign_in(browser, site)
            assert len(browser.get_texts("[data-row]")) == 2

            with browser.wait_for_navigation():
                browser.press_keys("/", "sought", Keys.ENTER)
            assert len(browser.get_texts("[data-row]")) == 1
            with browser.wait_for_navigation():
                browser.press_keys("j", Keys.ENTER)
            assert browser.find_color_bounds("#full-image", WHITE) == approx_box(patch, *size)
            assert browser.find_color_bounds("#full-image", AMBER) == approx_box(patch, *size)
            assert browser.find_color_bounds("#crop", WHITE) == approx_box((0, 0, 1, 1))
            shape = browser.query_selector("#full-image").rect
            assert shape["width"] / shape["height"] == pytest.approx(1500 / 1200, rel=0.01)
            assert "holding held until it is verified" in " ".join(browser.query_selector("#deliveries").text.split())

            browser.drag_pointer("#full-image", (0.9, 0.8), (0.6, 0.5))
            drawn = tuple(map(int, browser.query_selector("[name=box]").get_property("value").split()))
            assert approx_box(drawn, *size) == [0.6, 0.5, 0.9, 0.8]
            with browser.wait_for_navigation():
                browser.press_keys(
                    "p", Keys.ENTER, "l", Keys.ENTER, "c", Keys.ENTER, "small", Keys.ESCAPE, "a", Keys.ENTER
                )
            assert browser.find_color_bounds("#full-image", GREEN) == approx_box(drawn, *size)
            assert holding_pacs.received == []
            with browser.wait_for_navigation():
                browser.query_selector("[value=verified]").click()
                browser.switch_to.alert.accept()

            wait_until(lambda: len(pacs.of(image)) == 2 and holding_pacs.received)
            assert holding_pacs.received == pacs.of(image)[1:]
            (verified,) = holding_pacs.received
            (observer,), (statement,) = verified.VerifyingObserverSequence, read_statements(verified)
            assert (verified.VerificationFlag, first.VerificationFlag) == ("VERIFIED", "UNVERIFIED")
            assert (observer.VerifyingObserverName, observer.VerifyingOrganization) == (
                "Verifier^Test",
                "Test Hospital",
            )
            assert (statement.answer, statement.box.corners) == ("yes", drawn)
            assert (statement.presence, statement.side, statement.comment) == ("present", "left", "small")
            earlier = verified.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
            assert earlier.ReferencedSOPInstanceUID == first.SOPInstanceUID

            def is_shown_as_delivered():
                browser.refresh()
                return browser.get_texts("#deliveries td:last-child") == ["delivered"] * 2

            wait_until(is_shown_as_delivered)
            assert browser.get_texts("#report h2 .tag") == ["verified"]

            browser.query_selector("#report summary").click()
            with browser.wait_for_navigation():
                browser.query_selector("[name=reason]").send_keys("wrong patient", Keys.ENTER)
                browser.switch_to.alert.accept()
            wait_until(lambda: len(pacs.of(image)) == 3 and len(holding_pacs.received) == 2)
            assert read_statements(holding_pacs.received[1])[0].status == "withdrawn"

            browser.get(f"{url}?held=on")
            assert "OTHER" in browser.query_selector("tbody").text and len(browser.get_texts("[data-row]")) == 1
            assert "Intact" in site.run("audit", "verify")


def test_slider_and_keyboard_shortcuts(browser, home):
    boxes = [dict(x1=0.5, y1=0.5, x2=1, y2=0.9), dict(x1=0.6, y1=0.6, x2=0.8, y2=0.8)]  # noqa: C408
    epoch_fields = {"box_loss": None, "teacher_on_image": "no", "teacher_on_crop": None, "answer_loss": 0.1}
    epochs = (Epoch(box=None, crop_box=None, **epoch_fields), Epoch(box=boxes[0], crop_box=boxes[1], **epoch_fields))
    with NodeHarness(home) as site:
        add_trail(site.engine, question="Second?", confidence=0.9)
        examination = make_trail().examination.model_copy(update={"epochs": epochs})
        add_trail(site.engine, question="First?", confidence=0.6, examination=examination)
        start_and_sign_in(browser, site)
        with browser.wait_for_navigation():
            browser.press_keys("jjk", Keys.ENTER)
        browser.press_keys(Keys.LEFT)
        assert browser.query_selector("#step-title").text == "Epoch 2 of 2"
        assert browser.find_color_bounds("#full-image", AMBER) == approx_box((0.5, 0.5, 1, 0.9))
        assert browser.find_color_bounds("#crop", BLUE) == approx_box((0.2, 0.25, 0.6, 0.75))
        browser.press_keys(Keys.LEFT, Keys.LEFT)
        assert (browser.find_color_bounds("#full-image", AMBER), browser.query_selector("#no-box").text) == (
            None,
            "No box",
        )

        for key, heading in (("a", ["First?"]), ("n", ["Second?"]), ("d", ["Second?"]), ("n", [])):
            with browser.wait_for_navigation():
                browser.press_keys(key, Keys.ENTER)
            assert browser.get_texts("h1") == heading
        assert browser.query_selector(".empty").text == "Nothing is waiting for review."
        assert [trail["verdict"] for trail in site.list_trails()] == ["disagree", "agree"]


def test_markup_in_values_is_escaped_on_every_page(browser, home):
    text = f"\"'></textarea></title>{SPECIAL_STRINGS[0]}"
    with NodeHarness(home) as site:
        epoch = make_trail().examination.epochs[0].model_copy(update={"teacher_on_image": text})
        examination = make_trail().examination.model_copy(update={"epochs": (epoch,), "raw_answer": text})
        fields = dict.fromkeys(["patient", "name", "question", "sender", "modality", "answer"], text)
        trail = add_trail(site.engine, examination=examination, **fields)
        add_verdict(site.engine, trail, "disagree", answer=f"{text}2", comment=text)
        url = start_and_sign_in(browser, site)
        for path in (
            "?order=newest",
            f"trails/{trail.trail_id}",
            "stats",
            f"?since={text}",
            f"trails/{text[:3]}<script>",
        ):
            browser.get(url + path)
            assert "<script>" in browser.query_selector("main").text
            assert (
                browser.execute_script("return [window.ran, document.querySelector('img, script:not([src])')]")
                == [None] * 2
            )
        # The last two responses are HTTP errors, which the console logs.
        assert [entry["source"] for entry in browser.get_log("browser")] == ["network"] * 2
