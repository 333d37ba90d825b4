"""Assembly of the two long-running processes: the listener and the worker."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from prometheus_client import CollectorRegistry

from cotbox_clinic import database
from cotbox_clinic.config import Config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.logs import logger
from cotbox_clinic.node.ingest.retention import SECONDS_PER_DAY, delete_expired_studies
from cotbox_clinic.node.ingest.routing import compile_routes
from cotbox_clinic.node.ingest.spool import Spool
from cotbox_clinic.node.ingest.study_completion import StudyCompletionMonitor
from cotbox_clinic.node.network.storage_scp import StorageScp, bind_listening_socket
from cotbox_clinic.node.outbox.dispatcher import DeliveryDispatcher
from cotbox_clinic.node.runtime.heartbeat import register_process
from cotbox_clinic.node.runtime.metrics import run_status_server
from cotbox_clinic.node.runtime.periodic import (
    POLL_INTERVAL_SECONDS,
    PeriodicTask,
    install_signal_handlers,
    wait_for_stop,
)
from cotbox_clinic.node.runtime.supervisor import READY, WorkerSupervisor


@contextmanager
def run_listener(config: Config, stop_event: threading.Event, with_worker: bool = True) -> Iterator[int]:
    """Run a listener within `with`, and yield its port. `stop_event` is set if its worker cannot start.

    On exit the components stop in reverse order, from the SCP to the outbox, so that received work is drained.
    """
    node, routes = config.node, compile_routes(config)
    with ExitStack() as stack:
        server_socket = stack.enter_context(bind_listening_socket(node))
        port = server_socket.getsockname()[1]
        engine = database.connect_database(config.database_url)
        database.check_privileges(engine)
        stack.enter_context(database.translate_database_errors(engine))
        process = stack.enter_context(register_process(engine, config, "listener"))
        spool, registry = Spool(config, engine, process), CollectorRegistry()
        scp, monitor = StorageScp(server_socket, spool, registry), StudyCompletionMonitor(spool, routes)
        if node.status_port is not None:
            stack.enter_context(run_status_server(config, engine, registry, node.status_port))
        components: tuple[AbstractContextManager[None], ...] = (
            DeliveryDispatcher(config, engine, process),
            *([WorkerSupervisor(config, stop_event)] if with_worker else []),
            PeriodicTask(
                "spool cleanup",
                min(max(node.keep_days * SECONDS_PER_DAY / 10, 1), 600),
                lambda: delete_expired_studies(engine, config),
            ),
            PeriodicTask("closing studies", POLL_INTERVAL_SECONDS, monitor.close_idle_studies),
            PeriodicTask("sealing arrivals", POLL_INTERVAL_SECONDS, monitor.seal_arrivals),
            PeriodicTask("recording refusals", 2, scp.record_refusals, run_on_exit=True),
            scp,
        )
        for component in components:
            stack.enter_context(component)
        for route in routes:
            logger.info("rule %s", route.plan.summary)
        logger.info("reports are kept in %s", config.reports_dir)
        logger.info("listening as %s on %s port %d%s", node.ae_title, node.host, port, " with TLS" if node.tls else "")
        yield port
        logger.info("stopping after the current work has finished")


def run_worker_process(
    config: Config, stop_event: threading.Event, status_port: int | None, on_ready: Callable[[], object] = lambda: None
) -> None:
    """Run jobs until `stop_event` is set or a signal arrives, then exit the process."""
    from cotbox_clinic.node.jobs.queue import load_models, run_worker

    engine = database.connect_database(config.database_url)
    database.check_privileges(engine)
    get_predictor = load_models(config)
    with ExitStack() as stack:
        stack.enter_context(database.translate_database_errors(engine))
        if status_port is not None:
            stack.enter_context(run_status_server(config, engine, CollectorRegistry(), status_port))
        install_signal_handlers(stop_event)
        stack.enter_context(run_worker(config, engine, get_predictor))
        on_ready()
        wait_for_stop(stop_event)
    os._exit(0)  # A job that exceeded the drain timeout would block exit. Another worker recovers it.


def run_supervised_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which closes the pipe.
    config, stop_event, ready_event = (
        Config.model_validate_json(sys.stdin.readline()),
        threading.Event(),
        threading.Event(),
    )
    # Redirect stdout to stderr, so that library output does not enter the pipe.
    parent_pipe = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="replace")
    os.dup2(2, 1)

    def wait_for_parent_exit() -> None:
        os.read(0, 1)
        if not ready_event.is_set():
            os._exit(0)
        stop_event.set()

    def notify_ready() -> None:
        ready_event.set()
        print(READY, file=parent_pipe)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    try:
        run_worker_process(config, stop_event, None, notify_ready)
    except (ClinicError, OSError) as error:
        print(*str(error).split(), file=parent_pipe)
        os._exit(1)
