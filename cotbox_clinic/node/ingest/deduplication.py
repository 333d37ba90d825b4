"""Classifying a study's spooled instances: new, duplicate, corrected, reassigned, rejected, or in conflict."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import numpy as np
from sqlalchemy import Connection, Engine

from cotbox_clinic.config import Config
from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.imaging.dicom.reader import DicomFile, open_dicom_file, read_header
from cotbox_clinic.imaging.errors import DicomReadError, NotAnImageError, UnreadableFileError
from cotbox_clinic.imaging.metadata import describe_ancillary_image
from cotbox_clinic.imaging.pixels.description import read_pixel_description
from cotbox_clinic.imaging.pixels.frames import read_frame
from cotbox_clinic.node.ingest.completeness import ArrivalContent
from cotbox_clinic.node.ingest.header_comparison import compute_header_digest, have_equal_attributes
from cotbox_clinic.node.ingest.identifiers import hash_strings
from cotbox_clinic.node.ingest.paths import get_arrival_directory, get_image_path
from cotbox_clinic.node.ingest.rejection_notes import load_rejections, read_rejections
from cotbox_clinic.node.ingest.routing import Mismatch, Route, match_routes
from cotbox_clinic.node.tables import SPOOLED_STATES, AnyRow, arrivals, images

BATCH_SIZE = 500
REASSIGNED_REASON = "the sender stored an image again under another patient or study"


@dataclass(slots=True)
class InstanceEntry:
    """A row of `images`, and the attributes that are read from its file."""

    uid: str
    study: str
    pixels: str
    study_uid: str
    arrival: str
    file: str
    apart: bool = False
    job: str | None = None
    received_at: float = 0
    header_digest: str | None = None
    first_sender: str | None = None
    exclusion: str | None = None
    route_index: int | None = None  # The index of the first route that it matches.
    mismatches: Sequence[Mismatch] = ()  # One for each route, if it matches none.
    is_image: bool = False
    is_unreadable: bool = False  # The header cannot be parsed, so no rule can be evaluated.


@dataclass
class DeduplicationResult:
    """The changes that a study's new arrivals cause. `InstanceEntry.job` still has its earlier value."""

    entries: list[InstanceEntry] = field(default_factory=list)  # The study's distinct spooled instances.
    known: list[InstanceEntry] = field(default_factory=list)  # `entries`, and the instances that have expired.
    duplicate_paths: list[Path] = field(default_factory=list)
    contents: dict[str, ArrivalContent] = field(default_factory=dict)  # By arrival id.
    conflict_count: int = 0  # New instances with a known SOP Instance UID.
    corrected: list[InstanceEntry] = field(default_factory=list)  # Copies that replace one with other attributes.
    changed_uids: set[str] = field(default_factory=set)  # The corrected instances whose header digest differs.
    excluded: list[InstanceEntry] = field(default_factory=list)  # Newly excluded entries, of any study.
    rejections: dict[str, str] = field(default_factory=dict)  # The reason by uid, from new rejection notes.
    ignores_dates: bool = False
    rows: Collection[AnyRow] = ()  # The `images` rows from which this result was derived.
    queried_uids: Collection[str] = ()


def load_image_rows(connection: Connection, study: str, uids: Collection[str]) -> set[AnyRow]:
    """Return the `images` rows of `study`, and those of other studies that have one of `uids`."""
    rows, uid_list = set(connection.execute(images.select().where(images.c.study == study))), list(uids)
    for start in range(0, len(uid_list), BATCH_SIZE):
        rows.update(connection.execute(images.select().where(images.c.uid.in_(uid_list[start : start + BATCH_SIZE]))))
    return rows


