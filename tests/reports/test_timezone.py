import time
from datetime import UTC, datetime

import pytest

from tests.reports.factories import make_report
from tests.support.dicom_factories import make_radiograph


@pytest.fixture
def local_timezone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "NST3:30")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("stated", "expected"),
    [(None, "-0330"), ("+1245", "+1245"), ("-0000", "+0000"), ("+1500", "-0330"), ("CET", "-0330")],
)
def test_report_times_identify_the_instant_of_writing(local_timezone, stated, expected):
    started_at = datetime.now(UTC)
    written = make_report(make_radiograph(TimezoneOffsetFromUTC=stated, StudyTime="101500"))
    assert (written.TimezoneOffsetFromUTC, written.StudyTime) == (expected, "101500")
    for prefix in ("InstanceCreation", "Series", "Content"):
        text = f"{written[f'{prefix}Date'].value}{written[f'{prefix}Time'].value}{expected}"
        assert started_at <= datetime.strptime(text, "%Y%m%d%H%M%S.%f%z") <= datetime.now(UTC)
