"""Whether the disks of the spool, the reports and the database have free space."""

import shutil
from pathlib import Path

from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError

from cotbox_clinic.config import Config
from cotbox_clinic.database import get_sqlite_directory

# PostgreSQL does not report free space. These rows exceed work_mem, so it writes about 100 kB to a temporary file.
SPILL_STATEMENTS = ("SET LOCAL work_mem = '64kB'", "SELECT count(*) FROM generate_series(1, 8000)")
DISK_SQLSTATES = ("53100", "53400")  # disk_full, and configuration_limit_exceeded for temp_file_limit.


def get_free_bytes(directory: Path, may_be_absent: bool = False) -> int:
    """Return 0 if `directory` is inaccessible. With `may_be_absent`, measure the disk where it would be created."""
    try:
        while may_be_absent and not directory.exists():
            directory = directory.parent
        return shutil.disk_usage(directory).free
    except OSError:
        return 0


def is_disk_full(config: Config, directory: Path, may_be_absent: bool = False) -> bool:
    return get_free_bytes(directory, may_be_absent) < max(config.node.min_free_mb << 20, 1)


def is_database_disk_full(config: Config, engine: Engine) -> bool:
    """Raises the driver's error if the database cannot be reached."""
    if directory := get_sqlite_directory(engine):
        return is_disk_full(config, directory)
    try:
        with engine.begin() as connection:
            for statement in SPILL_STATEMENTS:
                connection.exec_driver_sql(statement)
    except OperationalError as error:
        if getattr(error.orig, "sqlstate", None) in DISK_SQLSTATES:
            return True
        raise
    return False
