"""The conditions of a rule: patterns and date ranges for an attribute, and the maximum age of a study."""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, dictionary_VM, dictionary_VR, keyword_dict, keyword_for_tag
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.imaging.metadata import read_image_metadata

BODY_PART, VIEW_POSITION = Tag("BodyPartExamined"), Tag("ViewPosition")
# The first of these that holds a valid date gives a study's age. `fetch` overrides the conditions on all of them.
STUDY_DATE_TAGS = tuple(Tag(keyword) for keyword in ("StudyDate", "SeriesDate", "AcquisitionDate", "ContentDate"))
# A value of these VRs cannot contain a comma (PS3.5 6.2), so a comma in a pattern separates alternatives.
COMMA_FREE_VRS = frozenset(("AS", "CS", "DA", "DS", "DT", "IS", "SS", "TM", "UI", "UL", "US"))


@dataclass(frozen=True)
class Alternatives:
    """Case-insensitive patterns with * and ?, and inclusive date ranges."""

    patterns: Sequence[re.Pattern[str]]
    date_ranges: Sequence[tuple[date, date]] = ()

    def match_any(self, values: Sequence[str]) -> bool:
        dates = [parsed for value in values if self.date_ranges and (parsed := parse_date(value))]
        return any(pattern.fullmatch(value) for pattern in self.patterns for value in values) or any(
            start <= each <= end for start, end in self.date_ranges for each in dates
        )


@dataclass(frozen=True)
class Condition:
    tag: BaseTag
    description: str
    """The patterns as the config file gives them."""
    included: Alternatives
    excluded: Alternatives

    @property
    def name(self) -> str:
        return keyword_for_tag(self.tag) or str(self.tag)

    def accepts_values(self, values: Sequence[str]) -> bool:
        return self.included.match_any(values) and not self.excluded.match_any(values)


def parse_condition(key: str, patterns: Sequence[str]) -> Condition:
    """Parse one entry of a rule's `match` table. Raises InvalidInputError if it could never match."""
    tag = _parse_tag(key)
    vr, vm = (dictionary_VR(tag), dictionary_VM(tag)) if dictionary_has_tag(tag) else ("UN", "1-n")
    included, excluded = [], []
    for pattern in patterns:
        items = split_alternatives(pattern, r"[,\\]" if vm == "1" else ",") if vr in COMMA_FREE_VRS else [pattern]
        if pattern.startswith("!") and not all(item.startswith("!") for item in items[1:]):
            raise InvalidInputError(f'{key} = "{pattern}" is ambiguous. Put ! before each value that must not match.')
        included += [item for item in items if not item.startswith("!")]
        excluded += [item[1:] for item in items if item.startswith("!")]
    alternatives = [_parse_alternatives(key, items, vr == "DA") for items in (included or ["*"], excluded)]
    return Condition(tag, ", ".join(f'"{pattern}"' for pattern in patterns), *alternatives)


def split_alternatives(pattern: str, separator: str = ",") -> list[str]:
    """Return the items of a list such as "CR, DX", then `pattern` itself, for a nonconformant value that equals it."""
    items = [item.strip() for item in re.split(separator, pattern) if item.strip()]
    return [pattern] if items in ([], [pattern.strip()]) else [*items, pattern]


def compile_patterns(patterns: Sequence[str]) -> list[re.Pattern[str]]:
    # fnmatch's translation bounds the backtracking of many stars. Brackets are literal text in a description.
    return [re.compile(fnmatch.translate(each.strip().replace("[", "[[]")), re.IGNORECASE) for each in patterns]


def parse_date(value: str) -> date | None:
    """Parse a DA value, or YYYY.MM.DD or YYYY-MM-DD as old equipment writes it. Return None if it is invalid."""
    if match := re.fullmatch(r"([0-9]{4})[-./]?([0-9]{2})[-./]?([0-9]{2})", value):
        with suppress(ValueError):
            return date(*map(int, match.groups()))
    return None


def find_study_date(header: Dataset) -> tuple[str, date] | None:
    """Return the keyword and value of the first valid date among `STUDY_DATE_TAGS`."""
    dates = ((keyword_for_tag(tag), parse_date(get_attribute_values(header, tag)[0])) for tag in STUDY_DATE_TAGS)
    return next(((keyword, value) for keyword, value in dates if value), None)


def get_attribute_values(header: Dataset, tag: BaseTag) -> list[str]:
    """Return each value of the attribute, and last all of them as one. An absent or garbled attribute is empty."""
    try:
        value = header[tag].value
    except Exception:  # pydicom parses a value when it is first used, and raises many types.
        value = None
    if isinstance(value, bytes):  # A private attribute that came without its VR.
        value = value.decode("latin-1").split("\\")
    parts = value if isinstance(value, MultiValue | list) else ["" if value is None else value]
    texts = [str(part).strip(" \0") for part in parts]
    if tag in (BODY_PART, VIEW_POSITION):
        metadata = read_image_metadata(header)
        inferred_value = metadata.body_part if tag == BODY_PART else metadata.view_position
        return [text for text in (inferred_value, *texts) if text] or [""]
    return [*texts, "\\".join(texts)]


def _parse_alternatives(key: str, items: Sequence[str], is_date: bool) -> Alternatives:
    patterns, date_ranges = [], []
    for item in (each.strip() for each in items):
        if not (is_date and item) or set(item) & set("*?,\\"):
            patterns.append(item)
            continue
        start_text, end_text = item.split("-", 1) if "-" in item else (item, item)
        start = parse_date(start_text.strip()) if start_text else date.min
        end = parse_date(end_text.strip()) if end_text else date.max
        if start is None or end is None or start > end or item == "-":
            raise InvalidInputError(
                f'{key} = "{item}" is not a date or date range. Write YYYYMMDD, YYYYMMDD-YYYYMMDD with the earlier '
                "date first, YYYYMMDD- or -YYYYMMDD."
            )
        date_ranges.append((start, end))
    return Alternatives(compile_patterns(patterns), date_ranges)


def _parse_tag(key: str) -> BaseTag:
    if digits := re.fullmatch(r"\(?([0-9a-f]{4}),? ?([0-9a-f]{4})\)?", key.strip(), re.IGNORECASE):
        return Tag(digits[1] + digits[2])
    keywords = {keyword.lower(): keyword for keyword in keyword_dict if keyword} | {"bodypart": "BodyPartExamined"}
    normalized = re.sub(r"[\s_-]", "", key.lower())
    if normalized in keywords:
        return Tag(keywords[normalized])
    hint = "".join(f" Did you mean {keywords[each]}?" for each in difflib.get_close_matches(normalized, keywords, 1))
    raise InvalidInputError(f'{key} is neither a DICOM keyword nor a tag such as "0018,0015".{hint}')
