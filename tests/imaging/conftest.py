import pytest

from cotbox_clinic.imaging.dicom.reader import tolerate_invalid_values


@pytest.fixture(autouse=True)
def invalid_value_tolerance():
    """Apply the pydicom settings of the entry points to tests that call the readers directly."""
    with tolerate_invalid_values():
        yield
