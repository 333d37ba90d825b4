"""The delivery state of a report at each destination, read from the node's outbox table."""

from dataclasses import dataclass

from sqlalchemy import Connection, Table, select

from cotbox_clinic.audit.query.filters import Condition
from cotbox_clinic.audit.tables import trails
from cotbox_clinic.web.review.verification import ReportReviewState

FOLLOW_UP_LABELS = {"verified": "an earlier verified report", "withdrawn": "an earlier withdrawal"}
# Keyed by delivery state, plus `not_queued`: the node has not yet processed a verification or withdrawal.
STATE_LABELS = {
    "delivered": "delivered",
    "waiting": "not delivered yet",
    "parked": "delivery failed",
    "cancelled": "delivery cancelled",
    "held": "held until it is verified",
    "withheld": "not sent",
    "replaced": "replaced before delivery",
    "not_queued": "not delivered yet: waiting for the node",
}


@dataclass(frozen=True)
class DeliveryState:
    """The state of the newest version of a report (unverified, verified or withdrawn) at one destination."""

    destination: str
    state: str
    reason: str
    last_delivered: str | None  # Describes an earlier version that the destination has received instead.

    @property
    def label(self) -> str:
        return STATE_LABELS[self.state]


def build_held_condition(deliveries: Table) -> Condition:
    """Match the trails whose report is held for some destination."""
    return trails.c.report_uid.in_(select(deliveries.c.report_uid).where(deliveries.c.state == "held"))


def load_delivery_states(connection: Connection, deliveries: Table, report: ReportReviewState) -> list[DeliveryState]:
    original_uid, links = report.trails[0]["report"]["sop_instance_uid"], report.links
    versions = {original_uid: "the unverified report"} | {
        event["details"]["report_uid"]: FOLLOW_UP_LABELS[event["details"]["action"]] for event in report.follow_ups
    }
    if links.is_retracted:
        versions[links.superseded_by] = "the retraction"
    newest_uid = list(versions)[-1]
    versions |= {
        event["details"]["report_uid"]: FOLLOW_UP_LABELS[event["details"]["action"]]
        for event in links.reviewed_follow_ups
    }
    query = deliveries.select().where(deliveries.c.report_uid.in_(versions)).order_by(deliveries.c.id)
    # A presentation state or key image has the `report_uid` of its SR.
    rows = [row for row in connection.execute(query) if row.file["sop_instance_uid"] == row.report_uid]
    is_queued = any(row.report_uid == newest_uid for row in rows)
    has_successor = links.superseded_by and not (links.is_retracted or links.pending_report_uid)
    states = []
    for destination in sorted({row.destination for row in rows}):
        by_uid = {row.report_uid: row for row in rows if row.destination == destination}
        if newest := by_uid.get(newest_uid):
            state, reason = newest.state, newest.reason
        else:
            is_never_sent = report.state == "withdrawn" and all(row.state == "withheld" for row in by_uid.values())
            state, reason = (
                "withheld" if is_queued or is_never_sent or not report.latest_follow_up else "not_queued",
                "",
            )
        delivered = [versions[uid] for uid, row in by_uid.items() if row.state == "delivered"]
        is_behind = delivered and state != "delivered" and not has_successor
        states.append(DeliveryState(destination, state, reason, delivered[-1] if is_behind else None))
    return states
