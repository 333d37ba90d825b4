"""How a model's report relates to the other reports of its study, according to the node's audit events."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, select

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query.search import iter_events, list_follow_up_events
from cotbox_clinic.audit.tables import records


@dataclass(frozen=True)
class ReportLinks:
    superseded_by: str | None
    """The UID of the next report of the study, or of the retraction. If set, this report can no longer be signed."""
    is_retracted: bool
    reviewed_report_uid: str | None
    """The report that a person had decided on before the images changed and this one was written."""
    reviewed_follow_ups: list[JsonObject]
    """The events with which that report was verified or withdrawn, oldest first. Empty if it was retracted."""
    pending_report_uid: str | None
    """The later report that is held for review, while the decision on this one stands."""


def load_report_links(connection: Connection, report_uid: str) -> ReportLinks:
    successor_uids = _list_successor_uids(connection, report_uid)
    reviewed_uid = _find_reviewed_uid(connection, report_uid)
    is_decision_retracted = reviewed_uid is not None and any(
        _find_event(connection, "retracted", uid) for uid in _list_successor_uids(connection, reviewed_uid)
    )
    is_pending = (
        bool(successor_uids)
        and _find_reviewed_uid(connection, successor_uids[-1]) == report_uid
        and not list_follow_up_events(connection, successor_uids[-1])
    )
    return ReportLinks(
        superseded_by=successor_uids[0] if successor_uids else None,
        is_retracted=bool(successor_uids and _find_event(connection, "retracted", successor_uids[0])),
        reviewed_report_uid=reviewed_uid,
        reviewed_follow_ups=list_follow_up_events(connection, reviewed_uid)
        if reviewed_uid and not is_decision_retracted
        else [],
        pending_report_uid=successor_uids[-1] if is_pending else None,
    )


def find_report_flags(connection: Connection, report_uids: Collection[str | None]) -> set[tuple[str, str]]:
    """Return (report UID, event kind) for the events that the worklist marks."""
    query = select(records.c.report_uid, records.c.kind).where(
        records.c.report_uid.in_(report_uids), records.c.kind.in_(["superseded", "changed_after_review"])
    )
    return {(uid, kind) for uid, kind in connection.execute(query)}


def _find_event(connection: Connection, kind: str, report_uid: str) -> JsonObject | None:
    return next(iter_events(connection, (records.c.report_uid == report_uid) & (records.c.kind == kind)), None)


def _find_reviewed_uid(connection: Connection, report_uid: str) -> str | None:
    event = _find_event(connection, "changed_after_review", report_uid)
    return event["details"]["reviewed_report_uid"] if event else None


def _list_successor_uids(connection: Connection, report_uid: str) -> list[str]:
    """Follow the `superseded` events from `report_uid`, and return the UIDs oldest first."""
    uids = [report_uid]
    while event := _find_event(connection, "superseded", uids[-1]):
        uids.append(event["details"]["by"])
    return uids[1:]
