"""The account and session tables. Times are Unix timestamps."""

from sqlalchemy import Boolean, Column, Double, ForeignKey, Integer, Table, Text

from cotbox_clinic.database import metadata

accounts = Table(
    "review_accounts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("full_name", Text, nullable=False),
    Column("verifier", Boolean, nullable=False),
    Column("password_hash", Text, nullable=False),
    Column("failures", Integer, nullable=False),  # Consecutive failed sign-in attempts.
    Column("failed_at", Double, nullable=False),
)

sessions = Table(
    "review_sessions",
    metadata,
    Column("token_sha256", Text, primary_key=True),
    Column("name", Text, ForeignKey(accounts.c.name, ondelete="CASCADE"), nullable=False),
    Column("expires_at", Double, nullable=False),
)
