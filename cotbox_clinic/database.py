"""Connections, migrations and transactions for SQLite and PostgreSQL."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, MetaData, create_engine, event, inspect, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from cotbox_clinic.errors import ClinicError, InvalidInputError

metadata = MetaData()

LOCK_TIMEOUT_SECONDS = 60
WRITE_LOCK_ID = int.from_bytes(b"cotbox")
# The timeout releases the lock if a client host fails mid-transaction; TCP alone would take hours.
ACQUIRE_WRITE_LOCK_SQL = (
    f"SELECT set_config('idle_in_transaction_session_timeout', '{LOCK_TIMEOUT_SECONDS}s', true),"
    f" pg_advisory_xact_lock({WRITE_LOCK_ID})"
)
# libpq timeouts: an unresponsive server is detected within about a minute.
CONNECTION_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "tcp_user_timeout": 60_000,
}
MIN_SQLITE_VERSION = (3, 35)  # The first with RETURNING.
# insufficient_privilege, and invalid_schema_name, which a role without USAGE on the schema gets.
PRIVILEGE_SQLSTATES = ("42501", "3F000")
PRIVILEGE_REMEDY = "Connect as the owner of the database and of its tables (CREATE DATABASE NAME OWNER USER)."
# DBOS keeps the job queue in the schema "dbos", which the first worker creates.
MISSING_PRIVILEGES_SQL = """
    SELECT 'CREATE on the database' WHERE to_regnamespace('dbos') IS NULL
        AND NOT has_database_privilege(current_database(), 'CREATE')
    UNION ALL
    SELECT 'USAGE on schema dbos' WHERE NOT has_schema_privilege(to_regnamespace('dbos')::oid, 'USAGE')
    UNION ALL
    SELECT privilege || ' on ' || relname FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
    WHERE CASE WHEN relkind = 'r' THEN NOT has_table_privilege(oid, privilege) END AND (
        relnamespace = to_regnamespace('dbos')
        OR pg_table_is_visible(oid) AND relname ~ '^(audit|node|review)_'
            AND (privilege IN ('SELECT', 'INSERT') OR relname !~ '^audit_'
                OR relname = 'audit_head' AND privilege = 'UPDATE')
    )
"""
MIGRATIONS_DIRECTORY = Path(str(files("cotbox_clinic.migrations")))


def connect_database(url: str, revision: str | None = None) -> Engine:
    """Return an engine for `url`, migrated to `revision` (default: the latest). Raise ClinicError if it is unusable."""
    engine = _create_engine(_parse_url(url))
    # Each migration's file name starts with its revision, so a current database opens without importing Alembic.
    known_revisions = sorted(path.name[:4] for path in (MIGRATIONS_DIRECTORY / "versions").glob("[0-9]*.py"))
    revision = revision or known_revisions[-1]
    with translate_database_errors(engine):
        _check_encoding(engine)
        current = _read_revision(engine)
        if current is not None and current not in known_revisions:
            raise InvalidInputError(f"The database has schema {current}, from a newer cotbox-clinic. Upgrade this one.")
        if current != revision:
            _run_migrations(engine, revision)
    return engine


def check_privileges(engine: Engine) -> None:
    """Raise ClinicError if the PostgreSQL role lacks a privilege that a listener or a worker needs."""
    if engine.dialect.name == "sqlite":
        return
    with translate_database_errors(engine), engine.connect() as connection:
        missing = connection.exec_driver_sql(MISSING_PRIVILEGES_SQL).scalars().all()
    if missing:
        privileges = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        raise _build_error(engine, f"the role lacks the privileges {privileges}. {PRIVILEGE_REMEDY}")


def get_sqlite_directory(engine: Engine) -> Path | None:
    """Return the directory of the database file, or None for PostgreSQL."""
    return Path(str(engine.url.database)).resolve().parent if engine.dialect.name == "sqlite" else None


@contextmanager
def begin_write_transaction(engine: Engine) -> Iterator[Connection]:
    """Begin a transaction under the global write lock, so that what it reads cannot change before it commits."""
    with engine.begin() as connection:
        is_sqlite = engine.dialect.name == "sqlite"
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else ACQUIRE_WRITE_LOCK_SQL)
        yield connection


@contextmanager
def begin_read_snapshot(engine: Engine) -> Iterator[Connection]:
    """Begin a read-only transaction on a consistent snapshot. It does not block writers."""
    with engine.begin() as connection:
        is_sqlite = engine.dialect.name == "sqlite"
        connection.exec_driver_sql(
            "BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
        )
        yield connection


@contextmanager
def translate_database_errors(engine: Engine) -> Iterator[None]:
    """Re-raise each DBAPIError as a ClinicError."""
    try:
        yield
    except DBAPIError as error:
        raise convert_database_error(engine, error) from error


def convert_database_error(engine: Engine, error: DBAPIError) -> ClinicError:
    """Return the first line of the driver's error, with the database URL and without its password."""
    cause = str(error.orig).partition("\n")[0]
    if getattr(error.orig, "sqlstate", None) in PRIVILEGE_SQLSTATES:
        cause += f". The role lacks a privilege. {PRIVILEGE_REMEDY}"
    return _build_error(engine, cause)


def _build_error(engine: Engine, cause: str) -> ClinicError:
    return ClinicError(f"Cannot use the database {engine.url.set(query={}).render_as_string()}: {cause}")


def _check_encoding(engine: Engine) -> None:
    """Require UTF8: in another encoding, storing an unsupported character would fail the transaction."""
    if engine.dialect.name == "sqlite":
        return
    with engine.connect() as connection:
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding != "UTF8":
        engine.dispose()
        raise _build_error(
            engine,
            f"its encoding is {encoding}, and UTF8 is required. Create one with ENCODING 'UTF8' TEMPLATE template0, "
            "and move any data with pg_dump and pg_restore.",
        )


def _parse_url(url: str) -> URL:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed and parsed.get_backend_name() in ("postgresql", "postgres"):
        if {"@", "="} & set(f"{parsed.host}{parsed.database}"):  # Misparsed credentials, which errors would show.
            raise InvalidInputError(
                "The database URL is malformed. Write @ in a password as %40, and put ? before options."
            )
        return parsed.set(drivername="postgresql+psycopg")
    if parsed and parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed
    raise InvalidInputError("The database URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE.")


def _create_engine(url: URL) -> Engine:
    # hide_parameters keeps patient names and IDs out of exception messages, and so out of logs.
    if url.drivername != "sqlite":
        # Without client_encoding, psycopg returns bytes from an SQL_ASCII database, on which SQLAlchemy crashes.
        options = CONNECTION_TIMEOUTS | {"client_encoding": "UTF8"}
        return create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args=options)
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        raise ClinicError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and {'.'.join(map(str, MIN_SQLITE_VERSION))} or later "
            "is required. Install a Python with a newer SQLite, or set database_url to a PostgreSQL database."
        )
    # Do not open an existing file: closing any descriptor releases this process's POSIX locks on it.
    if not (path := Path(str(url.database))).exists():
        path.touch(mode=0o600)
    engine = create_engine(url, hide_parameters=True, max_overflow=-1, connect_args={"timeout": LOCK_TIMEOUT_SECONDS})
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # SQLite ignores the busy timeout when several processes switch a new file to WAL at once.
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _read_revision(engine: Engine) -> str | None:
    with engine.connect() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return None
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _run_migrations(engine: Engine, revision: str) -> None:
    from alembic import command
    from alembic.config import Config

    with begin_write_transaction(engine) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
        command.upgrade(config, revision)
