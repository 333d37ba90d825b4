"""The node's working state. Times are Unix timestamps. Permanent records go to the audit chain."""

from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, Row, Table, Text, false

from cotbox_clinic.database import metadata
from cotbox_clinic.domain.trail import Subject

AnyRow = Row[*tuple[Any, ...]]


class ArrivalState(StrEnum):
    """The values of `arrivals.state`, in order. `jobs retry` returns a closed arrival to ENDED."""

    OPEN = "open"  # Receiving instances.
    ENDED = "ended"  # Sealed, and waiting for its study to be complete.
    CLOSED = "closed"  # Its instances are recorded in `images`.
    EXPIRED = "expired"  # Its directory is due for deletion.
    REMOVED = "removed"


class JobState(StrEnum):
    """The values of `jobs.state`. The transitions are in `node.jobs.repository`."""

    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "parked"  # Runs again only after `jobs retry`.
    CANCELLED = "cancelled"
    SKIPPED = "skipped"  # No rule matched, or no examined instance has changed.
    SUPERSEDED = "superseded"  # Instances were added, corrected or excluded before it finished.


class DeliveryState(StrEnum):
    """The values of `deliveries.state`."""

    WAITING = "waiting"
    DELIVERED = "delivered"
    FAILED = "parked"  # Sent again only after `jobs retry`.
    CANCELLED = "cancelled"
    AWAITING_REVIEW = "held"
    SUPPRESSED = "withheld"  # Replaced or cancelled while awaiting review, so it was never sent.
    REPLACED = "replaced"  # A later report was enqueued before this one was acknowledged.


UNCLOSED_STATES = (ArrivalState.OPEN, ArrivalState.ENDED)
SPOOLED_STATES = (ArrivalState.ENDED, ArrivalState.CLOSED)
ACTIVE_JOB_STATES = (JobState.QUEUED, JobState.RUNNING)
UNANSWERED_STATES = (*ACTIVE_JOB_STATES, JobState.FAILED)
UNDELIVERED_STATES = (DeliveryState.WAITING, DeliveryState.FAILED, DeliveryState.AWAITING_REVIEW)
RETRYABLE_DELIVERY_STATES = (DeliveryState.WAITING, DeliveryState.FAILED, DeliveryState.CANCELLED)

processes = Table(
    "node_processes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("role", Text, nullable=False),  # listener, worker or fetch
    Column("seen_at", Double, nullable=False),
    Column("stuck_on", Text),  # The id of a worker's stalled job.
)

# The instances of one study from one association, stored in one directory of the spool.
arrivals = Table(
    "node_arrivals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("study", Text, nullable=False, index=True),  # A hash of the Study Instance UID and the patient.
    Column("study_uid", Text, nullable=False, index=True),
    Column("patient_id", Text, nullable=False),
    Column("accession_number", Text, nullable=False),
    Column("via", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("address", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("changed_at", Double, nullable=False),
    Column("interruption", JSON(none_as_null=True)),  # Set while its transfer is not known to be complete.
    Column("ignores_dates", Boolean, nullable=False, server_default=false()),  # Fetched, or reassigned after a job.
    Index("ix_node_arrivals_state", "state", "changed_at"),
)


# The instances that IOCM rejection notes have named, including those that have not arrived yet.
rejections = Table(
    "node_rejections",
    metadata,
    Column("arrival", Text, ForeignKey("node_arrivals.id", ondelete="CASCADE"), primary_key=True),
    Column("uid", Text, primary_key=True),  # As in `images`.
    Column("reason", Text, nullable=False),
)

# The studies that a `fetch` process is retrieving at present.
retrievals = Table(
    "node_retrievals", metadata, Column("process", Text, primary_key=True), Column("study_uid", Text, primary_key=True)
)

# Each distinct instance. The row of one that had a job outlives its file, so a late duplicate is recognized.
images = Table(
    "node_images",
    metadata,
    Column("uid", Text, primary_key=True),  # A digest of the SOP Instance UID.
    Column("study", Text, primary_key=True, index=True),
    Column("pixels", Text, primary_key=True),  # A hash of the encoded pixel data.
    Column("study_uid", Text, nullable=False),
    Column("arrival", Text, nullable=False),
    Column("file", Text, nullable=False),
    Column("apart", Boolean, nullable=False),  # Its UIDs conflict with another instance's.
    Column("job", Text, index=True),  # The latest job that covers it.
    Column("received_at", Double, nullable=False, server_default="0"),  # Of its newest copy.
    Column("header_digest", Text),
    Column("first_sender", Text),  # Set if a later copy has replaced the first.
    Column("exclusion", Text),  # Why it is no longer part of this study: it was reassigned or rejected.
)


jobs = Table(
    "node_jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("study", Text, nullable=False, index=True),
    Column("arrival", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("apart", Boolean, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("workflow", Text),  # The id of the only DBOS workflow that may run it.
    Column("reason", Text, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("plan", JSON(none_as_null=True)),
    Column("report_uid", Text, index=True),
    Column("files", JSON(none_as_null=True)),  # The SR, then its companions.
    Column("seconds", JSON(none_as_null=True)),
    Column("examined", JSON(none_as_null=True)),  # `images.header_digest` by `images.uid`, once it is done.
    Column("incomplete_reason", Text),
    Column("reviewed_report_uid", Text),  # A reviewed report on its images, from before they were reassigned.
    Column("retraction_uid", Text),
    Index("ix_node_jobs_state", "state", "created_at"),
    Index("ix_node_jobs_workflow", "state", "workflow"),
)


deliveries = Table(
    "node_deliveries",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("job", Text, nullable=False, index=True),
    Column("destination", Text, nullable=False),
    Column("report_uid", Text, nullable=False, index=True),  # The SR, or the SR that a companion goes with.
    Column("file", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("process", Text),
    Column("reason", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("ix_node_deliveries_state", "state", "destination", "due_at"),
)


# The audit chain positions of the follow-up reports whose deliveries have been enqueued.
follow_ups = Table("node_follow_ups", metadata, Column("position", BigInteger, primary_key=True, autoincrement=False))


def get_arrival_subject(arrival: AnyRow) -> Subject:
    return Subject(
        patient_id=arrival.patient_id, accession_number=arrival.accession_number, study_instance_uid=arrival.study_uid
    )
