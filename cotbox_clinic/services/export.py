"""Exporting trails. An audit event is committed before any data is written; a rejected export logs none."""

import os
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Engine

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.export.dataset import check_site_dataset, write_site_dataset
from cotbox_clinic.audit.export.pseudonyms import get_or_create_pseudonym_key
from cotbox_clinic.audit.export.tabular import iter_exported_trails, write_csv, write_jsonl
from cotbox_clinic.audit.query.filters import Filters, parse_filters
from cotbox_clinic.database import begin_read_snapshot, begin_write_transaction
from cotbox_clinic.errors import UsageError

WRITE_FLAGS = os.O_WRONLY | os.O_CREAT


def export_trails(
    engine: Engine, filters: Filters, destination: Path | int, *, as_csv: bool, include_identifiers: bool, actor: str
) -> int:
    """Write CSV or JSON Lines to a new file or an open file descriptor, and return the number of trails."""
    if isinstance(destination, Path) and destination.is_file():
        raise UsageError(f"{destination} exists already. Name a new file.")
    with begin_read_snapshot(engine) as connection:
        parse_filters(connection, filters)
    key = _record_export(engine, filters, "csv" if as_csv else "jsonl", include_identifiers, actor)
    trail_count = 0

    def iterate_counted_trails() -> Iterator[JsonObject]:
        nonlocal trail_count
        for trail in iter_exported_trails(connection, filters, key, include_identifiers):
            trail_count += 1
            yield trail

    # A new file is readable by its owner only. An existing path may be a pipe or a device.
    descriptor = os.dup(destination) if isinstance(destination, int) else os.open(destination, WRITE_FLAGS, 0o600)
    with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file, begin_read_snapshot(engine) as connection:
        if as_csv:
            write_csv(iterate_counted_trails(), file, include_identifiers)
        else:
            write_jsonl(iterate_counted_trails(), file)
    return trail_count


def export_dataset(engine: Engine, filters: Filters, directory: Path, *, actor: str) -> dict[str, int]:
    """Write the reviewed trails as a data set without identifiers, and return the example count of each split."""
    with begin_read_snapshot(engine) as connection:
        parse_filters(connection, filters)
        check_site_dataset(connection, filters, directory)
    key = _record_export(engine, filters, "dataset", False, actor)
    with begin_read_snapshot(engine) as connection:
        return write_site_dataset(connection, filters, key, directory)


def _record_export(engine: Engine, filters: Filters, format_name: str, include_identifiers: bool, actor: str) -> bytes:
    """Log the export without the filters' values, which may identify a patient. Return the pseudonym key."""
    with begin_write_transaction(engine) as connection:
        key = get_or_create_pseudonym_key(connection)
        details = {"format": format_name, "identifiers": include_identifiers, "filters": list(filters)}
        append_event(connection, "export", details, actor=actor)
    return key
