import json
import re
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

import cotbox_clinic.node.tables
import cotbox_clinic.web.auth.tables  # noqa: F401 (these two add their tables to the metadata)
from cotbox_clinic.audit import load_trail
from cotbox_clinic.audit.chain.verify import find_first_violation
from cotbox_clinic.audit.images import load_trail_image
from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.audit.tables import head
from cotbox_clinic.database import (
    MIGRATIONS_DIRECTORY,
    begin_read_snapshot,
    begin_write_transaction,
    connect_database,
    metadata,
)
from cotbox_clinic.errors import ClinicError
from tests.audit.factories import add_trail, add_verdict, make_rendered_image

REVISIONS = sorted(file.name[:4] for file in MIGRATIONS_DIRECTORY.glob("versions/0*.py"))


def test_migrations_match_the_table_definitions(engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True, "compare_server_default": True})
        assert compare_metadata(context, metadata) == []


@pytest.mark.parametrize("revision", REVISIONS[:-1])
def test_stored_rows_verify_and_load_after_upgrade_from_each_revision(database_url, revision, request):
    """Never regenerate first_schema.json: it represents existing databases."""
    old = connect_database(database_url, "0001")
    with begin_write_transaction(old) as connection:
        for name, rows in json.loads(Path(__file__).with_name("first_schema.json").read_text()).items():
            for row in rows:
                row |= {"png": bytes.fromhex(row["png"])} if "png" in row else {}
                connection.execute(metadata.tables[name].insert(), row)
                if name == "audit_records":
                    connection.execute(head.update().values(position=row["position"], hash=row["hash"]))
    old.dispose()
    connect_database(database_url, revision).dispose()

    cli, engine = request.getfixturevalue("cli"), request.getfixturevalue("engine")
    add_verdict(engine, add_trail(engine), "agree")
    with begin_read_snapshot(engine) as connection:
        assert find_first_violation(connection) is None
        (trail,) = search_trails(connection, {"patient": "muller", "verdict": "none"})
        assert load_trail(connection, trail["trail_id"]).box == (200, 150, 400, 300)
        assert load_trail_image(connection, trail["trail_id"]).tobytes() == make_rendered_image().tobytes()
    assert "outcome delivered" in cli("audit", "show", trail["trail_id"]).out


def test_manual_documents_every_view_column_and_its_example_runs(engine, request):
    manual = (request.config.rootpath / "docs/audit-sql.md").read_text()
    add_verdict(engine, add_trail(engine, asked_at="2026-03-14T12:00:00Z"), "agree")
    with engine.connect() as connection:
        assert connection.execute(text(manual.split("```")[1].removeprefix("sql"))).all() == [("Scanner A", 1, 1)]
        for section in manual.split("\n## ")[1:]:
            column_names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)))
            assert set(column_names) == set(connection.execute(text(f"SELECT * FROM {section.split('`')[1]}")).keys())


def test_connect_rejects_a_newer_schema(engine, database_url):
    with begin_write_transaction(engine) as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ClinicError, match="newer cotbox-clinic"):
        connect_database(database_url)


def test_sql_views_are_read_only_and_equal_on_both_databases(engine):
    trail = add_trail(engine, name="O'Test^Zoë")
    add_trail(engine, name="With\0Nul", modality="US")
    add_verdict(engine, trail, "agree")
    add_verdict(engine, trail, "disagree", answer="no", box=(1, 2, 3, 4), comment="see the prior")
    with engine.connect() as connection:
        first, second = connection.execute(text("SELECT * FROM qa_trails ORDER BY asked_at"))
        epochs = connection.execute(text("SELECT epoch, teacher_on_crop, box_loss, box FROM qa_epochs")).all()
        verdicts = connection.execute(
            text("SELECT reviewer, verdict, comment FROM qa_verdicts ORDER BY position")
        ).all()
        assert connection.scalars(text("SELECT kind FROM qa_events")).all() == ["verdict", "verdict"]
    assert (first.patient_name, first.question, first.answer) == ("O'Test^Zoë", trail.question, "yes")
    assert (first.verdict, first.corrected_answer, json.loads(first.corrected_box)) == ("disagree", "no", [1, 2, 3, 4])
    assert (second.status, second.verdict, second.box, second.purged) == ("out_of_scope", None, None, 0)
    assert [row[:3] for row in epochs] == [(number, "yes", 0.5) for number in (1, 2, 3)]
    assert json.loads(epochs[0].box) == {"x1": 0.25, "y1": 0.25, "x2": 0.5, "y2": 0.5}
    assert verdicts == [("reviewer", "agree", None), ("reviewer", "disagree", "see the prior")]
    for view in ("qa_trails", "qa_epochs", "qa_verdicts", "qa_events"):
        with pytest.raises(DBAPIError, match="view"), begin_write_transaction(engine) as connection:
            connection.execute(text(f"DELETE FROM {view}"))
