"""Sending the outbox's deliveries. Each destination has its own thread, so an outage delays no other destination."""

import threading
import time
from contextlib import suppress

from sqlalchemy import Engine, select

from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.errors import NotFoundError
from cotbox_clinic.logs import format_error, logger
from cotbox_clinic.node.network.clients import PeerUnreachableError
from cotbox_clinic.node.outbox.destinations import send_instance
from cotbox_clinic.node.outbox.repository import append_delivery_event, poll_follow_ups
from cotbox_clinic.node.runtime.heartbeat import LIVE_PROCESS_IDS
from cotbox_clinic.node.runtime.periodic import (
    DATABASE_CONNECTION_ERRORS,
    POLL_INTERVAL_SECONDS,
    PeriodicTask,
    compute_backoff_seconds,
)
from cotbox_clinic.node.tables import AnyRow, DeliveryState, deliveries
from cotbox_clinic.reports.artifacts import read_report

DRAIN_SECONDS = 5
IS_WAITING = deliveries.c.state == DeliveryState.WAITING


class DeliveryDispatcher:
    """Runs a DeliveryWorker for each destination within `with`. On exit, they have DRAIN_SECONDS to finish."""

    def __init__(self, config: Config, engine: Engine, process: str) -> None:
        self.config, self.engine, self.process = config, engine, process
        self._workers: dict[str, DeliveryWorker] = {}
        self._dispatch_task = PeriodicTask(
            "delivery", POLL_INTERVAL_SECONDS, self._dispatch_deliveries, run_on_exit=True
        )

    def __enter__(self) -> None:
        self._dispatch_task.__enter__()

    def __exit__(self, *_: object) -> None:
        self._dispatch_task.__exit__()
        deadline = time.monotonic() + DRAIN_SECONDS
        for worker in self._workers.values():
            worker.thread.join(max(0, deadline - time.monotonic()))

    def _dispatch_deliveries(self) -> None:
        poll_follow_ups(self.engine)
        with self.engine.connect() as connection:
            destinations = connection.scalars(select(deliveries.c.destination).where(IS_WAITING).distinct()).all()
        for name in destinations:
            if name not in self._workers:
                self._workers[name] = DeliveryWorker(self.config, self.engine, self.process, name)
            self._workers[name].start_if_idle()


class DeliveryWorker:
    """Retries an unreachable destination indefinitely, and parks a delivery after `node.attempts` rejections."""

    def __init__(self, config: Config, engine: Engine, process: str, destination: str) -> None:
        self.config, self.engine, self.process, self.destination = config, engine, process, destination
        self.thread = threading.Thread(target=self._send_due_deliveries, name="delivery-worker", daemon=True)
        self._outage_count, self._resume_at = 0, 0.0

    def start_if_idle(self) -> None:
        if not self.thread.is_alive() and time.monotonic() >= self._resume_at:
            self.thread = threading.Thread(target=self._send_due_deliveries, name="delivery-worker", daemon=True)
            self.thread.start()

    def _send_due_deliveries(self) -> None:
        with suppress(*DATABASE_CONNECTION_ERRORS):  # The heartbeat task logs database outages.
            while time.monotonic() >= self._resume_at and (delivery := self._claim_delivery()):
                self._send_delivery(delivery)

    def _claim_delivery(self) -> AnyRow | None:
        claimant = deliveries.c.process
        is_claimable = claimant.is_(None) | (claimant == self.process) | claimant.not_in(LIVE_PROCESS_IDS)
        due_ids = select(deliveries.c.id).where(
            IS_WAITING, deliveries.c.destination == self.destination, deliveries.c.due_at <= time.time(), is_claimable
        )
        next_id = due_ids.order_by(deliveries.c.due_at).limit(1).correlate(None).scalar_subquery()
        replaced = select(deliveries.c.id).where(
            deliveries.c.state == DeliveryState.REPLACED, deliveries.c.destination == self.destination
        )
        with begin_write_transaction(self.engine) as connection:
            # A replacement must not arrive before the report that another listener is still sending.
            if connection.scalar(replaced.where(claimant != self.process, claimant.in_(LIVE_PROCESS_IDS)).limit(1)):
                return None
            claim = deliveries.update().where(deliveries.c.id == next_id).values(process=self.process)
            return connection.execute(claim.returning(*deliveries.c)).first()

    def _send_delivery(self, delivery: AnyRow) -> None:
        node, file = self.config.node, ReportFile(**delivery.file)
        state, reason, attempts, delay_seconds = DeliveryState.DELIVERED, "", delivery.attempts, 0.0
        try:
            if self.destination not in self.config.peers and "@" not in self.destination:
                raise NotFoundError(f"peers.{self.destination} is no longer in the config file")
            reason = send_instance(node, self.config.get_peer(self.destination), read_report(file))
        except PeerUnreachableError as error:
            # due_at moves it to the end of the queue, in case this instance causes the failure.
            state, reason = DeliveryState.WAITING, str(error)
            if not self._outage_count:
                logger.warning("%s is unreachable; delivery will be retried: %s", self.destination, reason)
            self._outage_count += 1
            self._resume_at = time.monotonic() + compute_backoff_seconds(self._outage_count, node.retry_seconds)
        except Exception as error:
            attempts += 1
            state, reason = (
                DeliveryState.FAILED if attempts >= node.attempts else DeliveryState.WAITING,
                format_error(error),
            )
            delay_seconds = compute_backoff_seconds(attempts + 2, node.retry_seconds)
            logger.error("job %.8s did not reach %s and is %s: %s", delivery.job, self.destination, state, reason)
        else:
            self._outage_count = 0
            logger.info("job %.8s: %s is delivered to %s", delivery.job, file.sop_instance_uid, self.destination)
            if reason:
                logger.warning("job %.8s at %s: %s", delivery.job, self.destination, reason)
        with begin_write_transaction(self.engine) as connection:
            # A delivery that was cancelled or replaced during the transfer is still recorded as delivered.
            statement = deliveries.update().where(deliveries.c.id == delivery.id)
            connection.execute(statement.where(deliveries.c.process == self.process).values(process=None))
            statement = statement.where(
                deliveries.c.state != DeliveryState.DELIVERED if state == DeliveryState.DELIVERED else IS_WAITING
            )
            changes = {"state": state, "reason": reason, "attempts": attempts, "due_at": time.time() + delay_seconds}
            if (
                connection.execute(statement.values(**changes, process=None)).rowcount
                and state != DeliveryState.WAITING
            ):
                append_delivery_event(
                    connection, self.destination, delivery.report_uid, file.sop_instance_uid, state, reason
                )
