"""Terminal output. Questions and header values are untrusted, so their control characters are escaped."""

import json
import sys
from collections.abc import Iterable, Sequence


def escape_control_characters(text: object) -> str:
    return "".join(char if char.isprintable() or char == "\u3000" else ascii(char)[1:-1] for char in str(text))


def print_line(text: str) -> None:
    print(escape_control_characters(text), flush=True)


def print_message(message: str) -> None:
    """Print a progress, warning or error line to standard error."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def print_json_lines(records: Iterable[object]) -> None:
    sys.stdout.writelines(json.dumps(record) + "\n" for record in records)


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Print one line for each row. Unlike `rich.table.Table`, it neither wraps nor pads the last column."""
    from rich.cells import cell_len

    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print((indent + "  ".join(padded)).rstrip())
