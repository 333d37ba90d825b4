import json
import random
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime, timedelta
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotbox_clinic.audit import append_event, load_trail
from cotbox_clinic.audit.chain.verify import find_first_violation
from cotbox_clinic.audit.query.dates import parse_period
from cotbox_clinic.audit.query.filters import FILTER_NAMES
from cotbox_clinic.audit.query.search import build_cursor_condition, build_not_purged_condition, search_trails
from cotbox_clinic.cli.audit_options import FILTERS
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import UsageError
from tests.audit.factories import SPECIAL_STRINGS, add_trail, add_verdict, make_trail
from tests.support import dicom_factories


@pytest.fixture
def tokyo_timezone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def trails(engine):
    default_trail = make_trail()
    examination = default_trail.examination
    changed = examination.model_copy(update={"unadapted": examination.unadapted.model_copy(update={"answer": "no"})})
    disagreeing = examination.model_copy(
        update={"epochs": (examination.epochs[0].model_copy(update={"teacher_on_crop": "no"}),)}
    )
    fields = {
        "a": {"patient": "ab-007", "name": "Müller^Jo Anne", "examination": changed},
        "b": {"patient": "P2", "name": "Yamada^Tarou=山田^太郎", "sender": "Ward 3", "examination": disagreeing},
        "c": {"patient": "P3", "name": "O'Neil^Pat", "question": "Is the unsure heart 100% large?", "modality": "DX"},
        "d": {
            "patient": "P4",
            "name": "Mullerson^Al",
            "modality": "US",
            "model": default_trail.model.model_copy(update={"name": "Other"}),
        },
    }
    days = ("2025-12-31T14:59:59Z", "2025-12-31T15:00:00Z", "2026-03-14T03:00:00Z", "2026-03-31T03:00:00Z")
    added = {key: add_trail(engine, asked_at=day, **fields[key]) for key, day in zip(fields, days, strict=True)}
    add_verdict(engine, added["a"], "disagree")
    add_verdict(engine, added["a"], "agree")
    add_verdict(engine, added["b"], "disagree", answer="no")
    return added


def test_filters_match_normalized_input(engine, trails, cli, tokyo_timezone):
    with begin_write_transaction(engine) as connection:
        append_event(connection, "report", {"report_uid": "2.25.99"}, trail_id=trails["c"].trail_id)
    cases = {
        "patient": {
            " AB-007 ": "a",
            "muller": "a",
            "MÜLLER, JO": "a",
            "jo anne müller": "a",
            "山田": "b",
            "oneil": "c",
            "P": "",
            "%": "",
        },
        "accession": {"acc-p2": "b", "ACC": ""},
        "study": {trails["b"].subject.study_instance_uid: "b"},
        "report": {trails["a"].report.sop_instance_uid: "a", "2.25.99": "c"},
        "since": {"2026": "dcb", "20260314": "dc", "15 March 2026": "d"},
        "until": {"2025-12-31": "a", "14.03.2026": "cba"},
        "on": {"2026-01-01": "b", "Mar 2026": "dc", "3/14/2026": "c", "today": ""},
        "modality": {"dx": "c", "CT": ""},
        "sender": {"ward  3": "b"},
        "question": {"EFFUSION?": "dba", "100%": "c", "_": ""},
        "answer": {"Yes.": "ba", "no": ""},
        "status": {"out of scope": "d", "Indeterminate": "c"},
        "model": {"other": "d"},
        "min_confidence": {"0.93": "ba", "55%": "cba", "0,931": ""},
        "max_confidence": {"0.55": "c", "93 %": "cba"},
        "verdict": {"agree": "a", "disagree": "b", "none": "dc"},
        "changed": {None: "a"},
        "disagreed": {None: "b"},
    }
    assert list(cases) == list(FILTER_NAMES) == list(FILTERS)
    letters = {trail.trail_id: key for key, trail in trails.items()}

    def list_matches(*options):
        result = cli("audit", "list", "--json", "--limit", 9, *options)
        assert result.status == 0, result.err
        return "".join(letters[json.loads(line)["trail_id"]] for line in result.out.splitlines())

    for name, expected in cases.items():
        option = f"--{name.replace('_', '-')}"
        assert {text: list_matches(option, *filter(None, [text])) for text in expected} == expected
    assert list_matches("--question", "effusion", "--since", "2026", "--status", "answered") == "b"
    assert list_matches("--least-certain") == "cabd"
    assert list_matches("--limit", 2) == "dc"


def test_list_includes_all_fields_of_the_ask_result(engine, cli):
    trail = add_trail(engine)
    assert json.loads(cli("audit", "list", "--json").out).items() >= trail.result.model_dump(mode="json").items()


def test_first_page_is_a_prefix_of_the_full_result_for_every_index(engine):
    generator = random.Random(0)
    for number in range(40):
        fields = {
            "patient": f"P{number % 2}",
            "question": f"Is it {number % 5}?",
            "modality": ("CR", "cr", "US")[number % 3],
        }
        add_trail(
            engine, asked_at=f"2026-03-{generator.randint(10, 20)}T12:00:00Z", confidence=generator.random(), **fields
        )
    filter_values = {"patient": "P1", "question": "is it", "modality": "CR", "since": "2026-03-13", "verdict": "none"}
    filter_values |= {"min_confidence": "0.204", "max_confidence": "0.8"}
    with engine.connect() as connection:
        for names, order in product(
            [*combinations(filter_values, 1), *combinations(filter_values, 2)], ["newest", "least_certain"]
        ):
            filters = {name: filter_values[name] for name in names}
            all_trails = list(search_trails(connection, filters, order))
            next_page_conditions = [
                build_cursor_condition(connection, all_trails[2]["trail_id"], order),
                build_not_purged_condition(),
            ]
            assert [
                *search_trails(connection, filters, order, 3),
                *search_trails(connection, filters, order, 4, next_page_conditions),
            ] == all_trails[:7]


