"""Purging the files that no database row names: interrupted transfers, and staged reports that were not published."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cotbox_clinic.config import Config
from cotbox_clinic.domain.trail import Subject
from cotbox_clinic.node.ingest.paths import get_incoming_directory
from cotbox_clinic.pipeline.damaged_headers import read_subject
from cotbox_clinic.reports.artifacts import STAGED_PATTERN, is_staged_file_complete

ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class PurgeScope:
    """The patient and studies that a purge erases, or the time before which it erases everything."""

    patient_id: str = ""
    study_uids: Collection[str] = ()
    """With `patient_id`, these match only an instance that has no Patient ID."""
    modified_before: float | None = None
    includes_complete_reports: bool = True
    """False for the purge of one trail, which must keep the study's other reports."""

    def may_include(self, subject: Subject, modified_at: float) -> bool:
        """A file that ends before the deciding identifier is included: a name or accession number precedes that."""
        if self.modified_before is not None:
            return modified_at < self.modified_before
        if self.patient_id and subject.patient_id:
            return subject.patient_id == self.patient_id
        return not subject.study_instance_uid or subject.study_instance_uid in self.study_uids


def erase_partial_files(config: Config, scope: PurgeScope) -> None:
    """Delete the partial files in `scope` from the spool, the reports directory and each destination directory.

    A transfer that is still in progress is refused with status A700, so no acknowledged instance is lost.
    """
    transfers = set(get_incoming_directory(config).glob("*"))
    for path in (*transfers, *config.reports_dir.rglob(STAGED_PATTERN), *_iterate_destination_files(config)):
        with suppress(FileNotFoundError):  # Renamed by its writer meanwhile.
            status = path.stat()
            is_complete = path not in transfers and is_staged_file_complete(path)
            if not status.st_size or (is_complete and not scope.includes_complete_reports):
                continue
            is_abandoned = not is_complete and status.st_mtime < time.time() - ABANDONED_AFTER_SECONDS
            if is_abandoned or scope.may_include(read_subject(path), status.st_mtime):
                path.unlink()


def erase_staged_copies(config: Config, report_files: Collection[Path]) -> None:
    """Delete each destination directory's staged copies of `report_files`, whose names end in their UIDs."""
    uids = {uid for file in report_files for uid in re.findall(r"\d+(?:\.\d+)+", file.name)}
    for path in _iterate_destination_files(config):
        if path.name.split("-")[1] in uids:
            path.unlink(missing_ok=True)


def _iterate_destination_files(config: Config) -> Iterator[Path]:
    for peer in config.peers.values():
        if peer.folder:
            yield from peer.folder.glob(STAGED_PATTERN)
