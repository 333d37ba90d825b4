"""Study completion: a study is closed when no association or retrieval holds it and `quiet_seconds` have passed."""

import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, exists, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.logs import format_error, logger
from cotbox_clinic.node.ingest.completeness import BROKEN_ASSOCIATION
from cotbox_clinic.node.ingest.deduplication import StudyDeduplicator, load_image_rows
from cotbox_clinic.node.ingest.paths import get_arrival_directory, get_completion_marker, get_incoming_directory
from cotbox_clinic.node.ingest.retrievals import fail_orphaned_retrievals
from cotbox_clinic.node.ingest.routing import Route
from cotbox_clinic.node.ingest.spool import Spool
from cotbox_clinic.node.jobs.scheduling import JobScheduler
from cotbox_clinic.node.runtime.heartbeat import LIVE_PROCESS_IDS
from cotbox_clinic.node.runtime.periodic import DATABASE_CONNECTION_ERRORS
from cotbox_clinic.node.tables import UNCLOSED_STATES, AnyRow, ArrivalState, arrivals, get_arrival_subject, retrievals
from cotbox_clinic.reports.artifacts import discard_report, publish_report, sync_directory

RETRY_DELAY_SECONDS = 60


class StudyCompletionMonitor:
    def __init__(self, spool: Spool, routes: Sequence[Route]) -> None:
        self.spool, self.config, self.engine, self.routes = spool, spool.config, spool.engine, routes
        self._started_at = time.time()

    def seal_arrivals(self) -> None:
        """End the open arrivals that this process has released, and those of dead processes."""
        self.spool.release_idle_arrivals()
        fail_orphaned_retrievals(self.engine)
        is_own_or_orphaned = (arrivals.c.process == self.spool.process) | arrivals.c.process.not_in(LIVE_PROCESS_IDS)
        with self.engine.connect() as connection:
            open_ids = connection.scalars(
                select(arrivals.c.id).where(arrivals.c.state == ArrivalState.OPEN, is_own_or_orphaned)
            ).all()
        ended_ids = [arrival_id for arrival_id in open_ids if arrival_id not in self.spool.active_arrival_ids]
        if not ended_ids:
            return
        for arrival_id in ended_ids:
            with suppress(FileNotFoundError):
                get_arrival_directory(self.config, arrival_id, is_open=True).rename(
                    get_arrival_directory(self.config, arrival_id)
                )
        sync_directory(self.config.spool_dir)
        markers = {arrival_id: get_completion_marker(self.config, arrival_id) for arrival_id in ended_ids}
        with begin_write_transaction(self.engine) as connection:
            still_open = arrivals.select().where(arrivals.c.id.in_(ended_ids), arrivals.c.state == ArrivalState.OPEN)
            for row in connection.execute(still_open).all():
                changes = {
                    "state": ArrivalState.ENDED,
                    "changed_at": self.spool.last_instance_times.get(row.id, time.time()),
                }
                if row.interruption and row.interruption["reason"] == BROKEN_ASSOCIATION and markers[row.id].exists():
                    changes["interruption"] = None
                connection.execute(arrivals.update().where(arrivals.c.id == row.id).values(changes))
        for arrival_id, marker in markers.items():
            marker.unlink(missing_ok=True)
            self.spool.last_instance_times.pop(arrival_id, None)

    def close_idle_studies(self) -> None:
        now, other, later = time.time(), arrivals.alias(), arrivals.alias()
        idle_since, retry_since = now - self.config.node.quiet_seconds, now - self.config.node.timeout_seconds
        # After an interruption the sender has timeout_seconds to try again, also counted from this listener's start.
        awaits_retry = (
            other.c.interruption.is_not(None)
            & (other.c.changed_at > (0 if self._started_at > retry_since else retry_since))
            & ~exists().where(later.c.study == other.c.study, later.c.started_at > other.c.started_at)
        )
        # The state is compared inside an expression, so that SQLite looks the others up by study, not by state.
        is_recent = (other.c.changed_at > idle_since) | awaits_retry
        is_active = (other.c.state + "" == ArrivalState.OPEN) | ((other.c.state + "" == ArrivalState.ENDED) & is_recent)
        idle_studies = select(arrivals.c.study).where(
            arrivals.c.state == ArrivalState.ENDED,
            arrivals.c.changed_at <= idle_since,
            arrivals.c.study_uid.not_in(select(retrievals.c.study_uid)),
            ~exists().where(other.c.study == arrivals.c.study, is_active),
        )
        with self.engine.connect() as connection:
            studies = connection.scalars(idle_studies.order_by(arrivals.c.changed_at).limit(200)).all()
        for study in dict.fromkeys(studies):
            try:
                self._close_study(study)
            except DATABASE_CONNECTION_ERRORS:
                raise
            except Exception as error:
                logger.error("closing a study failed and will be retried: %s", format_error(error))
                with begin_write_transaction(self.engine) as connection:
                    postponed = arrivals.update().where(
                        arrivals.c.study == study, arrivals.c.state == ArrivalState.ENDED
                    )
                    connection.execute(postponed.values(changed_at=time.time() + RETRY_DELAY_SECONDS))

    def _close_study(self, study: str) -> None:
        with self.engine.connect() as connection:
            ended_arrivals = _list_unclosed_arrivals(connection, study)
        if {arrival.state for arrival in ended_arrivals} != {ArrivalState.ENDED}:
            return
        get_incoming_directory(self.config).stat()  # Raises if the spool is not mounted.
        missing_ids = [
            arrival.id for arrival in ended_arrivals if not get_arrival_directory(self.config, arrival.id).is_dir()
        ]
        result = StudyDeduplicator(self.config, self.engine, self.routes, ended_arrivals).deduplicate_instances()
        with begin_write_transaction(self.engine) as connection:
            if _list_unclosed_arrivals(connection, study) != ended_arrivals:
                return  # A new arrival has started, or another listener has closed the study.
            if load_image_rows(connection, study, result.queried_uids) != result.rows:
                return  # Another listener or a purge has changed these rows. The next poll repeats the work.
            if missing_ids:
                logger.error("the spool has lost %s; have that study sent again", ", ".join(missing_ids))
                append_event(
                    connection, "lost", {"arrivals": missing_ids}, subject=get_arrival_subject(ended_arrivals[-1])
                )
            scheduler = JobScheduler(connection, self.routes, ended_arrivals[-1], result)
            try:
                scheduler.apply_result()
            except BaseException:
                for file in scheduler.invalidator.staged_files:
                    discard_report(file)
                raise
            closed = arrivals.update().where(arrivals.c.id.in_([arrival.id for arrival in ended_arrivals]))
            connection.execute(
                closed.values(state=ArrivalState.CLOSED, changed_at=time.time(), ignores_dates=result.ignores_dates)
            )
        for file in scheduler.invalidator.staged_files:
            publish_report(file)
        for path in result.duplicate_paths:
            path.unlink(missing_ok=True)
        if result.duplicate_paths:
            logger.info(
                "%d object(s) from %s had been received before", len(result.duplicate_paths), ended_arrivals[-1].sender
            )


def _list_unclosed_arrivals(connection: Connection, study: str) -> list[AnyRow]:
    rows = connection.execute(arrivals.select().where(arrivals.c.study == study).order_by(arrivals.c.started_at))
    return [row for row in rows if row.state in UNCLOSED_STATES]
