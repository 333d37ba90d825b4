"""Process liveness. The work of a process that has no row in `processes` can be claimed by any other."""

import fcntl
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, select

from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.logs import logger
from cotbox_clinic.node.ingest.paths import get_lock_directory
from cotbox_clinic.node.runtime.periodic import DATABASE_CONNECTION_ERRORS, PeriodicTask
from cotbox_clinic.node.tables import processes

LIVE_PROCESS_IDS = select(processes.c.id)


@contextmanager
def register_process(
    engine: Engine, config: Config, role: str, get_stalled_job_id: Callable[[], str | None] = lambda: None
) -> Iterator[str]:
    """Yield this process's id. Within `with`, send heartbeats and remove the rows of dead processes."""
    monitor = HeartbeatMonitor(engine, config, role, get_stalled_job_id)
    monitor.lock_directory.mkdir(exist_ok=True)
    with (monitor.lock_directory / monitor.id).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            monitor.send_heartbeat()
            with PeriodicTask("heartbeat", monitor.interval_seconds, monitor.send_heartbeat):
                yield monitor.id
        finally:
            with suppress(*DATABASE_CONNECTION_ERRORS):
                with begin_write_transaction(engine) as connection:
                    connection.execute(processes.delete().where(processes.c.id == monitor.id))
                (monitor.lock_directory / monitor.id).unlink(missing_ok=True)


def count_live_processes(engine: Engine, role: str) -> int:
    with engine.connect() as connection:
        return len(connection.execute(LIVE_PROCESS_IDS.where(processes.c.role == role)).all())


def describe_stalled_workers(connection: Connection) -> list[str]:
    """Return one line for each stalled worker. Cancelling or superseding its job does not unblock the worker."""
    stalled_rows = connection.execute(processes.select().where(processes.c.stuck_on.is_not(None)))
    return [f"{row.id} makes no progress with job {row.stuck_on:.8}" for row in stalled_rows]


class HeartbeatMonitor:
    """Counts missed heartbeats instead of seconds, so clock skew and database outages cause no false takeover."""

    def __init__(self, engine: Engine, config: Config, role: str, get_stalled_job_id: Callable[[], str | None]) -> None:
        self.engine, self.role, self.get_stalled_job_id = engine, role, get_stalled_job_id
        self.id = f"{role}-{secrets.token_hex(4)}"
        self.lock_directory = get_lock_directory(config)
        self.interval_seconds = min(config.node.takeover_seconds / 4, 5)
        self.max_missed_heartbeats = config.node.takeover_seconds / self.interval_seconds
        self.missed_counts: dict[tuple[str, float], int] = {}

    def send_heartbeat(self) -> None:
        with begin_write_transaction(self.engine) as connection:
            other_rows = connection.execute(processes.select().where(processes.c.id != self.id))
            self.missed_counts = {
                (row.id, row.seen_at): self.missed_counts.get((row.id, row.seen_at), -1) + 1 for row in other_rows
            }
            dead_ids = [
                process_id
                for (process_id, _), missed_count in self.missed_counts.items()
                if missed_count >= self.max_missed_heartbeats or _is_unlocked(self.lock_directory / process_id)
            ]
            connection.execute(processes.delete().where(processes.c.id.in_([*dead_ids, self.id])))
            own_row = {"id": self.id, "role": self.role, "seen_at": time.time(), "stuck_on": self.get_stalled_job_id()}
            connection.execute(processes.insert().values(own_row))
        for process_id in dead_ids:
            logger.warning("%s is gone; its work is taken over", process_id)
            (self.lock_directory / process_id).unlink(missing_ok=True)


def _is_unlocked(path: Path) -> bool:
    """The kernel releases a dead process's lock, so a restart on the same host needs no heartbeat timeout."""
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
