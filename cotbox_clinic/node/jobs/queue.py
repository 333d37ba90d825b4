"""The worker's job queue: DBOS dispatches jobs to a process that holds the models, one job at a time."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from dbos import error as dbos_error
from sqlalchemy import Engine, select

from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.inference import Predictor
from cotbox_clinic.errors import ModelLoadError
from cotbox_clinic.logs import format_error, logger
from cotbox_clinic.node.ingest.routing import compile_routes
from cotbox_clinic.node.jobs.repository import assign_workflow, requeue_workflow_jobs
from cotbox_clinic.node.jobs.runner import JobRunner
from cotbox_clinic.node.runtime.heartbeat import LIVE_PROCESS_IDS, register_process
from cotbox_clinic.node.runtime.periodic import (
    DATABASE_CONNECTION_ERRORS,
    POLL_INTERVAL_SECONDS,
    PeriodicTask,
    compute_backoff_seconds,
)
from cotbox_clinic.node.runtime.watchdog import Watchdog
from cotbox_clinic.node.tables import JobState, jobs

APPLICATION_NAME, QUEUE_NAME, WORKFLOW_NAME = "cotbox-clinic", "studies", "answer"
APPLICATION_VERSION = "1"  # DBOS's default is a hash of the source, which would strand jobs across an upgrade.
FINISHED_STATUSES = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
DRAIN_SECONDS = 60
BATCH_SIZE = 100


def load_models(config: Config) -> Callable[[str | None], Predictor]:
    """Load the model of each rule, and return a function from a rule's `model` to its predictor."""
    from cotbox_clinic.models.loading import load_predictor

    @cache
    def load_model(name: str | None) -> Predictor:
        predictor = load_predictor(config.model.model_copy(update={"name": name}))
        identity = predictor.identity
        if name is None and not identity.calibrated:
            raise ModelLoadError(
                f"The model {identity.name} is not calibrated. To use it anyway, name it with --model."
            )
        logger.info("the model %s is loaded on %s", identity.name, identity.device)
        return predictor

    for route in compile_routes(config):
        load_model(route.plan.model or config.model.name)
    return lambda name: load_model(name or config.model.name)


@contextmanager
def run_worker(config: Config, engine: Engine, get_predictor: Callable[[str | None], Predictor]) -> Iterator[None]:
    """Run jobs within `with`. On exit, the current job has DRAIN_SECONDS to finish."""
    watchdog = Watchdog(config.node.stall_seconds)

    @DBOS.workflow(name=WORKFLOW_NAME, max_recovery_attempts=None)  # JobRunner counts attempts and parks the job.
    def run_job_workflow(job_id: str, workflow_id: str) -> None:
        runner = JobRunner(config, engine, job_id, workflow_id)
        while True:
            try:
                with watchdog.monitor_job(job_id) as progress:
                    runner.run_job(get_predictor, progress)
                break
            except DATABASE_CONNECTION_ERRORS as error:
                logger.warning("job %.8s waits: %s", job_id, format_error(error))
                _wait_for_database(engine)
        threading.Thread(target=_wake_queue_after_commit, daemon=True).start()

    with register_process(engine, config, "worker", watchdog.get_stalled_job_id) as process:
        serializer = DBOSPortableJSONSerializer()  # The default, pickle, would execute code from database rows.
        DBOS(
            config={
                "name": APPLICATION_NAME,
                "application_version": APPLICATION_VERSION,
                "executor_id": process,
                "system_database_url": engine.url.render_as_string(),
                "system_database_engine": engine,
                "serializer": serializer,
                "use_listen_notify": False,
                "log_level": "CRITICAL",
            }
        )
        try:
            DBOS.launch()
            DBOS.register_queue(QUEUE_NAME, worker_concurrency=1, polling_interval_sec=POLL_INTERVAL_SECONDS)
            client = DBOSClient(system_database_engine=engine, serializer=serializer, application_name=APPLICATION_NAME)
            with (
                PeriodicTask("job enqueueing", POLL_INTERVAL_SECONDS, lambda: _enqueue_jobs(config, engine, client)),
                PeriodicTask(
                    "workflow recovery",
                    min(config.node.takeover_seconds / 4, 2),
                    lambda: _recover_orphaned_workflows(engine),
                ),
                PeriodicTask("workflow cleanup", 10, lambda: _delete_finished_workflows(engine)),
            ):
                logger.info("%s is ready", process)
                yield
        finally:
            DBOS.destroy(workflow_completion_timeout_sec=DRAIN_SECONDS)


def _enqueue_jobs(config: Config, engine: Engine, client: DBOSClient) -> None:
    """Create a workflow for each queued job that has none, in the transaction that assigns it to the job."""
    unassigned = select(jobs.c.id, jobs.c.attempts, jobs.c.plan).where(
        jobs.c.state == JobState.QUEUED, jobs.c.workflow.is_(None)
    )
    while True:
        with engine.connect() as connection:
            if not connection.execute(unassigned.limit(1)).first():
                return
        with begin_write_transaction(engine) as connection:
            for job in connection.execute(unassigned.order_by(jobs.c.created_at).limit(BATCH_SIZE)).all():
                workflow_id = uuid.uuid4().hex
                options = EnqueueOptions(
                    workflow_name=WORKFLOW_NAME,
                    queue_name=QUEUE_NAME,
                    workflow_id=workflow_id,
                    app_version=APPLICATION_VERSION,
                    priority=1001 - job.plan["priority"],
                )
                if job.attempts:
                    options["delay_seconds"] = compute_backoff_seconds(job.attempts + 2, config.node.retry_seconds)
                client.enqueue_in_transaction(connection, options, job.id, workflow_id)
                assign_workflow(connection, job.id, workflow_id)
        _wake_queue()
        time.sleep(0.02)  # Lets SQLite's other writers, which poll, acquire the lock.


def _recover_orphaned_workflows(engine: Engine) -> None:
    executor_ids = {
        workflow_status.executor_id or "" for workflow_status in DBOS.list_workflows(status="PENDING", load_input=False)
    }
    with engine.connect() as connection:
        dead_ids = executor_ids - set(connection.scalars(LIVE_PROCESS_IDS))
    if dead_ids:
        DBOS.recover_workflows(sorted(dead_ids))


def _delete_finished_workflows(engine: Engine) -> None:
    """Delete finished workflows, and requeue any job that its workflow left queued or running."""
    while finished := DBOS.list_workflows(status=FINISHED_STATUSES, limit=500, load_input=False, load_output=False):
        workflow_ids = [workflow_status.workflow_id for workflow_status in finished]
        with begin_write_transaction(engine) as connection:
            requeue_workflow_jobs(connection, workflow_ids)
        DBOS.delete_workflows(workflow_ids)


def _wake_queue_after_commit() -> None:
    """DBOS counts this worker as busy until it commits the workflow's result, and then waits for its next poll."""
    for delay_seconds in (0.005, 0.015, 0.05):
        time.sleep(delay_seconds)
        _wake_queue()


def _wake_queue() -> None:
    with suppress(dbos_error.DBOSException):  # DBOS was shut down concurrently.
        DBOS.wake_queue(QUEUE_NAME)


def _wait_for_database(engine: Engine) -> None:
    while True:
        time.sleep(1)
        with suppress(*DATABASE_CONNECTION_ERRORS), begin_write_transaction(engine):
            return