class StudyDeduplicator:
    """Classifies the ended arrivals of one study. Reads files and rows, and modifies neither."""

    def __init__(
        self, config: Config, engine: Engine, routes: Sequence[Route], ended_arrivals: Sequence[AnyRow]
    ) -> None:
        self.config, self.engine, self.routes, self.ended_arrivals = config, engine, routes, ended_arrivals
        self.study = ended_arrivals[0].study
        with engine.connect() as connection:
            rows = connection.execute(
                arrivals.select().where(arrivals.c.study_uid == ended_arrivals[0].study_uid)
            ).all()
            self._recorded_rejections = load_rejections(connection, ended_arrivals[0])
        self._arrivals = {row.id: row for row in rows if row.study == self.study}
        # A different spelling of the name gives one patient's study several values of `study`.
        self._same_patient_studies = {row.study for row in rows if row.patient_id == ended_arrivals[0].patient_id}
        # A late image or a correction must not make a study too old for the rule that it fell under.
        self._first_received_on = (
            datetime.fromtimestamp(min(row.started_at for row in self._arrivals.values())).astimezone().date()
        )
        self._result = DeduplicationResult(ignores_dates=any(row.ignores_dates for row in self._arrivals.values()))
        self._own_copies: defaultdict[str, list[InstanceEntry]] = defaultdict(list)
        self._foreign_copies: defaultdict[str, list[InstanceEntry]] = defaultdict(list)

    def deduplicate_instances(self) -> DeduplicationResult:
        result = self._result
        new_entries = self._read_new_entries()
        result.queried_uids = {entry.uid for entry in new_entries} | result.rejections.keys()
        with self.engine.connect() as connection:
            result.rows = load_image_rows(connection, self.study, result.queried_uids)
        for entry in sorted(
            (InstanceEntry(**row._mapping) for row in result.rows), key=lambda each: (each.arrival, each.file)
        ):
            (self._own_copies if entry.study == self.study else self._foreign_copies)[entry.uid].append(entry)
            if self._is_spooled(entry):
                self._read_entry(entry)

        result.contents = {arrival.id: ArrivalContent() for arrival in self.ended_arrivals}
        for entry in new_entries:
            self._classify_entry(entry)
        result.known = [entry for entries in self._own_copies.values() for entry in entries]
        self._apply_rejections()
        result.entries = [entry for entry in result.known if self._is_spooled(entry)]

        # The correction of a study that had a job is not an old prior, whatever its date.
        is_reassigned = any(each.job and each.study != self.study for each in result.excluded)
        if is_reassigned and not result.ignores_dates:
            result.ignores_dates = True
            for entry in result.entries:
                self._read_entry(entry)
        return result

    def _read_new_entries(self) -> list[InstanceEntry]:
        """Return an entry for each file of the ended arrivals that has no row, in order of reception."""
        with self.engine.connect() as connection:
            recorded_files = {(row.arrival, row.file) for row in load_image_rows(connection, self.study, ())}
        entries = [
            InstanceEntry(
                "", self.study, "", arrival.study_uid, arrival.id, path.name, received_at=path.stat().st_mtime
            )
            for arrival in self.ended_arrivals
            for path in sorted(get_arrival_directory(self.config, arrival.id).glob("*.dcm"))
            if (arrival.id, path.name) not in recorded_files
        ]
        for entry in entries:
            self._read_entry(entry)
        return sorted(entries, key=lambda entry: entry.received_at)

    def _classify_entry(self, entry: InstanceEntry) -> None:
        result, own_copies = self._result, self._own_copies[entry.uid]
        foreign_copies = [each for each in self._foreign_copies[entry.uid] if not each.exclusion]
        # A copy without a Patient ID corrects nothing.
        has_patient_id = bool(self.ended_arrivals[0].patient_id)
        foreign_duplicates = [
            each for each in foreign_copies if has_patient_id and self._have_equal_pixels(entry, each)
        ]
        content = result.contents[entry.arrival]
        content.instance_count += 1
        content.image_count += entry.is_image

        if existing_copy := next((each for each in own_copies if self._have_equal_pixels(entry, each)), None):
            entry = self._merge_copies(existing_copy, entry)
        else:
            content.new_count += 1
            conflicts = [each for each in foreign_copies if each not in foreign_duplicates]
            result.conflict_count += bool(own_copies or conflicts)
            # Under another Study Instance UID a report still points to the right image.
            is_ambiguous = any(each.study_uid == entry.study_uid for each in conflicts)
            entry.apart = bool(own_copies) or (
                any(each.apart for each in foreign_duplicates) if foreign_duplicates else is_ambiguous
            )
            own_copies.append(entry)
        for foreign_duplicate in foreign_duplicates:
            self._exclude_entry(
                entry if entry.received_at < foreign_duplicate.received_at else foreign_duplicate, REASSIGNED_REASON
            )

    def _merge_copies(self, existing_copy: InstanceEntry, entry: InstanceEntry) -> InstanceEntry:
        """Return the copy to keep: the known `existing_copy`, or the new `entry`, which has the same pixels."""
        result, is_spooled = self._result, self._is_spooled(existing_copy)
        if existing_copy.header_digest is None:  # Recorded before migration 0004, and its file has expired.
            accession_numbers = {self._arrivals[each.arrival].accession_number for each in (existing_copy, entry)}
            is_changed = len(accession_numbers) > 1
        else:
            is_changed = existing_copy.header_digest != entry.header_digest
        is_corrected = is_changed or (is_spooled and not self._have_equal_attributes(existing_copy, entry))
        is_reassigned_back = existing_copy.exclusion == REASSIGNED_REASON
        if is_spooled and (entry.received_at < existing_copy.received_at or not (is_corrected or is_reassigned_back)):
            existing_copy.received_at = max(existing_copy.received_at, entry.received_at)
            result.duplicate_paths.append(self._get_path(entry))
            return existing_copy

        entry.pixels, entry.apart = existing_copy.pixels, existing_copy.apart
        if not is_reassigned_back:
            entry.job, entry.exclusion = existing_copy.job, existing_copy.exclusion
        entry.first_sender = existing_copy.first_sender or self._arrivals[existing_copy.arrival].sender
        self._read_entry(entry)
        self._own_copies[entry.uid].remove(existing_copy)
        self._own_copies[entry.uid].append(entry)
        result.contents[entry.arrival].new_count += is_reassigned_back
        if is_corrected:
            result.corrected.append(entry)
        if is_changed:
            result.changed_uids.add(entry.uid)
        return entry

    def _apply_rejections(self) -> None:
        for uid, reason in (self._recorded_rejections | self._result.rejections).items():
            for entry in (*self._own_copies.get(uid, ()), *self._foreign_copies.get(uid, ())):
                if entry.study in self._same_patient_studies:
                    self._exclude_entry(entry, reason)

    def _exclude_entry(self, entry: InstanceEntry, reason: str) -> None:
        if entry.exclusion is None:
            entry.exclusion = reason
            self._result.excluded.append(entry)

    def _read_entry(self, entry: InstanceEntry) -> None:
        """Fill in `entry` from its file. A new entry, whose `uid` is empty, also gets its identifying digests."""
        path, sop_instance_uid = self._get_path(entry), ""
        try:
            with open_dicom_file(path) as file:
                is_damaged = False
                try:
                    read_pixel_description(file)
                    entry.is_image = not describe_ancillary_image(file.header)
                except DicomReadError as error:
                    entry.is_image = is_damaged = not isinstance(error, NotAnImageError)
                if entry.is_image:
                    # A correction from the PACS still falls under a rule for the modality that sent the first copy.
                    senders = [self._arrivals[entry.arrival].sender, *filter(None, [entry.first_sender])]
                    received_on = None if self._result.ignores_dates else self._first_received_on
                    entry.route_index, entry.mismatches = match_routes(self.routes, file.header, senders, received_on)
                entry.header_digest = entry.header_digest or compute_header_digest(file.header)
                if not (entry.uid or is_damaged):
                    entry.pixels, sop_instance_uid = (
                        _compute_pixel_digest(file),
                        read_text(file.header, "SOPInstanceUID"),
                    )
                    self._result.rejections |= read_rejections(file.header)
        except UnreadableFileError:
            entry.is_unreadable = True
        if not (entry.uid or sop_instance_uid):
            # A damaged object is identified by its bytes, so that an intact copy that follows it is no conflict.
            with path.open("rb") as stream:
                sop_instance_uid = hashlib.file_digest(stream, "sha256").hexdigest()
        entry.uid = entry.uid or hash_strings(sop_instance_uid)

    def _get_path(self, entry: InstanceEntry) -> Path:
        return get_image_path(self.config, entry.arrival, entry.file)

    def _is_spooled(self, entry: InstanceEntry) -> bool:
        """False also for an entry of another study."""
        return entry.arrival in self._arrivals and self._arrivals[entry.arrival].state in SPOOLED_STATES

    def _have_equal_attributes(self, first: InstanceEntry, second: InstanceEntry) -> bool:
        rule_tags = {condition.tag for route in self.routes for condition in route.conditions}
        try:
            headers = [read_header(self._get_path(entry)) for entry in (first, second)]
        except UnreadableFileError:
            return first.is_unreadable == second.is_unreadable
        return have_equal_attributes(headers[0], headers[1], rule_tags)

    def _have_equal_pixels(self, first: InstanceEntry, second: InstanceEntry) -> bool:
        """An archive may send again in another transfer syntax, so pixels that are encoded differently are decoded."""
        if first.pixels == second.pixels:
            return True
        try:
            with (
                open_dicom_file(self._get_path(first)) as first_file,
                open_dicom_file(self._get_path(second)) as second_file,
            ):
                sources = [(file, read_pixel_description(file)) for file in (first_file, second_file)]
                frame_count = sources[0][1].frame_count
                return frame_count == sources[1][1].frame_count and all(
                    np.array_equal(read_frame(*sources[0], number).pixels, read_frame(*sources[1], number).pixels)
                    for number in range(1, frame_count + 1)
                )
        except UnreadableFileError:
            return False


def _compute_pixel_digest(file: DicomFile) -> str:
    if file.pixel_span is None:
        return ""
    pixel_hash, remaining_bytes = hashlib.sha256(), file.pixel_span.length
    file.stream.seek(file.pixel_span.start)
    while chunk := file.stream.read(min(remaining_bytes, 1 << 20)):
        pixel_hash.update(chunk)
        remaining_bytes -= len(chunk)
    return pixel_hash.hexdigest()[:32]
