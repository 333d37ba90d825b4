"""`jobs list`, `retry` and `cancel`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from cotbox_clinic.cli.context import open_database
from cotbox_clinic.cli.options import ConfigFile, Json, Limit, resolve_limit
from cotbox_clinic.cli.output import print_json_lines, print_table
from cotbox_clinic.errors import UsageError
from cotbox_clinic.services.local_user import get_current_user

app = typer.Typer(help="List, retry and cancel the node's jobs.", no_args_is_help=True)

JOB_IDS_ARGUMENT = Argument(metavar="ID...", help="A job ID or a unique prefix.")


class StateFilter(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DELIVERING = "delivering"
    HELD = "held"
    DONE = "done"
    PARKED = "parked"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    SUPERSEDED = "superseded"


@app.command("list")
def list_jobs(
    state: Annotated[StateFilter | None, Option(case_sensitive=False, help="Only jobs in this state.")] = None,
    limit: Limit = None,
    as_json: Json = False,
    config_file: ConfigFile = None,
) -> None:
    """List jobs, newest first, each with the reason for its state."""
    from cotbox_clinic.audit.query.dates import format_local_time
    from cotbox_clinic.node.jobs.repository import count_receiving_studies, iterate_jobs, list_parked_jobs
    from cotbox_clinic.node.runtime.heartbeat import describe_stalled_workers

    with open_database(config_file) as (_, engine), engine.connect() as connection:
        jobs = iterate_jobs(connection, state, resolve_limit(limit, as_json))
        if as_json:
            print_json_lines(jobs)
            return
        keys = ("state", "sender", "accession_number", "rule", "reason")
        rows = [
            (job["job_id"][:8], format_local_time(job["created_at"]), *(job[key] or "-" for key in keys))
            for job in jobs
        ]
        receiving_count, parked_count = count_receiving_studies(connection), len(list_parked_jobs(connection))
        stalled_workers = describe_stalled_workers(connection)
    if rows:
        print_table([("Job", "Created", "State", "Sender", "Accession", "Rule", "Reason"), *rows])
    else:
        print(f"No job is {state}." if state else "There are no jobs yet.")
    for description in stalled_workers:
        print(f"{description}. Restart it, or wait until it exits after node.stall_seconds.")
    if receiving_count:
        print(f"{receiving_count} study(ies) have arrived. `listen` creates their jobs after node.quiet_seconds.")
    if parked_count:
        print(f"{parked_count} job(s) are parked. Fix the cause, then `jobs retry` or `jobs cancel` each.")


@app.command("retry")
def retry_jobs(
    job_ids: Annotated[list[str] | None, JOB_IDS_ARGUMENT] = None,
    all_parked: Annotated[bool, Option("--parked", help="Every parked job, except those with UID conflicts.")] = False,
    config_file: ConfigFile = None,
) -> None:
    """Retry a parked, cancelled or skipped job, or the deliveries of its report."""
    from cotbox_clinic.database import begin_write_transaction
    from cotbox_clinic.node.jobs.repository import find_job, list_parked_jobs, retry_job

    if bool(job_ids) == all_parked:
        raise UsageError("Give either job IDs or --parked.")
    with open_database(config_file) as (_, engine), begin_write_transaction(engine) as connection:
        jobs = [find_job(connection, id_prefix) for id_prefix in job_ids or ()]
        jobs = jobs or [job for job in list_parked_jobs(connection) if job.state == "done" or not job.apart]
        lines = [f"Job {job.id:.8} {retry_job(connection, job, get_current_user())}." for job in jobs]
    print("\n".join(lines) or "There is no such job to retry.")


@app.command("cancel")
def cancel_jobs(job_ids: Annotated[list[str], JOB_IDS_ARGUMENT], config_file: ConfigFile = None) -> None:
    """Cancel a job that has no report yet, or the pending deliveries of its report."""
    from cotbox_clinic.database import begin_write_transaction
    from cotbox_clinic.node.jobs.repository import cancel_job, find_job

    with open_database(config_file) as (_, engine), begin_write_transaction(engine) as connection:
        jobs = [find_job(connection, id_prefix) for id_prefix in job_ids]
        lines = [f"Job {job.id:.8} {cancel_job(connection, job, get_current_user())}." for job in jobs]
    print("\n".join(lines))
