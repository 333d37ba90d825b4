"""Every direct modification of the audit tables must fail `audit verify`."""

import json
import subprocess
import sys

import pytest
from sqlalchemy import LargeBinary, Text, func, select, text
from sqlalchemy.exc import DBAPIError

from cotbox_clinic.audit import append_event, purge, tables
from cotbox_clinic.audit.chain.append import RECORD_HASH_COLUMNS, hash_values
from cotbox_clinic.audit.chain.verify import find_first_violation
from cotbox_clinic.audit.export.pseudonyms import get_or_create_pseudonym_key
from cotbox_clinic.database import begin_read_snapshot, begin_write_transaction, metadata
from tests.audit.factories import add_trail, add_verdict, make_rendered_image

AUDIT_TABLES = [table for name, table in metadata.tables.items() if name.startswith("audit_")]


@pytest.fixture
def populated_engine(engine):
    """1 to 3 are trails, 4 a verdict, 5 a delivery, 6 the purge of 3, 7 a failure and 8 the key for pseudonyms."""
    first, *_ = [add_trail(engine, patient=f"P{number}", view=make_rendered_image(number)) for number in (1, 2, 3)]
    add_verdict(engine, first, "disagree", answer="no", comment="see the prior")
    with begin_write_transaction(engine) as connection:
        append_event(connection, "delivery", {"report_uid": first.report.sop_instance_uid, "outcome": "delivered"})
    purge.purge_records(engine, [3], "admin", "patient", lambda reports: None)
    add_trail(engine, status="failed", answer=None, confidence=None, examination=None, report=None)
    with begin_write_transaction(engine) as connection:
        get_or_create_pseudonym_key(connection)
    return engine


@pytest.fixture
def unguarded_engine(populated_engine):
    """Return the engine with the append-only triggers disabled."""
    with begin_write_transaction(populated_engine) as connection:
        if populated_engine.dialect.name == "sqlite":
            for name in connection.scalars(text("SELECT name FROM sqlite_master WHERE type = 'trigger'")).all():
                connection.execute(text(f"DROP TRIGGER {name}"))
        else:
            for table in AUDIT_TABLES:
                connection.execute(text(f"ALTER TABLE {table.name} DISABLE TRIGGER USER"))
    return populated_engine


def find_violation_after(engine, *statements):
    """Run `statements`, return the first violation, and roll back."""
    with engine.connect() as connection:
        for statement in statements:
            assert connection.execute(text(statement) if isinstance(statement, str) else statement).rowcount
        return find_first_violation(connection)


def list_all_rows(engine):
    with engine.connect() as connection:
        rows = [(table, row._asdict()) for table in AUDIT_TABLES for row in connection.execute(table.select())]
    assert {table for table, _ in rows} == set(AUDIT_TABLES)
    return [(table, row, table.primary_key.columns[0] == row[table.primary_key.columns[0].name]) for table, row in rows]


def mutate_value(column, value):
    if isinstance(column.type, LargeBinary):
        return value[:-1] + bytes([value[-1] ^ 1])
    return f"{value or ''}x" if isinstance(column.type, Text) else (value or 0) + 100


def test_verify_accepts_an_unmodified_chain(populated_engine, cli):
    result = cli("audit", "verify", "--json")
    assert (result.status, json.loads(result.out)["intact"], json.loads(result.out)["records"]) == (0, True, 8)


def test_triggers_reject_every_update_and_delete(populated_engine):
    for table, row, row_condition in list_all_rows(populated_engine):
        edits = {
            column: mutate_value(column, row[column.name]) for column in table.c if column is not tables.head.c.hash
        }
        for change in (table.delete(), *(table.update().values({column: new}) for column, new in edits.items())):
            with (
                pytest.raises(DBAPIError, match="append-only"),
                begin_write_transaction(populated_engine) as connection,
            ):
                connection.execute(change.where(row_condition))
    for table in AUDIT_TABLES:
        replace = f"INSERT OR REPLACE INTO {table.name} SELECT * FROM {table.name}"
        with pytest.raises(DBAPIError, match="append-only"), begin_write_transaction(populated_engine) as connection:
            connection.execute(text(replace if populated_engine.dialect.name == "sqlite" else f"TRUNCATE {table.name}"))


def test_verify_detects_an_update_of_any_cell(unguarded_engine):
    assert find_violation_after(unguarded_engine) is None
    for table, row, row_condition in list_all_rows(unguarded_engine):
        for column in table.c:
            edit = table.update().where(row_condition).values({column: mutate_value(column, row[column.name])})
            violation = find_violation_after(unguarded_engine, edit)
            assert violation, (column, row)
            if "position" in row and table is not tables.head:
                assert violation.position == row["position"], (column, violation)


def test_verify_detects_the_deletion_of_any_row(unguarded_engine):
    for table, row, row_condition in list_all_rows(unguarded_engine):
        violation = find_violation_after(unguarded_engine, table.delete().where(row_condition))
        assert violation, row
        if table is tables.records:
            assert (violation.position, violation.problem) == (row["position"], "missing")


def test_verify_detects_an_inserted_copy_of_any_row(unguarded_engine):
    for table, row, _ in list_all_rows(unguarded_engine):
        unique = {column.name: mutate_value(column, row[column.name]) for column in table.c if column.unique}
        for key in (0, 9, 50) if "position" in row else ("f" * 64,):
            copy = row | unique | {table.primary_key.columns[0].name: key}
            assert find_violation_after(unguarded_engine, table.insert().values(copy)), copy


