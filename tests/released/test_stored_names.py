"""Names and digests that release 0.1.0 stored or printed. Names may be added; none of these may change."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cotbox_clinic.audit.chain import append
from cotbox_clinic.node import tables
from cotbox_clinic.node.ingest.identifiers import hash_strings
from cotbox_clinic.node.jobs import queue
from cotbox_clinic.reports.dicom.uids import derive_series_uid, derive_uid
from tests.support.node_harness import ROOT

RELEASED_NAMES = json.loads(Path(__file__).with_name("schema_names.json").read_text())


def iterate_names(schema, definitions, path="", ancestors=()):
    """Yield the path of each key in `schema`, and `path=value` for each enum value, independently of class names."""
    if (reference := schema.get("$ref")) and reference not in ancestors:
        yield from iterate_names(definitions[reference.split("/")[-1]], definitions, path, (*ancestors, reference))
    yield from (f"{path}={value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else []))
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from iterate_names(child, definitions, f"{path}.{key}", ancestors)
    for child in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from iterate_names(child, definitions, path, ancestors)


@pytest.mark.parametrize("name", RELEASED_NAMES)
def test_schema_keeps_each_released_key_and_enum_value(name):
    schema = json.loads((ROOT / f"schemas/{name}.json").read_text())
    assert set(RELEASED_NAMES[name]) - set(iterate_names(schema, schema.get("$defs", {}))) == set()


def test_record_hash_input_is_unchanged():
    def compute_sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    trail_row, subject_row = (
        {name: name for name in columns} for columns in (append.TRAIL_HASH_COLUMNS, append.SUBJECT_HASH_COLUMNS)
    )
    row_sha256 = compute_sha256(
        '["trail_id","asked_at","report_uid","status","modality","sender","scanner","model","question_key",'
        '"answer_key","confidence","certainty","answer_changed","views_disagreed","seconds"]'
    )
    subject_sha256 = compute_sha256(
        '["salt","patient_key","name_key","other_name_key","accession_key","study_uid","identifiers"]'
    )
    recorded_at, details = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), {"report_uid": "2.25.1", "x": 0.5}
    record = append.build_hashed_record(
        "previous", recorded_at, "kind", "é", None, details, trail_row, subject_row, "view"
    )
    assert record["hash"] == compute_sha256(
        rf'["previous","2026-01-02T03:04:05.000000Z","kind","\u00e9",null,"2.25.1","{row_sha256}","{subject_sha256}",'
        r'"view","{\"report_uid\":\"2.25.1\",\"x\":0.5}"]'
    )


def test_queue_names_and_states_are_unchanged():
    names = queue.APPLICATION_NAME, queue.QUEUE_NAME, queue.WORKFLOW_NAME, queue.APPLICATION_VERSION
    assert names == ("cotbox-clinic", "studies", "answer", "1")
    assert {"open", "ended"} <= set(tables.UNCLOSED_STATES)
    assert {"queued", "running", "parked"} <= set(tables.UNANSWERED_STATES)
    assert {"waiting", "parked", "held"} <= set(tables.UNDELIVERED_STATES)


def test_derived_identifiers_are_unchanged():
    assert derive_uid("job", "report") == "2.25.291746506628573453604026733237449891331"
    assert derive_series_uid("2.25.1") == "2.25.8647614280624560892268530673706394215"
    assert hash_strings("2.25.1", "P1", "name") == "b7dfc063a28e6890666bc08455cc2e2b"
