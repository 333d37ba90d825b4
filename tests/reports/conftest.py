from tests.imaging.conftest import invalid_value_tolerance  # noqa: F401
