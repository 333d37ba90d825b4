"""Durable storage of received instances. File names are generated here and never derived from UIDs.

The database has one row for each study of an association (an arrival). The arrival's directory lists its instances.
"""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from itertools import chain
from pathlib import Path

from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian
from sqlalchemy import Engine

from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.logs import logger
from cotbox_clinic.node.ingest.completeness import BROKEN_ASSOCIATION, REFUSED_INSTANCE, Interruption
from cotbox_clinic.node.ingest.identifiers import (
    OUT_OF_RESOURCES,
    InstanceIdentifiers,
    StoreRejectedError,
    encode_file_meta,
    hash_strings,
    inflate_chunks,
    read_identifiers,
    validate_uids,
)
from cotbox_clinic.node.ingest.paths import get_arrival_directory, get_completion_marker, get_incoming_directory
from cotbox_clinic.node.network.association import AssociationError
from cotbox_clinic.node.runtime.periodic import DATABASE_CONNECTION_ERRORS
from cotbox_clinic.node.tables import ArrivalState, arrivals
from cotbox_clinic.reports.artifacts import sync_directory

HEAD_BYTES = 1 << 15
FLUSH_BYTES = 1 << 24


class Spool:
    def __init__(self, config: Config, engine: Engine, process: str) -> None:
        self.config, self.engine, self.process = config, engine, process
        self.active_arrival_ids: set[str] = set()  # Those that this process is still receiving.
        self.sessions: set[IngestSession] = set()
        # By study: the instances that were refused because no arrival could be opened, as in a database outage.
        self.refused_uids: dict[str, set[str]] = {}
        self.last_instance_times: dict[str, float] = {}  # By arrival id, from its release until it is sealed.
        config.spool_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        get_incoming_directory(config).mkdir(mode=0o700, exist_ok=True)

    def check_free_space(self) -> None:
        if shutil.disk_usage(self.config.spool_dir).free < self.config.node.min_free_mb << 20:
            raise StoreRejectedError(OUT_OF_RESOURCES, "the spool's disk has less free space than min_free_mb")

    def release_idle_arrivals(self) -> None:
        for session in self.sessions.copy():
            session.release_idle_arrivals()

    def open_arrival(self, identifiers: InstanceIdentifiers, requester: Requester) -> str:
        arrival_id, now = f"{time.strftime('%Y%m%d')}-{secrets.token_hex(8)}", time.time()
        identifier_columns = {key: value for key, value in identifiers._asdict().items() if key in arrivals.c}
        origin_columns = {"via": requester.via, "sender": requester.who, "address": requester.address}
        row = {"id": arrival_id, "state": ArrivalState.OPEN, "started_at": now, "changed_at": now}
        row |= {"process": self.process, **identifier_columns, **origin_columns}
        # Cleared when the transfer ends normally, so that it remains if this process dies.
        row["interruption"] = Interruption(reason=BROKEN_ASSOCIATION, occurred_at=now).model_dump()
        directory = get_arrival_directory(self.config, arrival_id, is_open=True)
        directory.mkdir(mode=0o700)
        self.active_arrival_ids.add(arrival_id)
        try:
            sync_directory(self.config.spool_dir)
            with begin_write_transaction(self.engine) as connection:
                connection.execute(arrivals.insert(), row)
        except BaseException:
            self.active_arrival_ids.discard(arrival_id)
            raise
        return arrival_id


@dataclass
class OpenArrival:
    id: str
    last_instance_at: float = 0
    has_echo: bool = False  # A C-ECHO has followed its last instance.
    missing_uids: set[str] = field(default_factory=set)


