"""Context managers that commands run in. Each imports its dependencies on entry."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from cotbox_clinic.config import Config


@contextmanager
def open_database(config_file: Path | None, **overrides: Any) -> Iterator[tuple["Config", "Engine"]]:
    """Load the configuration and connect to its database. Driver errors in the body become ClinicError."""
    from cotbox_clinic.config import load_config
    from cotbox_clinic.database import connect_database, translate_database_errors

    config = load_config(config_file, **overrides)
    engine = connect_database(config.database_url)
    try:
        with translate_database_errors(engine):
            yield config, engine
    finally:
        engine.dispose()


@contextmanager
def tolerate_invalid_dicom() -> Iterator[None]:
    """Disable pydicom's validation, whose warnings quote patient data. It decorates each command that reads DICOM."""
    with suspend_garbage_collection():
        from cotbox_clinic.imaging.dicom.reader import tolerate_invalid_values

    with tolerate_invalid_values():
        yield


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Exclude the objects that imports and model loading create from every later collection, and from that at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
