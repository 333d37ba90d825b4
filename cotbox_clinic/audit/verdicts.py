"""Reviewers' verdicts. Each is an audit event, and the latest one for a trail applies."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, ScalarSelect, func, select

from cotbox_clinic.audit.chain.append import JsonObject, append_event
from cotbox_clinic.audit.normalization import normalize_phrase
from cotbox_clinic.audit.query.search import iter_events
from cotbox_clinic.audit.tables import records, trails
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.errors import ConflictError, UsageError

MAX_TEXT_LENGTH = 1000

Presence = Literal["present", "absent", "indeterminate"]
Side = Literal["left", "right", "bilateral"]


@dataclass(frozen=True)
class Verdict:
    """A verdict on the model's answer, even a withheld one. `answer` and `box` (stored pixels) are corrections."""

    verdict: Literal["agree", "disagree"]
    answer: str | None = None
    box: PixelBox | None = None
    presence: Presence | None = None  # Of the catalogued finding that the question names.
    side: Side | None = None  # The patient's side on which it is present.
    report_comment: str | None = None  # Goes into the verified report. A purge erases it.

    def get_final_answer(self, trail: JsonObject) -> str | None:
        """Return None if the reviewer disagreed without a correction, or agreed where the model gave no answer."""
        return get_model_answer(trail) if self.verdict == "agree" else self.answer

    def to_event_details(self) -> JsonObject:
        """Return the details of the verdict's event, which are never erased."""
        coded = {"presence": self.presence, "side": self.side} if self.presence else {}
        return {"verdict": self.verdict, "answer": self.answer, "box": self.box and self.box.corners, **coded}


@dataclass(frozen=True)
class StoredVerdict:
    """A verdict event. `comment` is the internal note, which no report contains."""

    verdict: Verdict
    comment: str
    reviewer: str
    recorded_at: str
    position: int


def get_model_answer(trail: JsonObject) -> str | None:
    answer: str | None = trail["answer"] or (trail["examination"] or {}).get("raw_answer")
    return answer


def record_verdict(
    connection: Connection, trail: JsonObject, reviewer: str, verdict: Verdict, comment: str = ""
) -> None:
    """Append a verdict event. Raise ConflictError for a failed or purged trail, and UsageError for bad input."""
    if trail["status"] == "failed" or trail["purged"]:
        raise ConflictError("This trail failed or was purged, so there is nothing to review.")
    if max(len(verdict.answer or ""), len(verdict.report_comment or ""), len(comment)) > MAX_TEXT_LENGTH:
        raise UsageError(f"An answer or a comment may have at most {MAX_TEXT_LENGTH} characters.")
    if verdict.answer is not None:
        is_unchanged = normalize_phrase(verdict.answer) == normalize_phrase(get_model_answer(trail) or "")
        if verdict.verdict == "agree" or is_unchanged:
            raise UsageError("To correct the answer, disagree and give one that differs from the model's.")
    image, box = trail["image"], verdict.box
    if box and not (image and box.x2 <= image["columns"] and box.y2 <= image["rows"]):
        raise UsageError(f"The box {list(box.corners)} does not lie within the image.")
    private = {key: text for key, text in (("comment", comment), ("report_comment", verdict.report_comment)) if text}
    append_event(
        connection, "verdict", verdict.to_event_details(), actor=reviewer, trail_id=trail["trail_id"], private=private
    )
    connection.execute(trails.update().where(trails.c.trail_id == trail["trail_id"]).values(verdict=verdict.verdict))


def find_verdict(connection: Connection, trail_id: str, max_position: int | None = None) -> StoredVerdict | None:
    """Return the trail's newest verdict, or the one that was newest at chain position `max_position`."""
    positions = select(func.max(records.c.position)).where(records.c.trail_id == trail_id, records.c.kind == "verdict")
    if max_position is not None:
        positions = positions.where(records.c.position <= max_position)
    if (position := connection.scalar(positions)) is None:
        return None
    (event,) = iter_events(connection, records.c.position == position)
    details, private = event["details"], event["private"]
    verdict = Verdict(
        details["verdict"],
        details["answer"],
        details["box"] and PixelBox(*details["box"]),
        details.get("presence"),
        details.get("side"),
        private.get("report_comment"),
    )
    return StoredVerdict(verdict, private.get("comment", ""), event["actor"], event["recorded_at"], position)


def find_latest_verdict(connection: Connection, trail: JsonObject) -> Verdict | None:
    stored = find_verdict(connection, trail["trail_id"]) if trail["verdict"] else None
    return stored.verdict if stored else None


def select_latest_verdict_details(trail_id: ColumnElement[Any] | str) -> ScalarSelect[Any]:
    verdicts = select(records.c.details).where(records.c.trail_id == trail_id, records.c.kind == "verdict")
    return verdicts.order_by(records.c.position.desc()).limit(1).scalar_subquery()
