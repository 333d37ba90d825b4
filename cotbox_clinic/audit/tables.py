"""The audit tables. Times are UTC text and flags are integers, so that a hash covers exactly what is stored."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, SmallInteger, Table, Text

from cotbox_clinic.database import metadata

POSITION_TYPE = BigInteger().with_variant(Integer(), "sqlite")
# Compared byte by byte on both databases, so that a range is a prefix search.
KEY_TYPE = Text().with_variant(Text(collation="C"), "postgresql")


def _build_position_column() -> Column[int]:
    return Column("position", POSITION_TYPE, primary_key=True, autoincrement=False)


# One row with the latest position and hash. Writers lock it, and it reveals a truncated chain.
head = Table("audit_head", metadata, _build_position_column(), Column("hash", Text, nullable=False))

# The chain. Each record's hash covers its other columns, three of which are digests of rows in the tables below.
records = Table(
    "audit_records",
    metadata,
    _build_position_column(),
    Column("previous_hash", Text, nullable=False),
    Column("recorded_at", KEY_TYPE, nullable=False, index=True),
    Column("kind", KEY_TYPE, nullable=False),
    Column("actor", Text, nullable=False),
    Column("trail_id", KEY_TYPE),
    Column("report_uid", KEY_TYPE, index=True),
    Column("row_sha256", Text),
    Column("subject_sha256", Text),
    Column("view_sha256", KEY_TYPE, index=True),
    Column("hash", Text, nullable=False),
    Column("details", Text, nullable=False),
    Index("ix_audit_records_kind", "kind", "position"),
    Index("ix_audit_records_trail_id", "trail_id", "kind", "position"),
)

# The columns by which trails are filtered, sorted and counted.
trails = Table(
    "audit_trails",
    metadata,
    _build_position_column(),
    Column("trail_id", KEY_TYPE, nullable=False, unique=True),
    Column("asked_at", KEY_TYPE, nullable=False),
    Column("report_uid", KEY_TYPE, index=True),
    Column("status", KEY_TYPE, nullable=False),
    Column("modality", KEY_TYPE, nullable=False),
    Column("sender", KEY_TYPE, nullable=False),
    Column("scanner", KEY_TYPE, nullable=False),
    Column("model", KEY_TYPE, nullable=False),
    Column("question_key", KEY_TYPE, nullable=False),
    Column("answer_key", KEY_TYPE),
    Column("confidence", Double),
    Column("certainty", SmallInteger, nullable=False),
    Column("answer_changed", SmallInteger, nullable=False),
    Column("views_disagreed", SmallInteger, nullable=False),
    Column("seconds", Double, nullable=False),
    # The only mutable column: a copy of the latest verdict event, checked by a trigger and by verification.
    Column("verdict", KEY_TYPE, nullable=False, server_default="none"),
)

# Every filter has an index in each of the two orders, so that no first page has to sort.
_FILTER_COLUMNS = (
    "status",
    "modality",
    "sender",
    "model",
    "question_key",
    "answer_key",
    "answer_changed",
    "views_disagreed",
)
for _filter_column in (*_FILTER_COLUMNS, "verdict"):
    for _order in (("asked_at",), ("certainty", "asked_at")):
        Index(
            f"ix_audit_trails_{_filter_column}_{_order[0]}",
            *(trails.c[name] for name in (_filter_column, *_order, "position")),
        )
# Including `confidence` lets an index-only scan check a bound that falls within one percent step.
Index("ix_audit_trails_asked_at", trails.c.asked_at, trails.c.position, trails.c.certainty, trails.c.confidence)
Index("ix_audit_trails_certainty", trails.c.certainty, trails.c.asked_at, trails.c.position, trails.c.confidence)

# Identifiers, erased by a purge. The salt is erased too, so the remaining hash cannot confirm a guess.
subjects = Table(
    "audit_subjects",
    metadata,
    _build_position_column(),
    Column("salt", Text, nullable=False),
    Column("patient_key", KEY_TYPE, index=True),
    Column("name_key", KEY_TYPE, index=True),
    Column("other_name_key", KEY_TYPE, index=True),
    Column("accession_key", KEY_TYPE, index=True),
    Column("study_uid", KEY_TYPE, index=True),
    Column("identifiers", Text, nullable=False),
)

views = Table(
    "audit_views",
    metadata,
    Column("sha256", KEY_TYPE, primary_key=True),
    Column("salt", Text, nullable=False),
    Column("content_key", KEY_TYPE, nullable=False, unique=True),
    Column("png", LargeBinary, nullable=False),
)

# The purge that erased a record's subject and image. The purge event lists the same positions.
erasures = Table(
    "audit_erasures",
    metadata,
    _build_position_column(),
    Column("purge_position", POSITION_TYPE, nullable=False, index=True),
)
