"""The hash chain, the trails, and their erasable identifiers and views."""

import sqlalchemy as sa
from alembic import op

from cotbox_clinic.migrations.guards import append_only, on_sqlite, refuse

revision = "0001"
down_revision = None

POSITION = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def position() -> sa.Column[int]:
    return sa.Column("position", POSITION, primary_key=True, autoincrement=False)


def upgrade() -> None:
    head = op.create_table("audit_head", position(), sa.Column("hash", sa.Text, nullable=False))
    op.bulk_insert(head, [{"position": 0, "hash": "0" * 64}])
    refuse("audit_head_no_rewind", "UPDATE OF position", "audit_head", "NEW.position <> OLD.position + 1")
    refuse("audit_head_no_insert", "INSERT", "audit_head")
    refuse("audit_head_no_delete", "DELETE", "audit_head")
    if not on_sqlite():
        refuse("audit_head_no_truncate", "TRUNCATE", "audit_head")

    op.create_table(
        "audit_records",
        position(),
        sa.Column("previous_hash", sa.Text, nullable=False),
        sa.Column("recorded_at", KEY, nullable=False, index=True),
        sa.Column("kind", KEY, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("trail_id", KEY),
        sa.Column("report_uid", KEY, index=True),
        sa.Column("row_sha256", sa.Text),
        sa.Column("subject_sha256", sa.Text),
        sa.Column("view_sha256", KEY, index=True),
        sa.Column("hash", sa.Text, nullable=False),
        sa.Column("details", sa.Text, nullable=False),
        sa.Index("ix_audit_records_kind", "kind", "position"),
        sa.Index("ix_audit_records_trail_id", "trail_id", "kind", "position"),
    )
    append_only("audit_records", ["position"])

    trails = op.create_table(
        "audit_trails",
        position(),
        sa.Column("trail_id", KEY, nullable=False, unique=True),
        sa.Column("asked_at", KEY, nullable=False),
        sa.Column("report_uid", KEY, index=True),
        sa.Column("status", KEY, nullable=False),
        sa.Column("modality", KEY, nullable=False),
        sa.Column("sender", KEY, nullable=False),
        sa.Column("scanner", KEY, nullable=False),
        sa.Column("model", KEY, nullable=False),
        sa.Column("question_key", KEY, nullable=False),
        sa.Column("answer_key", KEY),
        sa.Column("confidence", sa.Double),
        sa.Column("certainty", sa.SmallInteger, nullable=False),
        sa.Column("answer_changed", sa.SmallInteger, nullable=False),
        sa.Column("views_disagreed", sa.SmallInteger, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
    )
    labels = ("status", "modality", "sender", "model", "question_key", "answer_key")
    for lead in (*labels, "answer_changed", "views_disagreed"):
        for order in (("asked_at",), ("certainty", "asked_at")):
            op.create_index(f"ix_audit_trails_{lead}_{order[0]}", "audit_trails", [lead, *order, "position"])
    op.create_index("ix_audit_trails_asked_at", "audit_trails", ["asked_at", "position", "certainty", "confidence"])
    op.create_index("ix_audit_trails_certainty", "audit_trails", ["certainty", "asked_at", "position", "confidence"])
    append_only("audit_trails", ["position", "trail_id"], update=f"UPDATE OF {', '.join(trails.columns.keys())}")

    op.create_table("audit_erasures", position(), sa.Column("purge_position", POSITION, nullable=False, index=True))
    append_only("audit_erasures", ["position"])

    keys = ("patient_key", "name_key", "other_name_key", "accession_key", "study_uid")
    op.create_table(
        "audit_subjects",
        position(),
        sa.Column("salt", sa.Text, nullable=False),
        *(sa.Column(name, KEY, index=True) for name in keys),
        sa.Column("identifiers", sa.Text, nullable=False),
    )
    not_purged = "NOT EXISTS (SELECT 1 FROM audit_erasures e WHERE e.position = {}.position)"
    append_only("audit_subjects", ["position"], delete_when=not_purged.format("OLD"))

    op.create_table(
        "audit_views",
        sa.Column("sha256", KEY, primary_key=True),
        sa.Column("salt", sa.Text, nullable=False),
        sa.Column("content_key", KEY, nullable=False, unique=True),
        sa.Column("png", sa.LargeBinary, nullable=False),
    )
    in_use = f"EXISTS (SELECT 1 FROM audit_records r WHERE r.view_sha256 = OLD.sha256 AND {not_purged.format('r')})"
    append_only("audit_views", ["sha256", "content_key"], delete_when=in_use)