@pytest.mark.parametrize("order", ["newest", "least_certain"])
def test_pagination_neither_skips_nor_repeats_ties(engine, order):
    asked_at = datetime.now(UTC)
    added = {add_trail(engine, asked_at=asked_at, confidence=number % 2 / 2).trail_id for number in range(7)}
    seen = []
    with engine.connect() as connection:
        while page := list(
            search_trails(
                connection, {}, order, 2, [build_cursor_condition(connection, seen[-1], order)] if seen else []
            )
        ):
            seen += [trail["trail_id"] for trail in page]
    assert sorted(seen) == sorted(added)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--since", "01/02/2026"), "could be 2026-01-02 or 2026-02-01"),
        (("--on", "2026-02-30"), "is not a date"),
        (("--until", "9999"), "is not a date"),
        (("--status", "done"), "Choose from answered"),
        (("--min-confidence", "80"), "like 0.8 or 80%"),
        (("--max-confidence", "nan"), "like 0.8 or 80%"),
        (("--patient", " "), "--patient is empty"),
        (("--accession", ""), "--accession is empty"),
    ],
)
def test_invalid_filter_raises_usage_error(cli, options, message):
    result = cli("audit", "list", *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@given(st.dates(datetime(1971, 1, 1, tzinfo=UTC).date(), datetime(2200, 1, 1, tzinfo=UTC).date()))
def test_parse_period_gives_the_same_day_in_every_format(day):
    patterns = ("%Y-%m-%d", "%Y%m%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", " %d-%b-%Y ")
    ((start, end),) = {parse_period(day.strftime(pattern)) for pattern in patterns}
    assert (start.astimezone().date(), end.astimezone().date()) == (day, day + timedelta(days=1))


@given(st.text("0123456789-/.:+ TZdmy", max_size=25))
def test_parse_period_returns_an_interval_or_raises_usage_error(text):
    try:
        start, end = parse_period(text)
    except UsageError as error:
        assert repr(text) in str(error)
    else:
        assert start < end


def test_show_prints_sections_epochs_and_events(engine, cli):
    trail = add_trail(engine, question="unsure of effusion?")
    add_verdict(engine, trail, "disagree", answer="no", comment="see the prior")
    lines = [" ".join(line.split()) for line in cli("audit", "show", trail.trail_id[:8].upper()).out.splitlines()]
    assert {
        "Name TEST, ONE",
        "Withheld yes",
        "Status indeterminate",
        "Box [200, 150, 400, 300] in stored pixels",
    } <= set(lines)
    assert sum("[200, 150, 400, 300] [200, 150, 400, 300] 0.5000 yes yes" in line for line in lines) == 3
    assert "reviewer verdict disagree, answer no, comment see the prior" in lines[-1]
    assert json.loads(cli("audit", "show", trail.trail_id, "--json").out)["events"][0]["kind"] == "verdict"


def test_show_prints_series_screening(cli, tmp_path):
    dicom_factories.write_ct_series(tmp_path / "series", slices=5, patch_on=[3])
    trail_id = json.loads(cli("ask", tmp_path / "series", "Is there a mass?", "--json").out)["trail_id"]
    assert "no on 4 frame(s), yes on 1 frame(s)" in cli("audit", "show", str(uuid.UUID(trail_id))).out


def test_show_rejects_unknown_and_ambiguous_ids(engine, cli):
    for trail_id in ("abc1", "abc2"):
        add_trail(engine, trail_id=trail_id)
    assert "There is no trail abd" in cli("audit", "show", "abd").err
    assert "More than one" in cli("audit", "show", "abc").err


def test_special_characters_are_stored_intact_and_printed_escaped(engine, cli):
    added = [
        add_trail(engine, patient=text, name=text, question=text, sender=text, modality=text)
        for text in SPECIAL_STRINGS
    ]
    output = cli("audit", "list").out + cli("audit", "stats").out
    with engine.connect() as connection:
        assert find_first_violation(connection) is None
        for trail, text in zip(added, SPECIAL_STRINGS, strict=True):
            assert load_trail(connection, trail.trail_id) == trail
            filters = dict.fromkeys(["patient", "question", "sender", "modality"], text)
            assert [match["trail_id"] for match in search_trails(connection, filters)] == [trail.trail_id]
            output += cli("audit", "show", trail.trail_id).out
    assert output.replace("\n", "").isprintable()
    assert r"\x1b[2J" in output


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "list"]])
def test_cli_start_up_imports_no_heavy_library(cli, arguments):
    cli("audit", "list")  # Only the first use of a database needs Alembic.
    command = [sys.executable, "-X", "importtime", "-m", "cotbox_clinic", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "PIL", "pydicom", "alembic", "fastapi", "dbos", "rich"}
