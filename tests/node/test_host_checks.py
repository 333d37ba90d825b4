"""Databases and disks that a node cannot work with: `doctor`, start-up and /health name the cause."""

import shutil
import sqlite3
import uuid

import psycopg
import pytest
import requests
from sqlalchemy import make_url

from cotbox_clinic.database import connect_database
from tests.audit.conftest import real_cli  # noqa: F401 (fixture)
from tests.support.node_harness import allocate_port


@pytest.fixture
def run_command(real_cli, monkeypatch):  # noqa: F811
    def run_with_database(url, *arguments):
        monkeypatch.setenv("COTBOX_DATABASE_URL", url)
        monkeypatch.setenv("COTBOX_NODE__PORT", "0")
        monkeypatch.setenv("COTBOX_NODE__MIN_FREE_MB", "1")
        monkeypatch.setattr("cotbox_clinic.logs.configure_logging", lambda *_: None)
        result = real_cli(*arguments)
        return result.status, result.out + result.err

    return run_with_database


def assert_cause_is_named(run_command, url, cause):
    for command in ("doctor", "listen"):
        status, output = run_command(url, command, "--no-worker")
        assert status == 1 and cause in output, output


def execute_sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def create_role(url):
    """Return the name of a role without privileges, and `url` with that role."""
    role = f"role_{uuid.uuid4().hex}"
    execute_sql(url, f"CREATE ROLE {role} LOGIN")
    return role, url.replace("//cotbox@", f"//{role}@")


def test_old_sqlite_is_named(run_command, monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    assert_cause_is_named(run_command, f"sqlite:///{tmp_path}/old.db", "SQLite 3.34.1, and 3.35 or later is required")


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_database_encoding_other_than_utf8_is_named(run_command, postgres, encoding):
    name = f"test_{uuid.uuid4().hex}"
    execute_sql(postgres.url("postgres"), f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    assert_cause_is_named(run_command, postgres.url(name), f"its encoding is {encoding}, and UTF8 is required")


@pytest.mark.parametrize("revoked", ["CREATE", "ALL"])
def test_role_that_cannot_create_tables_is_named(run_command, postgres_url, revoked):
    execute_sql(postgres_url, f"REVOKE {revoked} ON SCHEMA public FROM PUBLIC")
    assert_cause_is_named(run_command, create_role(postgres_url)[1], "The role lacks a privilege. Connect as the owner")


def test_each_missing_privilege_is_named_and_a_reader_needs_only_select(run_command, postgres_url):
    connect_database(postgres_url).dispose()
    role, url = create_role(postgres_url)
    execute_sql(postgres_url, f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    assert run_command(url, "audit", "verify")[0] == 0

    execute_sql(
        postgres_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}", f"REVOKE DELETE ON node_jobs FROM {role}"
    )
    assert_cause_is_named(run_command, url, "lacks the privileges CREATE on the database, DELETE on node_jobs.")


def test_database_owner_passes_doctor(run_command, postgres_url):
    role, url = create_role(postgres_url)
    execute_sql(postgres_url, f"ALTER DATABASE {make_url(url).database} OWNER TO {role}")
    assert run_command(url, "doctor", "--no-worker")[0] == 0


def test_purge_fails_if_the_role_may_not_rewrite_the_tables(run_command, postgres_url):
    connect_database(postgres_url).dispose()
    role, url = create_role(postgres_url)
    execute_sql(postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    status, output = run_command(url, "audit", "purge", "--patient", "P1", "--yes")
    assert status == 1 and "may not rewrite audit_subjects" in output


def get_problems(site):
    with requests.Session() as session:
        session.trust_env = False
        response = session.get(f"http://127.0.0.1:{site.config.node.status_port}/health", timeout=60)
    assert response.status_code == (503 if response.json()["problems"] else 200)
    return response.json()["problems"]


@pytest.mark.parametrize("name", ["spool", "reports", "database"])
def test_health_fails_when_one_disk_is_full(receiving, tmp_path, monkeypatch, name):
    for directory in ("spool", "reports", "database"):
        (tmp_path / directory).mkdir()
    site = receiving(
        node={"status_port": allocate_port()},
        spool_dir=str(tmp_path / "spool"),
        reports_dir=str(tmp_path / "reports/not/created/yet"),
        database_url=f"sqlite:///{tmp_path}/database/clinic.db",
    )
    assert get_problems(site) == []
    get_usage = shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: get_usage(path)._replace(free=0 if path == tmp_path / name else 1 << 40)
    )
    (problem,) = get_problems(site)
    assert problem.startswith(f"the {name}'") and "disk is full" in problem


def test_health_fails_when_postgresql_cannot_write_a_file(receiving, postgres_url):
    site = receiving(node={"status_port": allocate_port()}, database_url=postgres_url)
    assert get_problems(site) == []
    name = make_url(postgres_url).database
    execute_sql(
        postgres_url,
        f"ALTER DATABASE {name} SET temp_file_limit = 0",
        f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
        " AND pid <> pg_backend_pid()",
    )
    assert get_problems(site) == ["the database's disk is full"]
