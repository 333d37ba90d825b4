"""The patient's age at the study, from Patient's Age or from the birth date."""

import re
from datetime import UTC, datetime

from pydicom import Dataset

from cotbox_clinic.imaging.dicom.attributes import read_text

# The trail keeps the age after a purge, and a higher age could identify a patient.
MAX_AGE_YEARS = 90
# Earlier birth dates, such as 00010101 and 18581117, are placeholders.
MIN_BIRTH_YEAR = 1880
UNITS_PER_YEAR = {
    r"|y.*|a|an.*|añ.*|jahr.*|jaar|år|歳|岁|세": 1,
    r"m|mo.*|mth.*|mes.*|maand.*|[ヶか个]?月": 12,
    r"w.*|sem.*|sett.*|[週周]": 365.25 / 7,
    r"d.*|t|tag.*|jour.*|giorn.*|[日天]": 365.25,
    r"h.*": 365.25 * 24,
}
STUDY_DATE_KEYWORDS = ("StudyDate", "SeriesDate", "AcquisitionDate", "ContentDate", "AcquisitionDateTime")


def read_age_years(header: Dataset) -> int | None:
    """Return the age in completed years, at most MAX_AGE_YEARS, or None if the header does not give it."""
    quantities = re.findall(r"(\d{1,5}(?:[.,]\d+)?)[\s-]*([^\W\d_]*)", read_text(header, "PatientAge").casefold())
    age_years = _sum_quantities(quantities, unknown_units_per_year=None)
    if age_years is None:
        age_years = _compute_age_from_dates(header)
    if age_years is None:
        # No unit is longer than a year, so this upper bound still identifies a young child.
        age_years = _sum_quantities(quantities, unknown_units_per_year=1)
    return None if age_years is None else min(age_years, MAX_AGE_YEARS)


def _sum_quantities(quantities: list[tuple[str, str]], unknown_units_per_year: int | None) -> int | None:
    """Convert (number, unit) pairs, as in "1y 6m", to whole years. Return None if none is given or convertible."""
    years = 0.0
    for number, unit in quantities:
        matches = (count for pattern, count in UNITS_PER_YEAR.items() if re.fullmatch(pattern, unit))
        units_per_year = next(matches, unknown_units_per_year)
        if units_per_year is None:
            return None
        years += float(number.replace(",", ".")) / units_per_year
    return int(years) if quantities else None


def _compute_age_from_dates(header: Dataset) -> int | None:
    birth_date = _parse_date(read_text(header, "PatientBirthDate"), default_month_day=(12, 31))
    if birth_date is None:
        return None
    study_dates = (_parse_date(read_text(header, keyword), default_month_day=(1, 1)) for keyword in STUDY_DATE_KEYWORDS)
    # Without a study date, the present age is an upper bound.
    study_date = next(filter(None, study_dates), None) or datetime.now(UTC).timetuple()[:3]
    if birth_date[0] > study_date[0]:
        return None
    return max(0, study_date[0] - birth_date[0] - (study_date[1:] < birth_date[1:]))


def _parse_date(value: str, default_month_day: tuple[int, int]) -> tuple[int, int, int] | None:
    """Return (year, month, day). The caller's `default_month_day` resolves a partial date to the younger age."""
    if match := re.fullmatch(r"\d\d?[-./]\d\d?[-./](\d{4})", value):
        value = match[1]  # The order of day and month is ambiguous.
    match = re.match(r"(\d{4})[-./]?(\d\d)?[-./]?(\d\d)?", value)
    if not match or int(match[1]) < MIN_BIRTH_YEAR:
        return None
    return int(match[1]), int(match[2] or 0) or default_month_day[0], int(match[3] or 0) or default_month_day[1]
