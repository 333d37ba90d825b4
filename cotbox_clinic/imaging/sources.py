"""Listing the files under a directory or in a DICOMDIR."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from pydicom import Dataset, uid

from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.errors import DicomReadError


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files in a deterministic order, visiting each symlinked directory once."""
    pending, visited = [directory], set()
    while pending:
        directory = pending.pop()
        if (resolved := directory.resolve()) in visited:
            continue
        visited.add(resolved)
        try:
            names = sorted((path.is_dir(), path.name) for path in directory.iterdir() if not path.name.startswith("."))
        except OSError:
            yield directory  # The caller reports it as unreadable.
            continue
        yield from (directory / name for is_directory, name in names if not is_directory)
        pending += [directory / name for is_directory, name in reversed(names) if is_directory]


def is_dicomdir(header: Dataset) -> bool:
    sop_class_uid = read_text(header.file_meta, "MediaStorageSOPClassUID")
    return sop_class_uid == uid.MediaStorageDirectoryStorage or "DirectoryRecordSequence" in header


def list_dicomdir_files(dicomdir: Dataset, directory: Path) -> list[Path]:
    """Return the paths that `dicomdir`, located in `directory`, references, including missing files."""
    index_directory = functools.cache(_index_directory)
    paths = []
    for record in dicomdir.get("DirectoryRecordSequence") or ():
        parts = read_text(record, "ReferencedFileID").replace("\\", "/").split("/")
        if ".." in parts:
            raise DicomReadError("the DICOMDIR points outside its own folder")
        path = directory
        for part in filter(None, map(str.strip, parts)):
            if not (path / part).exists():
                names, key = index_directory(path), _normalize_name(part)
                part = names.get(key) or names.get(_remove_extension(key), part)
            path /= part
        if path != directory:
            paths.append(path)
    return list(dict.fromkeys(paths))


def _index_directory(directory: Path) -> dict[str, str]:
    """Map each File ID component that can refer to an entry of `directory` to the name of that entry."""
    names = {_normalize_name(path.name): path.name for path in directory.iterdir()} if directory.is_dir() else {}
    return {_remove_extension(key): name for key, name in sorted(names.items())} | names


def _normalize_name(name: str) -> str:
    """Remove the differences that mounting an ISO 9660 volume introduces: IM1 may appear as im1 or as IM1.;1."""
    return re.sub(r"\.?(;\d+)?$", "", name.upper())


def _remove_extension(normalized_name: str) -> str:
    """Remove only extensions of DICOM files: a preview such as IM1.JPG must not replace a missing IM1."""
    return re.sub(r"\.(DCM|DICOM|DIC|DC3|IMA|IMG)$", "", normalized_name)
