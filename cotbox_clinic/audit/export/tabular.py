"""Export of trails as CSV or JSON Lines, with or without patient identifiers."""

import csv
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal, TextIO

from pydantic import Field
from sqlalchemy import Connection

from cotbox_clinic.audit.chain.append import JsonObject, to_json
from cotbox_clinic.audit.export.pseudonyms import compute_pseudonym
from cotbox_clinic.audit.query.filters import Filters
from cotbox_clinic.audit.query.search import search_trails, summarize_trail
from cotbox_clinic.audit.verdicts import Presence, Side, find_latest_verdict
from cotbox_clinic.domain.trail import Trail

IDENTIFYING_COLUMNS = (
    *("patient_id", "patient_name", "accession_number", "study_date", "study_instance_uid", "sop_instance_uid"),
    *("report_uid", "report"),
)
CSV_COLUMNS = (
    *(
        "trail_id",
        "asked_at",
        "patient",
        *IDENTIFYING_COLUMNS,
        "modality",
        "scanner",
        "sender",
        "model",
        "question",
        "status",
    ),
    *("reason", "answer", "raw_answer", "confidence", "frame", "box", "answer_changed", "views_disagreed", "verdict"),
    *("corrected_answer", "corrected_box", "purged"),
    *("finding", "probability", "reason_code", "reviewed_presence", "reviewed_side"),
)
# A formula character at the start of a cell, also where a spreadsheet splits cells at semicolons.
FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')
# Identifiers that a spreadsheet would corrupt by parsing them as numbers: 007, 1234567890123456, 12E4.
NUMERIC_IDENTIFIER = re.compile(r"0\d+|\d{12,}|\d+[eE]\d+")
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class ExportedTrail(Trail):
    """A line of `audit export --format jsonl`. Without identifiers, `subject` is empty and `report` is null."""

    patient: str | None = Field(description="A pseudonym that is the same in every export. Null once purged.")
    answer_changed: bool
    views_disagreed: bool
    verdict: Literal["agree", "disagree"] | None
    corrected_answer: str | None
    corrected_box: tuple[int, int, int, int] | None
    purged: bool
    reviewed_presence: Presence | None = Field(None, description="The reviewer's choice for a catalogued finding.")
    reviewed_side: Side | None = None


def iter_exported_trails(
    connection: Connection, filters: Filters, key: bytes, include_identifiers: bool = True
) -> Iterator[JsonObject]:
    """Yield the matching trails in the shape of `ExportedTrail`, oldest first. `key` is the pseudonym key."""
    return (
        _build_exported_trail(connection, trail, key, include_identifiers)
        for trail in search_trails(connection, filters, "oldest")
    )


def write_jsonl(trails: Iterable[JsonObject], stream: TextIO) -> None:
    stream.writelines(to_json(trail) + "\n" for trail in trails)


def write_csv(trails: Iterable[JsonObject], stream: TextIO, include_identifiers: bool = True) -> None:
    columns = [name for name in CSV_COLUMNS if include_identifiers or name not in IDENTIFYING_COLUMNS]
    stream.write("\ufeff")  # Excel needs the byte order mark to detect UTF-8.
    writer = csv.writer(stream)
    writer.writerow(["asked_at_utc" if name == "asked_at" else name for name in columns])
    for trail in trails:
        row = trail | summarize_trail(trail)
        row["asked_at"] = f"{datetime.fromisoformat(trail['asked_at']).astimezone(UTC):%Y-%m-%d %H:%M:%S}"
        writer.writerow([escape_csv_cell(row.get(name)) for name in columns])


def escape_csv_cell(value: object) -> object:
    """Insert an apostrophe before text that a spreadsheet would parse as a formula or convert to a number."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = FORMULA_START.sub(r"\1'", CONTROL_CHARACTERS.sub(" ", value))
    return f"'{text}" if NUMERIC_IDENTIFIER.fullmatch(text) else text


def _build_exported_trail(
    connection: Connection, trail: JsonObject, key: bytes, include_identifiers: bool
) -> JsonObject:
    verdict = find_latest_verdict(connection, trail)
    extra_fields = {
        "patient": compute_pseudonym(key, trail["subject"]),
        "corrected_answer": verdict and verdict.answer,
        "corrected_box": verdict and verdict.to_event_details()["box"],
        "reviewed_presence": verdict and verdict.presence,
        "reviewed_side": verdict and verdict.side,
    }
    return trail | extra_fields | ({} if include_identifiers else {"subject": {}, "report": None})
