"""Queries for trails and their audit events."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Connection, Select, select, tuple_

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.normalization import normalize_identifier
from cotbox_clinic.audit.query.filters import Condition, Filters, build_prefix_condition, parse_filters
from cotbox_clinic.audit.query.planner import SortOrder, apply_sort_direction, build_index_conditions, get_sort_columns
from cotbox_clinic.audit.tables import records, subjects, trails
from cotbox_clinic.audit.trails import merge_identifiers
from cotbox_clinic.errors import ClinicError, NotFoundError, UsageError

# Rows fetched per round trip when streaming.
BATCH_SIZE = 500


def search_trails(
    connection: Connection,
    filters: Filters,
    order: SortOrder = "newest",
    limit: int | None = None,
    also: Iterable[Condition] = (),
) -> Iterator[JsonObject]:
    """Stream each matching trail as JSON, with `answer_changed`, `views_disagreed`, `verdict` and `purged` added.

    `filters` is keyed by `FILTER_NAMES`. `also` are further SQL conditions on `audit_trails`.
    """
    criteria = parse_filters(connection, filters)
    criteria.other_conditions += also
    where = build_index_conditions(connection.dialect.name, criteria, order, limit)
    query = _select_trails().where(*where).order_by(*apply_sort_direction(get_sort_columns(order), order)).limit(limit)
    return _iter_trails(connection, query if limit else query.execution_options(yield_per=BATCH_SIZE))


def build_cursor_condition(connection: Connection, trail_id: str, order: SortOrder) -> Condition:
    """Match the trails after `trail_id` in `order` (keyset pagination). Raise NotFoundError for an unknown id."""
    keys = get_sort_columns(order)
    if not (
        cursor := connection.execute(select(*keys).where(trails.c.trail_id == normalize_identifier(trail_id))).first()
    ):
        raise NotFoundError(f"There is no trail {trail_id} to continue from.")
    return tuple_(*keys) < tuple(cursor) if order == "newest" else tuple_(*keys) > tuple(cursor)


def build_not_purged_condition() -> Condition:
    return select(subjects.c.position).where(subjects.c.position == trails.c.position).exists()


def resolve_trail(connection: Connection, id_prefix: str) -> JsonObject:
    """Return the trail whose id starts with `id_prefix`. Raise NotFoundError for none, and UsageError for several."""
    if not (prefix := normalize_identifier(id_prefix).replace("-", "")):
        raise UsageError("The trail id is empty. `cotbox-clinic audit list` shows the ids.")
    matches = list(
        _iter_trails(connection, _select_trails().where(build_prefix_condition(trails.c.trail_id, prefix)).limit(2))
    )
    if not matches:
        raise NotFoundError(f"There is no trail {prefix}. `cotbox-clinic audit list` shows the ids.")
    if len(matches) > 1:
        raise UsageError(f"More than one trail's id starts with {prefix}. Give more of it.")
    return matches[0]


def summarize_trail(trail: JsonObject) -> JsonObject:
    """Return a flat record with the fields of `ask --json` and the searchable fields."""
    subject, image, report = trail["subject"], trail["image"] or {}, trail["report"] or {}
    return {
        **{key: trail[key] for key in ("trail_id", "question", "status", "reason", "answer", "confidence", "box")},
        **{key: trail.get(key) for key in ("finding", "probability", "reason_code")},  # Version 0.1.0 stored none.
        "sop_instance_uid": subject.get("sop_instance_uid") or None,
        "frame": image.get("frame"),
        "report": report.get("path") or None,
        "asked_at": trail["asked_at"],
        **{
            key: subject.get(key) or None
            for key in ("patient_id", "patient_name", "accession_number", "study_date", "study_instance_uid")
        },
        "report_uid": report.get("sop_instance_uid"),
        "modality": image.get("kind", {}).get("modality"),
        "scanner": image.get("scanner"),
        "sender": trail["requester"]["who"],
        "model": (trail["model"] or {}).get("name"),
        "raw_answer": (trail["examination"] or {}).get("raw_answer"),
        **{key: trail[key] for key in ("answer_changed", "views_disagreed", "verdict", "purged")},
    }


def list_report_trails(connection: Connection, trail: JsonObject) -> list[JsonObject]:
    """Return all trails of this trail's report, in the report's order."""
    if not trail["report"]:
        return [trail]
    return list(
        search_trails(connection, {}, "oldest", also=[trails.c.report_uid == trail["report"]["sop_instance_uid"]])
    )


def list_follow_up_events(connection: Connection, report_uid: str) -> list[JsonObject]:
    """Return the verification and withdrawal events of the original report `report_uid`, oldest first."""
    return _find_report_events(connection, report_uid, ["report"])


def list_follow_up_uids(connection: Connection, report_uid: str) -> list[str]:
    """Return the UIDs of the reports that verified, withdrew or retracted the model's report, newest first."""
    events = _find_report_events(connection, report_uid, ["report", "retracted"])
    return [event["details"]["report_uid"] for event in reversed(events)]


def _find_report_events(connection: Connection, report_uid: str, kinds: list[str]) -> list[JsonObject]:
    ids = connection.scalars(select(trails.c.trail_id).where(trails.c.report_uid == report_uid)).all()
    return list(iter_events(connection, records.c.trail_id.in_(ids) & records.c.kind.in_(kinds)))


def list_trail_events(connection: Connection, trail: JsonObject) -> list[JsonObject]:
    """Return the events of a trail and of its reports, oldest first."""
    events = list(iter_events(connection, (records.c.trail_id == trail["trail_id"]) & (records.c.kind != "trail")))
    if trail["report"]:
        original_uid = trail["report"]["sop_instance_uid"]
        events += iter_events(
            connection, records.c.report_uid.in_([original_uid, *list_follow_up_uids(connection, original_uid)])
        )
    return sorted({event["position"]: event for event in events}.values(), key=lambda event: event["position"])


def iter_events(connection: Connection, where: Condition) -> Iterator[JsonObject]:
    query = select(records, subjects.c.identifiers).outerjoin(subjects, subjects.c.position == records.c.position)
    for row in sorted(connection.execute(query.where(where)), key=lambda row: row.position):
        yield {
            "position": row.position,
            "recorded_at": row.recorded_at,
            "kind": row.kind,
            "actor": row.actor,
            "details": json.loads(row.details),
            "private": json.loads(row.identifiers or "{}"),
        }


def _select_trails() -> Select[*tuple[Any, ...]]:
    # Subqueries in place of joins leave the planner one table to choose an index for.
    details = select(records.c.details).where(records.c.position == trails.c.position).scalar_subquery()
    identifiers = select(subjects.c.identifiers).where(subjects.c.position == trails.c.position).scalar_subquery()
    return select(details, identifiers, trails.c.answer_changed, trails.c.views_disagreed, trails.c.verdict)


def _iter_trails(connection: Connection, query: Select[*tuple[Any, ...]]) -> Iterator[JsonObject]:
    for details, identifiers, changed, disagreed, verdict in connection.execute(query):
        try:
            trail = merge_identifiers(details, identifiers)
        except (TypeError, ValueError, KeyError):
            raise ClinicError("A trail is damaged. Run `cotbox-clinic audit verify` to identify it.") from None
        yield trail | {
            "answer_changed": bool(changed),
            "views_disagreed": bool(disagreed),
            "verdict": None if verdict == "none" else verdict,
            "purged": identifiers is None,
        }
