"""The node's processes, arrivals, images, jobs and deliveries."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def texts(*names: str, index: bool = False) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False, index=index) for name in names]


def times(*names: str, index: bool = False) -> list[sa.Column[float]]:
    return [sa.Column(name, sa.Double, nullable=False, index=index) for name in names]


def upgrade() -> None:
    op.create_table(
        "node_processes",
        sa.Column("id", sa.Text, primary_key=True),
        *texts("role"),
        *times("seen_at"),
        sa.Column("stuck_on", sa.Text),
    )
    op.create_table(
        "node_arrivals",
        sa.Column("id", sa.Text, primary_key=True),
        *texts("study", "study_uid", index=True),
        *texts("patient_id", "accession_number", "via", "sender", "address", "process", "state"),
        *times("started_at", "changed_at"),
        sa.Index("ix_node_arrivals_state", "state", "changed_at"),
    )
    op.create_table(
        "node_images",
        sa.Column("uid", sa.Text, primary_key=True),
        sa.Column("study", sa.Text, primary_key=True, index=True),
        sa.Column("pixels", sa.Text, primary_key=True),
        *texts("study_uid", "arrival", "file"),
        sa.Column("apart", sa.Boolean, nullable=False),
        sa.Column("job", sa.Text, index=True),
    )
    op.create_table(
        "node_jobs",
        sa.Column("id", sa.Text, primary_key=True),
        *texts("study", index=True),
        *texts("arrival", "state"),
        sa.Column("apart", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("workflow", sa.Text),
        *texts("reason"),
        *times("created_at", index=True),
        sa.Column("report_uid", sa.Text, index=True),
        *(sa.Column(name, sa.JSON) for name in ("plan", "files", "seconds")),
        sa.Index("ix_node_jobs_state", "state", "created_at"),
        sa.Index("ix_node_jobs_workflow", "state", "workflow"),
    )
    op.create_table(
        "node_deliveries",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *texts("job", index=True),
        *texts("destination"),
        *texts("report_uid", index=True),
        sa.Column("file", sa.JSON, nullable=False),
        *texts("state"),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("process", sa.Text),
        *texts("reason"),
        *times("created_at", "due_at"),
        sa.Index("ix_node_deliveries_state", "state", "destination", "due_at"),
    )
    op.create_table("node_follow_ups", sa.Column("position", sa.BigInteger, primary_key=True, autoincrement=False))
