"""Tracking of interrupted transfers, which mark a study as incomplete until a later transfer resolves them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select

from cotbox_clinic.domain.inference import FrozenModel
from cotbox_clinic.node.tables import AnyRow, arrivals, images

BROKEN_ASSOCIATION = "its transfer ended without a release of the association"
REFUSED_INSTANCE = "one of its instances was refused"
FAILED_RETRIEVAL = "the archive did not send all of its instances"


class Interruption(FrozenModel):
    """The value of `arrivals.interruption`."""

    reason: str
    occurred_at: float
    missing_uids: tuple[str, ...] = ()
    """The `images.uid` of the instances that were announced and not stored."""


@dataclass
class ArrivalContent:
    """Counts of the instances in one arrival."""

    instance_count: int = 0
    image_count: int = 0
    new_count: int = 0


def find_resolved_interruptions(
    connection: Connection, study: str, contents: dict[str, ArrivalContent], known_uids: Collection[str]
) -> tuple[list[str], str | None]:
    """Return the arrivals of `study` whose interruption no longer matters, and the reason of one that still does.

    Args:
        connection: A connection in the transaction that closes the study.
        study: The value of `arrivals.study`.
        contents: The content of each arrival that is being closed, by arrival id.
        known_uids: The `images.uid` of the study's instances.
    """
    rows = connection.execute(arrivals.select().where(arrivals.c.study == study).order_by(arrivals.c.started_at)).all()
    complete_rows = [row for row in rows if row.id in contents and row.interruption is None]
    resolved_ids, reason = [], None
    for row in (row for row in rows if row.interruption is not None):
        interruption = Interruption.model_validate(row.interruption)
        unknown_uids = set(interruption.missing_uids).difference(known_uids)
        # An instance that was interrupted before its Study Instance UID may belong to another study.
        unknown_uids -= set(connection.scalars(select(images.c.uid).where(images.c.uid.in_(unknown_uids))))
        # An interrupted repetition of a transfer does not show that the first one was incomplete.
        content = contents.get(row.id)
        is_identified = content and (content.instance_count or interruption.missing_uids)
        is_repetition = content and is_identified and not content.new_count and row is not rows[0]
        later_contents = _get_later_contents(complete_rows, contents, interruption)
        if interruption.reason == FAILED_RETRIEVAL:
            is_retried = any(later.new_count and later.instance_count >= len(known_uids) for later in later_contents)
        else:
            is_retried = any(later.image_count or interruption.missing_uids for later in later_contents)
        if not unknown_uids and (is_repetition or is_retried):
            resolved_ids.append(row.id)
        else:
            reason = interruption.reason
    return resolved_ids, reason


def _get_later_contents(
    rows: Sequence[AnyRow], contents: dict[str, ArrivalContent], interruption: Interruption
) -> list[ArrivalContent]:
    return [contents[row.id] for row in rows if row.started_at >= interruption.occurred_at]
