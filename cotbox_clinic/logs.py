"""Logging setup and error formatting that keep patient identifiers out of the log."""

import logging
import sys
import traceback
import warnings
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from cotbox_clinic.errors import ClinicError

logger = logging.getLogger("cotbox")


def configure_logging(level: int | str = logging.INFO) -> None:
    """Log to stderr and suppress warnings. The settings are process-wide, so only entry points call this."""
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logger.setLevel(level)
    # These libraries log header values and URLs. They also raise their errors, which are logged by format_error.
    for library in ("pydicom", "pynetdicom", "highdicom", "dicomweb_client", "urllib3"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    warnings.simplefilter("ignore")


def format_error(error: BaseException) -> str:
    """Return one line. An unexpected error gives its type and location, since its message may quote a header."""
    if isinstance(error, DBAPIError):
        return "database: " + str(error.orig).partition("\n")[0]
    if isinstance(error, OSError | ClinicError):
        return getattr(error, "strerror", None) or " ".join(str(error).split())
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:])
