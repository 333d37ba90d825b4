import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.prerequisites import skip_or_fail

pytest_plugins = ["tests.support.postgres"]

# Parallel workers already fill the cores, and oversubscribed OpenMP threads spin while they wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Isolate every test from the user's own database, spool and settings."""
    for name in os.environ:
        if name.startswith("COTBOX_") and not name.startswith("COTBOX_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("COTBOX_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def data():
    """The public data sets, which are not part of the project."""
    if "COTBOX_TEST_DATA" not in os.environ:
        skip_or_fail("COTBOX_TEST_DATA is not set")
    return Path(os.environ["COTBOX_TEST_DATA"])
