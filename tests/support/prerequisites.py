"""External programs and data. A missing one skips the test, or fails it in CI."""

import os
import shutil

import pytest


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_executable(name):
    """Search only system directories: pynetdicom installs scripts with DCMTK's names in the virtual environment."""
    return shutil.which(name, path="/usr/bin:/usr/sbin:/usr/local/bin:/opt/homebrew/bin") or skip_or_fail(
        f"{name} is not installed"
    )
