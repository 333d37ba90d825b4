"""Corrected, reassigned and rejected instances, incomplete transfers, and what each report examined."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("node_arrivals", sa.Column("interruption", sa.JSON))
    op.add_column("node_arrivals", sa.Column("ignores_dates", sa.Boolean, nullable=False, server_default=sa.false()))
    op.execute(sa.text("UPDATE node_arrivals SET ignores_dates = :flag WHERE via = 'fetch'").bindparams(flag=True))

    op.add_column("node_images", sa.Column("received_at", sa.Double, nullable=False, server_default="0"))
    for name in ("header_digest", "first_sender", "exclusion"):
        op.add_column("node_images", sa.Column(name, sa.Text))

    op.add_column("node_jobs", sa.Column("examined", sa.JSON))
    for name in ("incomplete_reason", "reviewed_report_uid", "retraction_uid"):
        op.add_column("node_jobs", sa.Column(name, sa.Text))

    op.create_table(
        "node_rejections",
        sa.Column("arrival", sa.Text, sa.ForeignKey("node_arrivals.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("uid", sa.Text, primary_key=True),
        sa.Column("reason", sa.Text, nullable=False),
    )
    op.create_table(
        "node_retrievals",
        sa.Column("process", sa.Text, primary_key=True),
        sa.Column("study_uid", sa.Text, primary_key=True),
    )