class IngestSession:
    """The instances of one association or retrieval. Their studies stay open until the session releases them."""

    def __init__(self, spool: Spool, requester: Requester) -> None:
        self.spool, self.requester = spool, requester
        self.instance_count = 0
        self._arrivals: dict[str, OpenArrival] = {}  # By study, the most recently used last.
        self._receiving: OpenArrival | None = None  # The arrival of the instance in transfer.
        self._receiving_study: str | None = None  # Known before `_receiving`, which needs the database.
        self._unassigned_uids: set[str] = set()  # Refused instances of an unknown study, before the first arrival.
        self._lock = threading.RLock()  # Idle arrivals are released by another thread.
        spool.sessions.add(self)

    def close(self, is_aborted: bool = False) -> None:
        """Release every study. If `is_aborted`, those that no C-ECHO has followed are incomplete."""
        self.spool.sessions.discard(self)
        with self._lock:
            for study, arrival in list(self._arrivals.items()):
                self._release_arrival(study, is_aborted and not arrival.has_echo)

    def record_echo(self) -> None:
        """A sender that keeps the association open with C-ECHO has nothing to send at present."""
        with self._lock:
            for arrival in self._arrivals.values():
                arrival.has_echo = True

    def release_idle_arrivals(self) -> None:
        """Release the studies that are idle although the association is open, as a router's may be for days."""
        node, now = self.spool.config.node, time.time()
        if not self._lock.acquire(blocking=False):
            return
        try:
            for study, arrival in list(self._arrivals.items()):
                # Without a C-ECHO, a pause of up to timeout_seconds may be a slow sender's between two instances.
                timeout = node.quiet_seconds if arrival.has_echo else max(node.quiet_seconds, node.timeout_seconds)
                if arrival is not self._receiving and now - arrival.last_instance_at >= timeout:
                    self._release_arrival(study)
        finally:
            self._lock.release()

    def store_instance(self, sop_class: str, sop_instance: str, syntax: UID, data: Iterable[bytes]) -> None:
        """Write the encoded data set `data`, and return once it is synced to disk. Raises StoreRejectedError."""
        try:
            self._spool_instance(sop_class, sop_instance, syntax, data)
        except BaseException:
            self._record_missing_uid(hash_strings(sop_instance))
            raise
        else:
            if self._receiving:
                self._receiving.missing_uids.discard(hash_strings(sop_instance))
        finally:
            self._receiving = self._receiving_study = None

    def _record_missing_uid(self, uid: str) -> None:
        """An instance whose study is unknown is assigned to the session's previous study, or else to its next one."""
        with self._lock:
            if self._receiving_study and not self._receiving:
                self.spool.refused_uids.setdefault(self._receiving_study, set()).add(uid)
            elif arrival := self._receiving or next(reversed(self._arrivals.values()), None):
                arrival.missing_uids.add(uid)
                arrival.has_echo = False
            else:
                self._unassigned_uids.add(uid)

    def _spool_instance(self, sop_class: str, sop_instance: str, syntax: UID, data: Iterable[bytes]) -> None:
        validate_uids(sop_class, sop_instance)
        if syntax == DeflatedExplicitVRLittleEndian:
            syntax, data = ExplicitVRLittleEndian, inflate_chunks(data)
        partial_path = get_incoming_directory(self.spool.config) / secrets.token_hex(16)
        try:
            identifiers = self._write_partial_file(
                partial_path, encode_file_meta(sop_class, sop_instance, syntax), syntax, iter(data)
            )
            if identifiers.is_own_report:
                logger.info("one of our own reports came back from %s and was dropped", self.requester.who)
            else:
                self._commit_file(partial_path, identifiers)
        except DATABASE_CONNECTION_ERRORS as error:
            raise StoreRejectedError(OUT_OF_RESOURCES, "the database cannot be reached") from error
        except AssociationError:
            raise
        except OSError as error:
            raise StoreRejectedError(OUT_OF_RESOURCES, f"cannot write to the spool: {error.strerror}") from error
        finally:
            partial_path.unlink(missing_ok=True)

    def _write_partial_file(
        self, partial_path: Path, file_meta: bytes, syntax: UID, chunks: Iterator[bytes]
    ) -> InstanceIdentifiers:
        head = b""
        while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
            head += chunk
        identifiers = read_identifiers(BytesIO(head), syntax, is_complete=len(head) < HEAD_BYTES)
        if identifiers and not identifiers.is_own_report:
            self._acquire_arrival(identifiers)  # The remainder of a large instance may take longer than quiet_seconds.
        self.spool.check_free_space()
        with partial_path.open("x+b") as file:
            file.write(file_meta)
            unflushed_bytes = 0
            for chunk in chain([head], chunks):
                unflushed_bytes += file.write(chunk)
                if unflushed_bytes > FLUSH_BYTES:
                    unflushed_bytes = 0
                    self.spool.check_free_space()
                    if hasattr(os, "posix_fadvise"):  # Starts writeback during the transfer.
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.flush()
            os.fsync(file.fileno())
            file.seek(len(file_meta))
            identifiers = identifiers or read_identifiers(file, syntax, is_complete=True)
        assert identifiers
        return identifiers

    def _commit_file(self, partial_path: Path, identifiers: InstanceIdentifiers) -> None:
        self.instance_count += 1
        try:
            self._move_into_arrival(partial_path, self._acquire_arrival(identifiers))
        except FileNotFoundError:
            # Another process declared this one dead and sealed the arrival, or the patient was purged.
            with self._lock:
                self.spool.active_arrival_ids.discard(self._arrivals.pop(identifiers.study).id)
            self._move_into_arrival(partial_path, self._acquire_arrival(identifiers))

    def _move_into_arrival(self, partial_path: Path, arrival_id: str) -> None:
        directory = get_arrival_directory(self.spool.config, arrival_id, is_open=True)
        partial_path.rename(directory / f"{self.instance_count:06}.dcm")
        sync_directory(directory)

    def _acquire_arrival(self, identifiers: InstanceIdentifiers) -> str:
        with self._lock:
            self._receiving_study = identifiers.study
            arrival = self._arrivals.pop(identifiers.study, None) or OpenArrival(
                self.spool.open_arrival(identifiers, self.requester)
            )
            arrival.missing_uids |= self.spool.refused_uids.pop(identifiers.study, set()) | self._unassigned_uids
            self._unassigned_uids.clear()
            arrival.last_instance_at, arrival.has_echo = time.time(), False
            self._arrivals[identifiers.study] = self._receiving = arrival
            return arrival.id

    def _release_arrival(self, study: str, is_aborted: bool = False) -> None:
        arrival = self._arrivals.pop(study)
        # If either write fails, the interruption that `open_arrival` recorded remains.
        with suppress(OSError, *DATABASE_CONNECTION_ERRORS):
            if is_aborted or arrival.missing_uids:
                self._record_interruption(arrival, BROKEN_ASSOCIATION if is_aborted else REFUSED_INSTANCE)
            else:
                self.spool.last_instance_times[arrival.id] = arrival.last_instance_at
                get_completion_marker(self.spool.config, arrival.id, is_open=True).touch()
        self.spool.active_arrival_ids.discard(arrival.id)

    def _record_interruption(self, arrival: OpenArrival, reason: str) -> None:
        interruption = Interruption(reason=reason, occurred_at=time.time(), missing_uids=tuple(arrival.missing_uids))
        # A retrieval that has finished meanwhile may have cleared it.
        row = arrivals.update().where(arrivals.c.id == arrival.id, arrivals.c.interruption.is_not(None))
        with begin_write_transaction(self.spool.engine) as connection:
            connection.execute(row.values(interruption=interruption.model_dump()))
