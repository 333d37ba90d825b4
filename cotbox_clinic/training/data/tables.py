"""CSV tables of a data set, as published or as a spreadsheet saves them."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cotbox_clinic.errors import InvalidInputError

DELIMITERS = ",;\t"
SPLITS = ("train", "validate", "test")


def read_table(path: Path, parsers: Mapping[str, Callable[[str], Any]]) -> list[dict[str, Any]]:
    """Return the rows of `path`, with the columns that `parsers` names in lower case, each converted by its parser.

    The header is the first row that names every column. Rows above it, empty rows and other columns are skipped.

    Raises:
        InvalidInputError: The file is not UTF-8 or has no such header, or a row is invalid. The message names the line.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            headers = ([cell.lower() for cell in row] for row in rows)
            if header := next((names for names in headers if parsers.keys() <= set(names)), None):
                if repeated := [name for name in parsers if header.count(name) > 1]:
                    raise ValueError(f"the column {repeated[0]} occurs more than once")
                return [_parse_row(row, header, parsers) for row in rows if any(row)]
        except (ValueError, csv.Error) as error:
            raise InvalidInputError(f"{path}, line {reader.line_num}: {error}.") from None
    raise InvalidInputError(
        f"{path} has no header row with the columns {', '.join(parsers)}, separated by commas, semicolons or tabs."
    )


def parse_required_text(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


def parse_split(text: str) -> str:
    if text.lower() not in SPLITS:
        raise ValueError(f"is {text!r}, and must be one of {', '.join(SPLITS)}")
    return text.lower()


def parse_number(text: str) -> float:
    """Accept a decimal point or a decimal comma, except where the comma could separate thousands."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"is {text!r}, which is ambiguous: write a decimal point and no thousands separator")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"is {text!r}, and must be a number such as 1234.5")
    return number


def _parse_row(row: list[str], header: list[str], parsers: Mapping[str, Callable[[str], Any]]) -> dict[str, Any]:
    cells = dict(zip(header, row, strict=False))
    if any(row[len(header) :]) or not parsers.keys() <= cells.keys():
        raise ValueError(f"the row has {len(row)} fields, and the header has {len(header)}")
    parsed = {}
    for name, parse in parsers.items():
        try:
            parsed[name] = parse(cells[name])
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    return parsed
