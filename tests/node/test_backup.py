import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from sqlalchemy import make_url

from cotbox_clinic.errors import ClinicError
from cotbox_clinic.services.backup import _dump_postgresql
from tests.support.node_harness import wait_until
from tests.support.prerequisites import require_executable

FAKE_PG_DUMP_SCRIPT = """#!/bin/sh
echo "$@" > "$0.arguments"
echo "$PGPASSWORD" > "$0.password"
echo "$PGSERVICEFILE" > "$0.path"
[ -z "$PGSERVICEFILE" ] || cp -p "$PGSERVICEFILE" "$0.service"
"""


@pytest.fixture
def fake_pg_dump(tmp_path, monkeypatch):
    """A script on PATH that writes its arguments and environment to files beside itself."""
    fake_pg_dump = tmp_path / "pg_dump"
    fake_pg_dump.write_text(FAKE_PG_DUMP_SCRIPT)
    fake_pg_dump.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return fake_pg_dump


def run_dump(url, directory):
    _dump_postgresql(Mock(engine=Mock(url=make_url(f"postgresql+psycopg://{url}"))), directory)


@pytest.mark.parametrize(
    "url",
    [
        "ann:s3cret@127.0.0.1/clinic?sslmode=require",
        "ann@127.0.0.1/clinic?password=s3cret&sslmode=require",
        "ann:overruled@127.0.0.1/clinic?sslmode=require&password=s3cret",
    ],
)
def test_pg_dump_receives_the_password_only_in_its_environment(url, fake_pg_dump, tmp_path):
    run_dump(url, tmp_path)
    arguments = fake_pg_dump.with_suffix(".arguments").read_text().split()
    assert arguments[-1] == "--dbname=postgresql://ann@127.0.0.1/clinic?sslmode=require"
    assert fake_pg_dump.with_suffix(".password").read_text() == "s3cret\n"


@pytest.mark.parametrize("key", ["sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"])
def test_pg_dump_receives_other_secrets_in_a_private_temporary_file(key, fake_pg_dump, tmp_path):
    run_dump(f"ann@127.0.0.1/clinic?{key}=s3cret%20%23%3D&sslmode=require", tmp_path)
    arguments, service = (
        fake_pg_dump.with_suffix(".arguments").read_text().split(),
        fake_pg_dump.with_suffix(".service"),
    )
    assert arguments[-1] == "--dbname=postgresql://ann@127.0.0.1/clinic?sslmode=require"
    assert f"{key}=s3cret #=" in service.read_text().splitlines() and service.stat().st_mode & 0o777 == 0o600
    assert not Path(fake_pg_dump.with_suffix(".path").read_text().strip()).exists()


@pytest.mark.parametrize("query", ["sslpassword=s3cret&service=own", "sslpassword=s3cret%0Ax", "sslpassword=s3cret%20"])
def test_backup_rejects_an_unsupported_secret_without_printing_it(query, fake_pg_dump, tmp_path):
    with pytest.raises(ClinicError, match="sslpassword") as error:
        run_dump(f"ann@127.0.0.1/clinic?{query}", tmp_path)
    assert "s3cret" not in str(error.value) and not fake_pg_dump.with_suffix(".arguments").exists()


def test_real_pg_dump_accepts_the_service_file_and_no_command_prints_the_secret(new_site, postgres_url, tmp_path):
    require_executable("pg_dump")
    site = new_site(database_url=f"{postgres_url}?sslpassword=s3cret")
    output = site.run("backup", tmp_path / "backup") + site.run("doctor", "--no-worker")
    output += site.run("jobs", "list", status=1, COTBOX_DATABASE_URL=f"{postgres_url}_absent?sslpassword=s3cret")
    site.start("worker")
    wait_until(lambda: "is ready" in site.log)
    assert (tmp_path / "backup/database.dump").stat().st_size and "s3cret" not in output + site.log
