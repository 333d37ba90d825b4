"""pydicom's process-wide settings change only inside `tolerate_invalid_values`."""

import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from pydicom import config

from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.reader import read_header, tolerate_invalid_values
from tests.support.dicom_factories import make_radiograph, save_dataset

IMPORT_SCRIPT = """
import logging, os, pkgutil, warnings
import highdicom, imagecodecs, PIL.ImageCms, pydicom, sqlalchemy

def get_settings():
    return dict(vars(pydicom.config.settings)), logging.getLogger("pydicom").level, warnings.filters[:], {**os.environ}

original_settings = get_settings()
for name in ("imaging", "reports", "pipeline"):
    package = pkgutil.resolve_name(f"cotbox_clinic.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        pkgutil.resolve_name(module.name)
assert get_settings() == original_settings
"""


@pytest.fixture(autouse=True)
def invalid_value_tolerance():
    """Override the package's fixture, so that these tests start outside the context."""


def get_settings():
    return config.settings.reading_validation_mode, logging.getLogger("pydicom").level, list(warnings.filters)


def test_invalid_values_reach_no_warning_or_log_in_any_thread(tmp_path, caplog, recwarn, monkeypatch):
    dataset = make_radiograph(SpecificCharacterSet="ISO_IR 192", PatientID="PATIENT1", StudyInstanceUID="1.2.3456")
    path = save_dataset(dataset, tmp_path / "image.dcm")
    path.write_bytes(path.read_bytes().replace(b"PATIENT1", b"PATIENT\xff").replace(b"1.2.3456", b"DOE^JANE"))

    def read_identifiers():
        header = read_header(path)
        return read_text(header, "PatientID"), read_text(header, "StudyInstanceUID")

    monkeypatch.setattr(config.settings, "reading_validation_mode", config.WARN)
    caplog.set_level(logging.WARNING, "pydicom")
    with tolerate_invalid_values(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(read_identifiers).result() == ("PATIENT\ufffd", "DOE^JANE")
    assert (caplog.records, recwarn.list) == ([], [])

    with pytest.warns(UserWarning):
        read_identifiers()
    assert "DOE^JANE" in caplog.text


def test_last_overlapping_context_restores_settings(monkeypatch):
    monkeypatch.setattr(config.settings, "reading_validation_mode", config.RAISE)
    original_settings = get_settings()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(tolerate_invalid_values())
        second.enter_context(tolerate_invalid_values())
        first.close()
        assert config.settings.reading_validation_mode == config.IGNORE
    assert get_settings() == original_settings


def test_importing_modules_changes_no_setting():
    completed = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
