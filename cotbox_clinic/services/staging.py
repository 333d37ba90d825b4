"""Temporary files for in-memory data sets, since the pipeline reads files.

They contain patient data, so they are written under the home directory and not the system's temporary directory. Each
user of that directory holds a shared lock; whatever exists while no lock is held was left by a killed process.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydicom import Dataset, dcmwrite

from cotbox_clinic.errors import InvalidInputError, UsageError

Source = str | os.PathLike[str] | Dataset
STAGING_DIRECTORY, LOCK_FILE = "staging", "staging.lock"


@contextmanager
def stage_sources(source: Source | Iterable[Source], home: Path) -> Iterator[list[Path]]:
    """Yield a path for each source. A Dataset becomes the file dataset-INDEX.dcm, which is deleted on exit."""
    is_single = isinstance(source, str | bytes | os.PathLike | Dataset) or not isinstance(source, Iterable)
    sources: Iterable[object] = source if isinstance(source, Iterable) and not is_single else [source]
    delete_abandoned_files(home)
    with (home / LOCK_FILE).open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        (home / STAGING_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
        with TemporaryDirectory(dir=home / STAGING_DIRECTORY) as directory:
            if not (paths := [_stage_source(each, index, Path(directory)) for index, each in enumerate(sources)]):
                raise UsageError("source is empty. Pass at least one path or Dataset.")
            yield paths


def delete_abandoned_files(home: Path) -> None:
    """Delete the files of killed processes. Does nothing while `stage_sources` is active in any process."""
    if (home / STAGING_DIRECTORY).is_dir():
        with (home / LOCK_FILE).open("a+") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for directory in (home / STAGING_DIRECTORY).iterdir():
                shutil.rmtree(directory)


def _stage_source(source: object, index: int, directory: Path) -> Path:
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):  # Path("") is the working directory.
            raise UsageError(f"source {index} is an empty path.")
        return Path(source)
    if not isinstance(source, Dataset):
        raise UsageError(f"source {index} must be a path or a pydicom Dataset; got {type(source).__name__}.")
    path = directory / f"dataset-{index}.dcm"
    has_syntax = getattr(source, "file_meta", Dataset()).get("TransferSyntaxUID")
    try:
        if has_syntax or None not in source.original_encoding:
            dcmwrite(path, source)
        else:
            dcmwrite(path, source, implicit_vr=False, little_endian=True)
    except Exception as error:  # pydicom raises many types, with messages that quote element values.
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidInputError(f"source {index} cannot be encoded as DICOM ({type(error).__name__}).") from error
    return path
