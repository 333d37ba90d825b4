"""Parsing of search filters into indexed SQL conditions on `audit_trails`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, case, func, select, union_all

from cotbox_clinic.audit.normalization import (
    format_timestamp,
    normalize_identifier,
    normalize_person_name,
    normalize_phrase,
)
from cotbox_clinic.audit.query.dates import parse_period
from cotbox_clinic.audit.tables import records, subjects, trails
from cotbox_clinic.errors import UsageError

Condition = ColumnElement[bool]
Filters = Mapping[str, str]

STATUSES = ("answered", "indeterminate", "out_of_scope", "failed")
VERDICTS = ("agree", "disagree", "none")
FILTER_NAMES = (
    *("patient", "accession", "study", "report", "since", "until", "on", "modality", "sender", "question", "answer"),
    *("status", "model", "min_confidence", "max_confidence", "verdict", "changed", "disagreed"),
)
MAX_IN_LIST_LENGTH = 1000


@dataclass
class SearchCriteria:
    """Conditions on `trails`, grouped by the kind of index that serves them."""

    identifier_conditions: list[Condition] = field(default_factory=list)
    allowed_values: dict[str, Sequence[str | int]] = field(default_factory=dict)  # Keyed by column name.
    other_conditions: list[Condition] = field(default_factory=list)
    has_date_filter: bool = False

    def build_conditions(self) -> list[Condition]:
        conditions = [
            *(trails.c[name].in_(values) for name, values in self.allowed_values.items()),
            *self.other_conditions,
        ]
        # A patient has few trails. CASE keeps the planner from scanning another condition's index.
        return (
            [*self.identifier_conditions, *(case((condition, 1)) == 1 for condition in conditions)]
            if self.identifier_conditions
            else conditions
        )


def parse_filters(connection: Connection, filters: Filters) -> SearchCriteria:
    """Parse `filters`, keyed by `FILTER_NAMES`. Blank values are ignored, and an invalid one raises UsageError."""
    criteria = SearchCriteria()
    for name, text in filters.items():
        if text.strip():
            _add_filter(criteria, connection, name, text.strip())
    return criteria


def list_distinct_values(connection: Connection, column: Column[Any]) -> list[str]:
    """Emulate a loose index scan with a recursive CTE; neither database uses one for DISTINCT."""
    scan = select(func.min(column).label("value")).cte(recursive=True)
    next_value = select(func.min(column)).where(column > scan.c.value).scalar_subquery()
    scan = scan.union_all(select(next_value).where(scan.c.value.is_not(None)))
    return [value for value in connection.scalars(select(scan.c.value)) if value]


def build_prefix_condition(column: Column[Any], prefix: str) -> Condition:
    return _build_range_condition(column, prefix, prefix + "\U0010ffff")


def _build_range_condition(column: Column[Any], first: str, last: str) -> Condition:
    # PostgreSQL's BETWEEN does not parse with the COLLATE that SQLAlchemy adds to these parameters.
    return (column >= first) & (column <= last)


def _add_filter(criteria: SearchCriteria, connection: Connection, name: str, text: str) -> None:
    match name:
        case "patient":
            criteria.identifier_conditions.append(
                _build_subject_condition(
                    subjects.c.patient_key == normalize_identifier(text), *_build_name_conditions(text)
                )
            )
        case "accession":
            criteria.identifier_conditions.append(
                _build_subject_condition(subjects.c.accession_key == normalize_identifier(text))
            )
        case "study":
            criteria.identifier_conditions.append(
                _build_subject_condition(subjects.c.study_uid == normalize_identifier(text))
            )
        case "report":
            criteria.identifier_conditions.append(
                trails.c.report_uid == _resolve_original_report_uid(connection, normalize_identifier(text))
            )
        case "since" | "until" | "on":
            start, end = map(format_timestamp, parse_period(text))
            criteria.other_conditions += [trails.c.asked_at >= start] if name != "until" else []
            criteria.other_conditions += [trails.c.asked_at < end] if name != "since" else []
            criteria.has_date_filter = True
        case "modality" | "sender" | "model":
            criteria.allowed_values[name] = [
                value
                for value in list_distinct_values(connection, trails.c[name])
                if normalize_identifier(value) == normalize_identifier(text)
            ]
        case "question":
            column, words = trails.c.question_key, normalize_phrase(text)
            questions = [question for question in list_distinct_values(connection, column) if words in question]
            if len(questions) <= MAX_IN_LIST_LENGTH:
                criteria.allowed_values[column.name] = questions
            else:
                criteria.other_conditions.append(column.contains(words, autoescape=True))
        case "answer":
            criteria.allowed_values["answer_key"] = [normalize_phrase(text)]
        case "status" | "verdict":
            criteria.allowed_values[name] = [_parse_choice(name, text, STATUSES if name == "status" else VERDICTS)]
        case "min_confidence" | "max_confidence":
            bound, is_minimum = _parse_confidence(text), name == "min_confidence"
            percents = range(round(bound * 100), 101) if is_minimum else range(round(bound * 100) + 1)
            criteria.allowed_values["certainty"] = [
                value for value in criteria.allowed_values.get("certainty", percents) if value in percents
            ]
            criteria.other_conditions.append(
                trails.c.confidence >= bound if is_minimum else trails.c.confidence <= bound
            )
        case "changed":
            criteria.allowed_values["answer_changed"] = [1]
        case "disagreed":
            criteria.allowed_values["views_disagreed"] = [1]
        case _:
            raise ValueError(f"Unknown filter {name!r}; expected one of {FILTER_NAMES}")


def _build_subject_condition(*alternatives: Condition) -> Condition:
    return trails.c.position.in_(
        union_all(*(select(subjects.c.position).where(condition) for condition in alternatives))
    )


def _build_name_conditions(text: str) -> list[Condition]:
    """Match names that start with the words of `text` in any rotation, so the family name may be anywhere."""
    words = normalize_person_name(text.partition("=")[0]).split()[:8]
    rotations = {" ".join(words[start:] + words[:start]) for start in range(len(words))}
    # No character of a key sorts between the space and "!".
    columns = (subjects.c.name_key, subjects.c.other_name_key)
    return [
        _build_range_condition(column, rotation, f"{rotation}!") for rotation in sorted(rotations) for column in columns
    ]


def _resolve_original_report_uid(connection: Connection, uid: str) -> str:
    """Map a follow-up report's UID to the original report's, which is the one that trails store."""
    trail_id = select(records.c.trail_id).where(records.c.report_uid == uid, records.c.trail_id.is_not(None)).limit(1)
    return connection.scalar(select(trails.c.report_uid).where(trails.c.trail_id == trail_id.scalar_subquery())) or uid


def _parse_choice(name: str, text: str, choices: tuple[str, ...]) -> str:
    word = normalize_identifier(text).replace("-", "_").replace(" ", "_")
    if word not in choices:
        raise UsageError(f"{text!r} is not a {name}. Choose from {', '.join(choices)}.")
    return word


def _parse_confidence(text: str) -> float:
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise UsageError(f"{text!r} is not a confidence. Write it like 0.8 or 80%.")
    return value