def build_swap_statements(table, one, other):
    moves = ((one, 99), (other, one), (99, other))
    return [f"UPDATE {table} SET position = {new} WHERE position = {old}" for old, new in moves]


def test_verify_reports_reordered_records(unguarded_engine):
    swaps = [
        step
        for table in ("audit_records", "audit_trails", "audit_subjects")
        for step in build_swap_statements(table, 1, 2)
    ]
    violation = find_violation_after(unguarded_engine, *swaps)
    assert (violation.position, violation.problem) == (1, "reordered")


def test_verify_detects_swapped_subjects(unguarded_engine):
    assert find_violation_after(unguarded_engine, *build_swap_statements("audit_subjects", 1, 2)).position == 1


def test_verify_detects_a_forged_erasure(unguarded_engine):
    violation = find_violation_after(
        unguarded_engine,
        "INSERT INTO audit_erasures VALUES (2, 6)",
        "DELETE FROM audit_subjects WHERE position = 2",
        "DELETE FROM audit_views WHERE sha256 = (SELECT view_sha256 FROM audit_records WHERE position = 2)",
    )
    assert violation.position == 2


def test_verify_reports_the_earliest_violation(unguarded_engine, cli):
    with begin_write_transaction(unguarded_engine) as connection:
        connection.execute(text("UPDATE audit_records SET actor = 'someone' WHERE position IN (2, 5)"))
        trail_id = connection.scalar(select(tables.records.c.trail_id).where(tables.records.c.position == 2))
    result = cli("audit", "verify")
    assert result.status == 1
    assert f"record 2 (trail {trail_id}" in result.err
    assert json.loads(cli("audit", "verify", "--json").out)["position"] == 2


def test_checkpoint_detects_a_consistently_truncated_chain(unguarded_engine, cli, tmp_path):
    cli("audit", "checkpoint", "--out", tmp_path / "saved")
    with begin_write_transaction(unguarded_engine) as connection:
        connection.execute(text("DELETE FROM audit_records WHERE position = 8"))
        hash_7 = "SELECT hash FROM audit_records WHERE position = 7"
        connection.execute(text(f"UPDATE audit_head SET position = 7, hash = ({hash_7})"))
    assert cli("audit", "verify").status == 0
    result = cli("audit", "verify", "--checkpoint", tmp_path / "saved")
    assert result.status == 1
    assert "record 8 is missing" in result.err


def test_checkpoint_detects_a_rebuilt_chain(unguarded_engine, cli, tmp_path):
    (tmp_path / "saved").write_text(cli("audit", "checkpoint").out)
    records, previous_hash = tables.records, "0" * 64
    with begin_write_transaction(unguarded_engine) as connection:
        for row in connection.execute(records.select().order_by(records.c.position)).all():
            forged = row._asdict() | {"actor": "someone", "previous_hash": previous_hash}
            previous_hash = hash_values(forged[name] for name in RECORD_HASH_COLUMNS)
            connection.execute(
                records.update().where(records.c.position == row.position), forged | {"hash": previous_hash}
            )
        connection.execute(tables.head.update().values(hash=previous_hash))
    assert cli("audit", "verify").status == 0
    result = cli("audit", "verify", "--checkpoint", tmp_path / "saved", "--json")
    assert (result.status, json.loads(result.out)["problem"]) == (1, "rebuilt")


def test_checkpoints_survive_chain_growth_and_reformatting(engine, cli, tmp_path):
    saved = tmp_path / "saved.txt"
    for _ in range(3):
        assert cli("audit", "checkpoint", "--out", saved).status == 0
        add_trail(engine)
        lines = saved.read_text(encoding="utf-8-sig").split()
        saved.write_text(" ".join(lines).replace("} {", "}\n\n{"), encoding="utf-8-sig", newline="\r\n")
    assert "3 records, of which the checkpoints pin the first 2" in cli("audit", "verify", "--checkpoint", saved).out


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "holds no checkpoint"), (b"{}\n", "line 1"), (b"[1]", "line 1"), ("{}".encode("utf-16"), "not UTF-8")],
)
def test_verify_rejects_an_invalid_checkpoint_file(cli, tmp_path, content, message):
    (tmp_path / "saved").write_bytes(content)
    result = cli("audit", "verify", "--checkpoint", tmp_path / "saved")
    assert result.status == 1
    assert message in result.err


WRITER_SCRIPT = """
import sys
from cotbox_clinic.database import connect_database
from tests.audit.factories import add_trail, add_verdict
print(flush=True)
sys.stdin.read()
engine = connect_database(sys.argv[1])
for number in range(25):
    add_verdict(engine, add_trail(engine, patient=f"P{number}"), "agree")
"""


def test_concurrent_writers_on_an_empty_database_keep_the_chain_valid(database_url, request):
    command, pipes = (
        [sys.executable, "-c", WRITER_SCRIPT, database_url],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    writers = [subprocess.Popen(command, cwd=request.config.rootpath, **pipes) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(300) for writer in writers] == [0] * 4
    with begin_read_snapshot(request.getfixturevalue("engine")) as connection:
        assert find_first_violation(connection) is None
        counts = [connection.scalar(select(func.count()).select_from(one)) for one in (tables.records, tables.views)]
    assert counts == [200, 25]
