"""Parsing and formatting of dates in the local time zone."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cotbox_clinic.errors import UsageError

DAY = timedelta(days=1)
DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")
NAMED_DAY_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y")
MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y")
UNIT_DAYS = {"d": 1, "w": 7, "m": 31, "y": 366}  # Rounded up, so that a purge by age never erases too early.


def parse_period(text: str) -> tuple[datetime, datetime]:
    """Return the half-open UTC interval of the year, month, day, minute or second in `text`, or raise UsageError."""
    with suppress(ValueError, OverflowError):
        if period := _parse_local_period(" ".join(text.replace(",", " ").lower().split())):
            return period[0].astimezone(UTC), period[1].astimezone(UTC)
    raise UsageError(f"{text!r} is not a date. Write it like 2026-03-14, 14 Mar 2026, 2026-03, yesterday or 7d.")


def parse_age(text: str) -> timedelta | None:
    """Parse a duration such as "30d", "6 months" or "2 years ago". Return None for other text."""
    match = re.fullmatch(r"(\d{1,5}) ?(d|days?|w|weeks?|m|months?|y|years?)( ago)?", text.strip().lower())
    return DAY * int(match[1]) * UNIT_DAYS[match[2][0]] if match else None


def format_local_time(timestamp: str, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime(pattern)


def _parse_local_period(text: str) -> tuple[datetime, datetime] | None:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    age = parse_age({"today": "0d", "yesterday": "1d"}.get(text, text))
    if age is not None:
        day = datetime.combine(datetime.now().astimezone().date(), datetime.min.time()) - age
        return day, day + DAY
    if len(days := _parse_with_formats(text, DAY_FORMATS + NAMED_DAY_FORMATS)) > 1:
        raise UsageError(f"{text!r} could be {days[0]:%Y-%m-%d} or {days[1]:%Y-%m-%d}. Write it as YYYY-MM-DD.")
    for day in days:
        return day, day + DAY
    for month in _parse_with_formats(text, MONTH_FORMATS):
        return month, (month + 31 * DAY).replace(day=1)
    for year in _parse_with_formats(text, ("%Y",)):
        return year, year.replace(year=year.year + 1)
    if ":" not in text:
        return None
    start = datetime.fromisoformat(text.upper())
    return start, start + timedelta(seconds=1 if re.search(r"[ t]\d\d:\d\d:\d\d", text) else 60)


def _parse_with_formats(text: str, formats: tuple[str, ...]) -> list[datetime]:
    matches = set()
    for pattern in formats:
        with suppress(ValueError):
            matches.add(datetime.strptime(text, pattern))  # noqa: DTZ007 (local time is meant)
    return sorted(matches)
