"""Audit trail searches with typed results."""

from typing import Literal

from pydantic import AwareDatetime, Field
from sqlalchemy import Engine

from cotbox_clinic.audit.query.filters import Filters
from cotbox_clinic.audit.query.planner import SortOrder
from cotbox_clinic.audit.query.search import search_trails, summarize_trail
from cotbox_clinic.domain.trail import Result
from cotbox_clinic.errors import UsageError


class TrailSummary(Result):
    """The fields of `audit list --json`. The patient and study identifiers and `report` are None after a purge."""

    asked_at: AwareDatetime
    patient_id: str | None
    patient_name: str | None
    accession_number: str | None
    study_date: str | None = Field(description="As in the header: YYYYMMDD.")
    study_instance_uid: str | None
    report_uid: str | None = Field(description="The SOP Instance UID of the model's report.")
    modality: str | None
    scanner: str | None = Field(description="Manufacturer, model and station name.")
    sender: str = Field(description="The account that asked, or the AE title that sent the study.")
    raw_answer: str | None = Field(description="The model's output, even if it was withheld. Not for clinical use.")
    answer_changed: bool = Field(description="Adaptation changed the answer.")
    views_disagreed: bool = Field(description="The image and the crop gave different answers in some epoch.")
    verdict: Literal["agree", "disagree"] | None = Field(description="The latest verdict of a reviewer.")
    purged: bool


def list_trail_summaries(
    engine: Engine, filters: Filters, patient_id: str | None, order: SortOrder, limit: int | None
) -> list[TrailSummary]:
    """Return at most `limit` matches. Unlike the filter "patient", `patient_id` matches no name and no other case."""
    for name, value in {**filters, "patient_id": patient_id}.items():
        if value is not None and not value.strip():  # An empty filter would match every patient.
            raise UsageError(f"The filter {name} is empty. Pass a value, or None.")
    if limit is not None and limit < 0:
        raise UsageError(f"limit must be at least 0; got {limit}.")
    with engine.connect() as connection:
        if patient_id is None:
            trails = search_trails(connection, filters, order, limit)
        else:
            candidates = search_trails(connection, {"patient": patient_id, **filters}, order)
            trails = (each for each in candidates if each["subject"]["patient_id"].strip() == patient_id.strip())
        return [TrailSummary.model_validate(summarize_trail(trail)) for trail in list(trails)[:limit]]
