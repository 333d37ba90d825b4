"""Snapshots of the chain head. Stored outside the database, they reveal a rebuilt or truncated chain."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection, select

from cotbox_clinic.audit.normalization import format_timestamp
from cotbox_clinic.audit.tables import head
from cotbox_clinic.errors import ClinicError, InvalidInputError


@dataclass(frozen=True)
class ChainCheckpoint:
    position: int
    hash: str
    taken_at: str

    def __post_init__(self) -> None:
        if not (isinstance(self.position, int) and 0 <= self.position < 2**63):
            raise ValueError(f"position must be a non-negative integer, and is {json.dumps(self.position):.40}")
        if not isinstance(self.hash, str):
            raise ValueError(f"hash must be a string, and is {json.dumps(self.hash):.40}")


def create_checkpoint(connection: Connection) -> ChainCheckpoint:
    if not (head_row := connection.execute(select(head)).first()):
        raise ClinicError("The chain is damaged: audit_head has no row. Run `cotbox-clinic audit verify`.")
    return ChainCheckpoint(head_row.position, head_row.hash, format_timestamp(datetime.now(UTC)))


def read_checkpoints(path: Path) -> list[ChainCheckpoint]:
    """Parse JSON Lines as `audit checkpoint` writes them. Raise InvalidInputError for any other content."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    checkpoints = []
    for line_number, line in enumerate(lines, 1):
        try:
            checkpoints += [_parse_checkpoint(line)] if line.strip() else []
        except ValueError as error:
            raise InvalidInputError(
                f"{path}, line {line_number}, is not a checkpoint as `audit checkpoint` writes it: {error}."
            ) from None
    if not checkpoints:
        raise InvalidInputError(f"{path} holds no checkpoint. `audit checkpoint --out FILE` writes one.")
    return checkpoints


def _parse_checkpoint(line: str) -> ChainCheckpoint:
    try:
        values = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at column {error.colno} ({error.msg})") from None
    if not isinstance(values, dict) or values.keys() != {"position", "hash", "taken_at"}:
        raise ValueError("each line must be one JSON object with the keys position, hash and taken_at")
    return ChainCheckpoint(**values)
