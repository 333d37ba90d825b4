"""Verification of the hash chain and every row that it covers, in one snapshot and in constant memory."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from sqlalchemy import Connection, LargeBinary, Row, Select, cast, func, select

from cotbox_clinic.audit.chain.append import (
    GENESIS_HASH,
    RECORD_HASH_COLUMNS,
    SUBJECT_HASH_COLUMNS,
    TRAIL_HASH_COLUMNS,
    hash_values,
)
from cotbox_clinic.audit.chain.checkpoints import ChainCheckpoint
from cotbox_clinic.audit.images import build_image_in_use_condition, hash_stored_image
from cotbox_clinic.audit.query.search import BATCH_SIZE
from cotbox_clinic.audit.tables import erasures, head, records, subjects, trails, views
from cotbox_clinic.audit.verdicts import select_latest_verdict_details

_RECORD_END = len(RECORD_HASH_COLUMNS)
_TRAIL_END = _RECORD_END + len(TRAIL_HASH_COLUMNS)
_SUBJECT_END = _TRAIL_END + len(SUBJECT_HASH_COLUMNS)


@dataclass(frozen=True)
class IntegrityViolation:
    position: int | None
    problem: str
    explanation: str


def find_first_violation(
    connection: Connection, checkpoints: Iterable[ChainCheckpoint] = ()
) -> IntegrityViolation | None:
    """Return the violation with the lowest chain position, or None if the chain is intact."""
    if violation := _select_earliest(
        islice(_check_chain(connection), 1), _check_orphan_rows(connection), _check_images(connection)
    ):
        return violation
    # These checks assume an intact chain, and would otherwise report the wrong record.
    return _select_earliest(
        _check_checkpoints(connection, checkpoints), _check_orphan_erasures(connection), _check_verdicts(connection)
    )


def describe_record(connection: Connection, position: int) -> str:
    query = select(records.c.kind, records.c.trail_id, records.c.recorded_at).where(records.c.position == position)
    if not (row := connection.execute(query).first()):
        return f"record {position}"
    return f"record {position} ({' '.join(str(value) for value in row if value)})"


def _select_earliest(*checks: Iterable[IntegrityViolation]) -> IntegrityViolation | None:
    return min(chain(*checks), key=lambda violation: (violation.position is None, violation.position), default=None)


def _check_chain(connection: Connection) -> Iterator[IntegrityViolation]:
    position, previous_hash = 0, GENESIS_HASH
    with connection.execute(_select_hashed_columns().execution_options(yield_per=BATCH_SIZE)) as rows:
        for row in rows:
            position += 1
            if row.position < position:
                yield IntegrityViolation(row.position, "inserted", "lies before the start of the chain")
            if row.position > position:
                yield _describe_broken_link(connection, position, previous_hash, "missing", "is missing")
            if hash_values(row[:_RECORD_END]) != row.hash:
                yield IntegrityViolation(position, "altered", "does not match its hash: it was altered or inserted")
            if row.previous_hash != previous_hash:
                explanation = (
                    "does not follow from the record before it: that one was rewritten, or one between was removed"
                )
                yield _describe_broken_link(connection, position, previous_hash, "unlinked", explanation)
            yield from _check_hashed_rows(connection, row)
            previous_hash = row.hash
    head_rows = connection.execute(select(head)).all()
    if len(head_rows) != 1:
        yield IntegrityViolation(None, "altered", "the row that marks the end of the chain was removed or doubled")
    elif head_rows[0].position > position:
        yield IntegrityViolation(position + 1, "missing", "is missing: the end of the chain was cut off")
    elif head_rows[0].position < position:
        yield IntegrityViolation(head_rows[0].position + 1, "inserted", "lies past the end of the chain")
    elif head_rows[0].hash != previous_hash:
        yield IntegrityViolation(position, "altered", "is not the record with which the chain ended")


def _select_hashed_columns() -> Select[Any]:
    query = select(
        *(records.c[name] for name in RECORD_HASH_COLUMNS),
        *(trails.c[name].label(f"trail_{name}") for name in TRAIL_HASH_COLUMNS),
        *(subjects.c[name] for name in SUBJECT_HASH_COLUMNS),
        records.c.position,
        records.c.hash,
        erasures.c.purge_position,
        views.c.sha256.label("stored_view"),
    ).select_from(records)
    for table in (trails, subjects, erasures):
        query = query.outerjoin(table, table.c.position == records.c.position)
    return query.outerjoin(views, views.c.sha256 == records.c.view_sha256).order_by(records.c.position)


def _describe_broken_link(
    connection: Connection, position: int, previous_hash: str, problem: str, explanation: str
) -> IntegrityViolation:
    successor = select(func.min(records.c.position)).where(records.c.previous_hash == previous_hash)
    if moved_to := connection.scalar(successor.where(records.c.position > position)):
        return IntegrityViolation(
            position, "reordered", f"is out of order: the record that belongs there is now record {moved_to}"
        )
    return IntegrityViolation(position, problem, explanation)


def _check_hashed_rows(connection: Connection, row: Row[Any]) -> Iterator[IntegrityViolation]:
    purged = row.purge_position is not None
    for description, values, expected in (
        ("search columns", row[_RECORD_END:_TRAIL_END], row.row_sha256),
        ("identifiers", row[_TRAIL_END:_SUBJECT_END], None if purged else row.subject_sha256),
    ):
        if values[0] is None and expected:
            yield IntegrityViolation(
                row.position, "missing", f"has lost its {description}, and no purge accounts for that"
            )
        if values[0] is not None and hash_values(values) != expected:
            yield IntegrityViolation(row.position, "altered", f"has had its {description} altered")
    if row.view_sha256 and not purged and not row.stored_view:
        yield IntegrityViolation(row.position, "missing", "has lost its stored view, and no purge accounts for that")
    if row.kind == "purge":
        erased_positions = connection.scalars(
            select(erasures.c.position).where(erasures.c.purge_position == row.position)
        )
        if mismatches := set(erased_positions) ^ set(json.loads(row.details)["erased"]):
            yield IntegrityViolation(
                min(mismatches), "altered", f"is not marked as purge record {row.position} left it"
            )


def _check_orphan_rows(connection: Connection) -> Iterator[IntegrityViolation]:
    for table in (trails, subjects):
        is_orphan = ~select(records.c.position).where(records.c.position == table.c.position).exists()
        if (position := connection.scalar(select(func.min(table.c.position)).where(is_orphan))) is not None:
            yield IntegrityViolation(position, "inserted", f"is not in the chain, but {table.name} has a row for it")


def _check_orphan_erasures(connection: Connection) -> Iterator[IntegrityViolation]:
    purge_record = select(records.c.position).where(
        records.c.position == erasures.c.purge_position, records.c.kind == "purge"
    )
    if (position := connection.scalar(select(func.min(erasures.c.position)).where(~purge_record.exists()))) is not None:
        yield IntegrityViolation(position, "altered", "is marked as purged, but the chain holds no such purge")


def _check_images(connection: Connection) -> Iterator[IntegrityViolation]:
    first_use = select(func.min(records.c.position)).where(records.c.view_sha256 == views.c.sha256).scalar_subquery()
    png = cast(views.c.png, LargeBinary)
    query = select(first_use, build_image_in_use_condition(), views.c.sha256, views.c.salt, views.c.content_key, png)
    with connection.execute(query.execution_options(yield_per=8)) as rows:
        for position, in_use, sha256, salt, content_key, content in rows:
            if not in_use:
                yield IntegrityViolation(None, "inserted", "a stored view belongs to no trail, or only to purged ones")
            if hash_stored_image(salt, content_key, content) != sha256:
                yield IntegrityViolation(position, "altered", "has had its stored view altered")


def _check_checkpoints(connection: Connection, checkpoints: Iterable[ChainCheckpoint]) -> Iterator[IntegrityViolation]:
    head_position = connection.execute(select(head.c.position)).scalar_one()
    for checkpoint in checkpoints:
        stored_hash = connection.scalar(select(records.c.hash).where(records.c.position == checkpoint.position))
        if checkpoint.position > head_position:
            yield IntegrityViolation(
                head_position + 1,
                "missing",
                f"is missing: the chain had {checkpoint.position} at {checkpoint.taken_at}",
            )
        elif (stored_hash or GENESIS_HASH) != checkpoint.hash:
            explanation = f"is not what it was at {checkpoint.taken_at}: the chain was rebuilt there or earlier"
            yield IntegrityViolation(checkpoint.position, "rebuilt", explanation)


def _check_verdicts(connection: Connection) -> Iterator[IntegrityViolation]:
    query = select(trails.c.position, trails.c.verdict, select_latest_verdict_details(trails.c.trail_id))
    with connection.execute(query.order_by(trails.c.position).execution_options(yield_per=BATCH_SIZE)) as rows:
        for position, verdict, details in rows:
            if verdict != (json.loads(details)["verdict"] if details else "none"):
                yield IntegrityViolation(
                    position, "altered", "is filed under a verdict that is not its newest in the chain"
                )
                return
