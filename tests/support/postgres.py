"""A real PostgreSQL server on loopback, and fixtures that give a test an empty database of each kind.

Load it with `pytest_plugins = ["tests.support.postgres"]`; ask for `database_url` (both kinds in turn) or
`postgres_url`.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from tests.support.prerequisites import require_executable


class PostgresServer:
    """`stop()` and `start()` keep the data and the port, for tests of an outage."""

    def __init__(self):
        initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.bin_directory = (initdb_paths[-1] if initdb_paths else Path(require_executable("initdb"))).parent
        self.directory = Path(tempfile.mkdtemp(prefix="cotbox-postgres-"))
        self.user = None
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.directory, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.run_program("initdb", "--username=cotbox", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        if (self.directory / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.directory)

    def run_program(self, name, *arguments):
        command = [self.bin_directory / name, f"--pgdata={self.directory / 'data'}", *arguments]
        result = subprocess.run(command, user=self.user, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self.run_program("pg_ctl", "start", "--wait", f"--log={self.directory / 'log'}", f"--options={options}")

    def stop(self):
        self.run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, name):
        return f"postgresql://cotbox@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres_url")
