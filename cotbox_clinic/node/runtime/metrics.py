"""The /health and /metrics endpoints. Neither exposes patient data."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Column, Connection, Engine, Table, func, select

from cotbox_clinic.config import Config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.logs import logger
from cotbox_clinic.node.jobs.repository import count_receiving_studies
from cotbox_clinic.node.runtime.disk_space import get_free_bytes, is_database_disk_full, is_disk_full
from cotbox_clinic.node.runtime.heartbeat import describe_stalled_workers
from cotbox_clinic.node.runtime.periodic import DATABASE_CONNECTION_ERRORS
from cotbox_clinic.node.tables import (
    ACTIVE_JOB_STATES,
    UNANSWERED_STATES,
    UNDELIVERED_STATES,
    DeliveryState,
    JobState,
    deliveries,
    jobs,
    processes,
)

RECENT_JOB_COUNT = 100


class MetricsCollector(Collector):
    """Queries the database on each request, so any process reports the state of the whole node."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self.config, self.engine = config, engine

    def list_problems(self) -> list[str]:
        problems = []
        try:
            with self.engine.connect() as connection:
                problems += describe_stalled_workers(connection)
            if is_database_disk_full(self.config, self.engine):
                problems.append("the database's disk is full")
        except DATABASE_CONNECTION_ERRORS:
            problems.append("the database cannot be reached")
        if is_disk_full(self.config, self.config.spool_dir):
            problems.append("the spool's disk is full or out of reach")
        if is_disk_full(self.config, self.config.reports_dir, may_be_absent=True):
            problems.append("the reports' disk is full or out of reach")
        return problems

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield _build_gauge("healthy", "1 while /health answers 200.", (), {(): not self.list_problems()})
        free_bytes = get_free_bytes(self.config.spool_dir)
        yield _build_gauge("spool_free_bytes", "Free space on the spool's disk.", (), {(): free_bytes})
        with suppress(*DATABASE_CONNECTION_ERRORS), self.engine.connect() as connection:
            yield from _collect_database_metrics(connection)


def _collect_database_metrics(connection: Connection) -> Iterator[GaugeMetricFamily]:
    def count_by_value(column: Column[str], values: tuple[str, ...]) -> dict[tuple[str, ...], float]:
        rows = connection.execute(select(column, func.count()).where(column.in_(values)).group_by(column))
        return {(value,): 0 for value in values} | {(value,): count for value, count in rows}

    def get_oldest_age(table: Table, *values: str) -> dict[tuple[str, ...], float]:
        oldest = connection.scalar(select(func.min(table.c.created_at)).where(table.c.state.in_(values)))
        return {(): time.time() - oldest if oldest else 0}

    yield _build_gauge(
        "processes", "Live processes.", ("role",), count_by_value(processes.c.role, ("listener", "worker"))
    )
    yield _build_gauge(
        "workers_stuck", "Workers whose job makes no progress.", (), {(): len(describe_stalled_workers(connection))}
    )
    yield _build_gauge(
        "studies_receiving", "Studies that are not complete yet.", (), {(): count_receiving_studies(connection)}
    )
    yield _build_gauge("jobs", "Jobs without a report.", ("state",), count_by_value(jobs.c.state, UNANSWERED_STATES))
    yield _build_gauge(
        "oldest_job_seconds", "Age of the oldest queued or running job.", (), get_oldest_age(jobs, *ACTIVE_JOB_STATES)
    )
    failing_count = select(func.count()).where(jobs.c.state.in_(ACTIVE_JOB_STATES), jobs.c.reason != "")
    yield _build_gauge(
        "jobs_failing", "Jobs that have failed and are tried again.", (), {(): connection.scalar(failing_count) or 0}
    )

    key = deliveries.c.destination, deliveries.c.state
    pending_counts = connection.execute(
        select(*key, func.count()).where(deliveries.c.state.in_(UNDELIVERED_STATES)).group_by(*key)
    )
    yield _build_gauge(
        "deliveries", "Objects not delivered.", ("destination", "state"), {row[:2]: row[2] for row in pending_counts}
    )
    yield _build_gauge(
        "oldest_delivery_seconds",
        "Age of the oldest waiting delivery.",
        (),
        get_oldest_age(deliveries, DeliveryState.WAITING),
    )

    stages = defaultdict(list)
    recent_timings = (
        select(jobs.c.seconds)
        .where(jobs.c.state == JobState.DONE)
        .order_by(jobs.c.created_at.desc())
        .limit(RECENT_JOB_COUNT)
    )
    for timings in connection.scalars(recent_timings):
        for stage, seconds in timings.items():
            stages[stage].append(seconds)
    means: dict[tuple[str, ...], float] = {(stage,): fmean(durations) for stage, durations in stages.items()}
    yield _build_gauge(
        "stage_seconds", f"Mean time of each stage, over the last {RECENT_JOB_COUNT} jobs.", ("stage",), means
    )


def _build_gauge(
    name: str, description: str, labels: tuple[str, ...], values: dict[tuple[str, ...], float]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"cotbox_{name}", description, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge


@contextmanager
def run_status_server(config: Config, engine: Engine, registry: CollectorRegistry, port: int) -> Iterator[None]:
    collector, host = MetricsCollector(config, engine), config.node.status_host
    registry.register(collector)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._write_response(200, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif path == "/health":
                problems = collector.list_problems()
                body = json.dumps({"healthy": not problems, "problems": problems}).encode()
                self._write_response(503 if problems else 200, "application/json", body)
            else:
                self._write_response(404, "text/plain", b"Not found. The endpoints are /health and /metrics.\n")

        def _write_response(self, status: int, content_type: str, body: bytes) -> None:
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise ClinicError(
            f"Cannot serve /health on {host} port {port}: {error.strerror}. Choose another with --status-port."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, name="status", daemon=True).start()
        logger.info("/health and /metrics are at http://%s:%d", host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
