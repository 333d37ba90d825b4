"""Report files. Each has a hidden name until its trail is committed, so that no answer is visible without a trail."""

import hashlib
import io
import os
import re
from contextlib import suppress
from pathlib import Path

from pydicom import Dataset, dcmread

from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.errors import InvalidInputError, NotFoundError

STAGED_PATTERN = ".[A-Z][A-Z]-[0-9]*-*.part"  # .MODALITY-UID-HASH.part


def stage_report(dataset: Dataset, directory: Path, name: str | None = None) -> ReportFile:
    """Durably write `dataset` under a hidden name in `directory`. `name` defaults to SR-<SOP Instance UID>.

    Call `publish_report` after committing the record that references the file, or else `discard_report`.
    """
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    uid = str(dataset.SOPInstanceUID)
    path = directory.absolute() / f"{name or f'SR-{uid}'}.dcm"
    report = ReportFile(sop_instance_uid=uid, sha256=hashlib.sha256(buffer.getbuffer()).hexdigest(), path=str(path))
    if not directory.is_dir():
        directory.mkdir(parents=True, exist_ok=True)
        sync_directory(directory.parent)
    try:
        with _get_staged_path(report).open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        sync_directory(directory)
    except OSError:
        discard_report(report)
        raise
    return report


def stage_companion(dataset: Dataset, report: ReportFile) -> ReportFile:
    """Stage `dataset` in the directory of `report`, under a name that starts with the report's."""
    path = Path(report.path)
    return stage_report(dataset, path.parent, f"{path.stem}-{dataset.Modality}-{dataset.SOPInstanceUID}")


def publish_report(report: ReportFile) -> Path:
    """Rename a committed report to its final name. Idempotent, so a reader can complete it after a crash."""
    with suppress(FileNotFoundError):
        _get_staged_path(report).replace(report.path)
    return Path(report.path)


def discard_report(report: ReportFile) -> None:
    _get_staged_path(report).unlink(missing_ok=True)


def read_report(report: ReportFile) -> Dataset:
    """Publish and read `report`. Raises NotFoundError if it is missing, InvalidInputError if its hash differs."""
    try:
        content = publish_report(report).read_bytes()
    except FileNotFoundError:
        raise NotFoundError(f"The report {report.path} is no longer there. Restore it from a backup.") from None
    if hashlib.sha256(content).hexdigest() != report.sha256:
        raise InvalidInputError(f"The report {report.path} has changed since it was written. Restore it from a backup.")
    return dcmread(io.BytesIO(content))


def list_report_files(*report_paths: Path) -> list[Path]:
    """Return the reports and their staged or published companions: overlays, key images, follow-ups and so on."""
    stems = {(path.parent, path.stem) for path in report_paths}
    return [
        file
        for directory in {path.parent for path in report_paths}
        for file in directory.glob("*SR-*")
        if (match := re.match(r"\.?(SR-[\d.]*\d)[-.]", file.name)) and (directory, match[1]) in stems
    ]


def is_staged_file_complete(path: Path) -> bool:
    """Return whether the content of `path`, a match of STAGED_PATTERN, has the hash that its name ends with."""
    return path.stem.endswith(hashlib.sha256(path.read_bytes()).hexdigest()[:16])


def _get_staged_path(report: ReportFile) -> Path:
    """The name includes the hash, so that two workers on one job cannot publish each other's file."""
    path = Path(report.path)
    return path.with_name(f".{path.stem}-{report.sha256[:16]}.part")


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
