"""Lists, date ranges and the maximum age in rules, and the reason that a skipped study gives."""

import logging
from datetime import date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import config as pydicom_config

from cotbox_clinic.config import Config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.ingest.routing import compile_routes
from tests.node.driver import send_and_process
from tests.support.dicom_factories import make_item, make_radiograph
from tests.support.node_harness import QUESTION


def build_route(**rule):
    paths = dict.fromkeys(("home", "spool_dir", "reports_dir"), "/unused")
    rules = [{"name": "test", "questions": QUESTION, **rule}] if rule else []
    return compile_routes(Config.model_validate({**paths, "database_url": "sqlite:////unused", "rules": rules}))[0]


@pytest.mark.parametrize(
    ("keyword", "pattern", "value", "expected"),
    [
        ("Modality", "CR, DX", "DX", True),
        ("Modality", "CR,DX", "CR", True),
        ("Modality", "CR\\DX", "DX", True),
        ("Modality", "CR, DX", "CT", False),
        ("Modality", "CR, DX,", "", False),
        ("Modality", "!CT, !MR", "MR", False),
        ("Modality", "!CT, !MR", "CR", True),
        ("ImageType", "ORIGINAL\\PRIMARY", ["DERIVED", "PRIMARY"], False),
        ("StudyDescription", "Chest, PA", "Chest, PA", True),
        ("StudyDescription", "Chest, PA", "Chest", False),
        ("StudyDate", "20240101-", "20240101", True),
        ("StudyDate", "20240101-", "2024.01.02", True),
        ("StudyDate", "20240101-", "20231231", False),
        ("StudyDate", "20240101-", "", False),
        ("StudyDate", "-20240101", "20240102", False),
        ("StudyDate", "!20200101-20201231", "20200601", False),
        ("StudyDate", "-20191231, 20210101-", "20210601", True),
        ("StudyDate", "2024*", "20240601", True),
        ("PatientBirthDate", "-20080101", "19700101", True),
    ],
)
def test_pattern_matches_value(keyword, pattern, value, expected):
    with pydicom_config.disable_value_validation():
        assert build_route(match={keyword: pattern}).matches_header(make_item(**{keyword: value}), "ANY") == expected


def test_sender_accepts_a_comma_separated_list():
    route = build_route(sender="ER, ICU")
    assert [route.matches_header(make_item(), sender) for sender in ("ER", "ICU", "WARD")] == [True, True, False]


@pytest.mark.parametrize(
    ("keyword", "pattern"),
    [("Modality", "!CT, MR"), *(("StudyDate", each) for each in ("2024-01-01", "20241301-", "20240201-20240101", "-"))],
)
def test_ambiguous_list_or_invalid_range_is_refused(keyword, pattern):
    with pytest.raises(ClinicError, match=keyword):
        build_route(match={keyword: pattern})


@given(st.lists(st.dates(date(1900, 1, 1)), min_size=3, max_size=3))
def test_date_range_agrees_with_string_comparison(dates):
    value, *bounds = (f"{each:%Y%m%d}" for each in dates)
    start, end = sorted(bounds)
    route = build_route(match={"StudyDate": f"{start}-{end}"})
    assert route.matches_header(make_item(StudyDate=value), "ANY") == (start <= value <= end)


@pytest.mark.parametrize(
    ("keyword", "age_days", "expected"),
    [("StudyDate", 7, True), ("StudyDate", 8, False), ("ContentDate", 8, False), ("PatientBirthDate", 8, True)],
)
def test_max_study_age(keyword, age_days, expected):
    header = make_item(**{keyword: f"{datetime.now().astimezone() - timedelta(age_days):%Y%m%d}"})
    assert build_route(max_study_age_days=7).matches_header(header, "ANY") == expected


def test_built_in_rule_has_no_age_limit():
    assert build_route().matches_header(make_radiograph(StudyDate="19990101"), "ANY")


def test_skipped_job_names_each_failed_condition_and_only_erasable_records_hold_identifying_values(start_node, caplog):
    caplog.set_level(logging.INFO, "cotbox")
    conditions = {
        "modality": {"match": {"Modality": "CT, MR"}},
        "name": {"match": {"PatientName": "Phantom*"}},
        "sender": {"sender": "ER"},
        "age": {"max_study_age_days": 7},
    }
    site = start_node(rules=[{"name": name, "questions": QUESTION, **rule} for name, rule in conditions.items()])
    send_and_process(site, make_radiograph(PatientName="Secret^Name", StudyDate="20100102"))
    ((job,), (event,)) = site.list_jobs(), site.list_events("skipped")
    for text in ("Modality is 'CR'", "PatientName is 'Secret^Name'", "sender 'MODALITY'", "StudyDate is '20100102'"):
        assert text in job["reason"]
    permanent_text = caplog.text + str(event["details"])
    assert "Modality is 'CR'" in caplog.text and "Secret" not in permanent_text and "20100102" not in permanent_text
