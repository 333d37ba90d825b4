"""Verdicts, reviewers' accounts, and the views for people who write SQL."""

import sqlalchemy as sa
from alembic import op

from cotbox_clinic.migrations.guards import on_sqlite, refuse

revision = "0003"
down_revision = "0002"

KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("audit_trails", sa.Column("verdict", KEY, nullable=False, server_default="none"))
    for order in (("asked_at",), ("certainty", "asked_at")):
        op.create_index(f"ix_audit_trails_verdict_{order[0]}", "audit_trails", ["verdict", *order, "position"])
    chained = f"NEW.verdict <> COALESCE({newest_verdict('NEW', 'verdict')}, 'none')"
    refuse("audit_trails_no_unchained_verdict", "UPDATE OF verdict", "audit_trails", chained)

    op.create_table(
        "review_accounts",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("full_name", sa.Text, nullable=False),
        sa.Column("verifier", sa.Boolean, nullable=False),
        sa.Column("password_hash", sa.Text, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("failed_at", sa.Double, nullable=False),
    )
    op.create_table(
        "review_sessions",
        sa.Column("token_sha256", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, sa.ForeignKey("review_accounts.name", ondelete="CASCADE"), nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    for name, query in views().items():
        op.execute(f"CREATE VIEW {name} AS {query}")


def views() -> dict[str, str]:
    subject = "LEFT JOIN audit_subjects s ON s.position = r.position"
    identifiers = ("patient_id", "patient_name", "accession_number", "study_date", "study_instance_uid")
    number = "CAST({} AS DOUBLE PRECISION)".format
    epochs, epoch = (
        ("json_each(r.details, '$.examination.epochs') e", "e.key + 1")
        if on_sqlite()
        else (
            f"json_array_elements({document('r.details')} #> '{{examination,epochs}}') WITH ORDINALITY e",
            "ordinality",
        )
    )
    return {
        "qa_trails": f"""
            SELECT t.trail_id, t.asked_at, {fields("s.identifiers", *identifiers, "sop_instance_uid")}, t.report_uid,
                t.modality, t.scanner, t.sender, t.model, {fields("r.details", "question")}, t.status,
                {fields("r.details", "reason", "answer", "examination.raw_answer", "box")}, t.confidence,
                t.answer_changed, t.views_disagreed, t.seconds, NULLIF(t.verdict, 'none') AS verdict,
                {newest_verdict("t", "answer")} AS corrected_answer, {newest_verdict("t", "box")} AS corrected_box,
                CASE WHEN s.position IS NULL THEN 1 ELSE 0 END AS purged
            FROM audit_trails t JOIN audit_records r ON r.position = t.position {subject}""",
        "qa_epochs": f"""
            SELECT r.trail_id, {epoch} AS epoch,
                {fields("e.value", "box", "crop_box", "teacher_on_image", "teacher_on_crop")},
                {number(field("e.value", "box_loss"))} AS box_loss,
                {number(field("e.value", "answer_loss"))} AS answer_loss
            FROM audit_records r, {epochs} WHERE r.kind = 'trail'""",
        "qa_verdicts": f"""
            SELECT r.position, r.trail_id, r.recorded_at, r.actor AS reviewer,
                {fields("r.details", "verdict", "answer", "box")}, {fields("s.identifiers", "comment")}
            FROM audit_records r {subject} WHERE r.kind = 'verdict'""",
        "qa_events": f"""
            SELECT r.position, r.recorded_at, r.kind, r.actor, r.trail_id, r.report_uid, r.details,
                s.identifiers AS erasable_details
            FROM audit_records r {subject} WHERE r.kind NOT IN ('trail', 'pseudonym_key')""",
    }


def newest_verdict(trail: str, key: str) -> str:
    where = f"v.trail_id = {trail}.trail_id AND v.kind = 'verdict'"
    return f"(SELECT {field('v.details', key)} FROM audit_records v WHERE {where} ORDER BY v.position DESC LIMIT 1)"


def fields(column: str, *paths: str) -> str:
    return ", ".join(f"{field(column, path)} AS {path.rpartition('.')[2]}" for path in paths)


def field(column: str, path: str) -> str:
    if on_sqlite():
        return f"json_extract({column}, '$.{path}')"
    return f"({document(column)} #>> '{{{path.replace('.', ',')}}}')"


def document(column: str) -> str:
    """PostgreSQL reads nothing from JSON that has a NUL anywhere, and one such header would break the whole view."""
    return rf"CAST(replace(CAST({column} AS text), '\u0000', '\ufffd') AS json)"
