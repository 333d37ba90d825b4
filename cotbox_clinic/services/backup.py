"""Backup of a running node: a database snapshot, then the files that the snapshot refers to."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, select

from cotbox_clinic.config import Config
from cotbox_clinic.database import begin_read_snapshot
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.node.ingest.paths import get_arrival_directory, get_lock_directory
from cotbox_clinic.node.tables import UNCLOSED_STATES, ArrivalState, arrivals

# libpq's secret parameters that have no environment variable.
FILE_SECRETS = ("sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")


def create_backup(config: Config, engine: Engine, config_file: Path, output_directory: Path) -> None:
    """Write a backup with the layout of a home directory. `output_directory` appears only when it is complete."""
    if output_directory.exists():
        raise UsageError(f"{output_directory} exists already. Give a new directory.")
    if output_directory.resolve().is_relative_to(config.reports_dir.resolve()):
        raise UsageError(f"{output_directory} is inside reports_dir. Give a directory outside it.")
    staging_directory = output_directory.with_name(f"{output_directory.name}.incomplete")
    staging_directory.mkdir(mode=0o700, parents=True)
    try:
        with begin_read_snapshot(engine) as connection:
            arrival_ids = connection.scalars(
                select(arrivals.c.id).where(arrivals.c.state.in_((*UNCLOSED_STATES, ArrivalState.CLOSED)))
            ).all()
            (_copy_sqlite if engine.dialect.name == "sqlite" else _dump_postgresql)(connection, staging_directory)
        for arrival_id in arrival_ids:
            (staging_directory / "spool" / arrival_id).mkdir(parents=True)
            for is_open in (True, False):  # This order tolerates a concurrent rename.
                _copy_missing_files(
                    get_arrival_directory(config, arrival_id, is_open), staging_directory / "spool" / arrival_id
                )
        for _ in range(2):  # The second pass copies reports that were published during the first.
            _copy_missing_files(config.reports_dir, staging_directory / "reports")
        # The copies are unlocked, so a restored node recovers these processes' work immediately.
        _copy_missing_files(get_lock_directory(config), staging_directory / get_lock_directory(config).name)
        if config_file.exists():
            shutil.copy(config_file, staging_directory / "config.toml")
        os.sync()
    except BaseException:
        shutil.rmtree(staging_directory)
        raise
    staging_directory.rename(output_directory)


def _copy_sqlite(connection: Connection, directory: Path) -> None:
    source = connection.connection.driver_connection
    assert source
    with closing(sqlite3.connect(directory / "clinic.db")) as destination:
        try:
            source.backup(destination)
        except sqlite3.Error as error:
            raise ClinicError(f"Cannot copy the database into {directory}: {error}.") from None


def _dump_postgresql(connection: Connection, directory: Path) -> None:
    if not (executable := shutil.which("pg_dump")):
        raise ClinicError("A backup of PostgreSQL needs pg_dump. Install the client programs of the server's version.")
    url, snapshot = connection.engine.url, connection.exec_driver_sql("SELECT pg_export_snapshot()").scalar()
    # Command lines are visible to other users, so secrets are passed in the environment and a file.
    public_url = url._replace(drivername="postgresql", password=None).difference_update_query(
        ["password", *FILE_SECRETS]
    )
    password = url.normalized_query.get("password", (url.password,))[-1]
    environment = os.environ | ({"PGPASSWORD": password} if password else {})
    arguments = [
        "--format=custom",
        f"--snapshot={snapshot}",
        f"--file={directory / 'database.dump'}",
        f"--dbname={public_url.render_as_string()}",
    ]
    with _write_service_file(url) as service:
        command = [executable, "--no-password", *arguments]
        result = subprocess.run(command, env=environment | service, capture_output=True, text=True)
    if result.returncode:
        raise ClinicError(" ".join(result.stderr.split()))


@contextmanager
def _write_service_file(url: URL) -> Iterator[dict[str, str]]:
    """Write the FILE_SECRETS of `url` to a private service file, and yield the libpq variables that select it."""
    secrets = {key: values[-1] for key, values in url.normalized_query.items() if key in FILE_SECRETS}
    if not secrets:
        yield {}
        return
    for key, value in secrets.items():
        if "service" in url.query or os.environ.get("PGSERVICE"):  # libpq reads one service only.
            raise ClinicError(f"pg_dump cannot be given {key} beside a service. Move it from the URL to that service.")
        if "\n" in value or value != value.rstrip():
            raise ClinicError(f"pg_dump cannot be given a {key} that has a line break or ends in a space. Change it.")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print("[backup]", *(f"{key}={value}" for key, value in secrets.items()), sep="\n", file=file, flush=True)
        yield {"PGSERVICEFILE": file.name, "PGSERVICE": "backup"}


def _copy_missing_files(source: Path, target: Path) -> None:
    for directory, _, names in os.walk(source, onerror=_raise_unless_not_found):
        target_directory = target / Path(directory).relative_to(source)
        target_directory.mkdir(exist_ok=True)
        for name in names:
            if not (target_directory / name).exists():
                with suppress(FileNotFoundError):
                    shutil.copy2(Path(directory, name), target_directory / name)


def _raise_unless_not_found(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
