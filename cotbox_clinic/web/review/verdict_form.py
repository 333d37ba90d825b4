"""Conversion between the verdict form and stored verdicts, with optimistic concurrency control."""

import re
from dataclasses import replace
from typing import Any, Literal, get_args

from sqlalchemy import Connection

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.verdicts import Presence, Side, StoredVerdict, Verdict, find_verdict, record_verdict
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.errors import ConflictError, UsageError
from cotbox_clinic.reports.statement import infer_presence
from cotbox_clinic.web.review.drafts import VERDICT_FIELDS, Draft, select_fields
from cotbox_clinic.web.review.finding_choices import complete_verdict, find_finding_question


class VerdictConflictError(ConflictError):
    """Saving the verdict would replace one that its page did not show."""


def build_form_values(trail: JsonObject, stored: StoredVerdict | None) -> Draft:
    """A new verdict starts from the stored one's corrections, so that changing one does not drop the others."""
    values = dict.fromkeys(VERDICT_FIELDS, "")
    if not stored:
        return values
    verdict, question = stored.verdict, find_finding_question(trail)
    box = " ".join(map(str, verdict.box.corners if verdict.box else ()))
    answer, presence, report_comment = verdict.answer, verdict.presence, verdict.report_comment
    if question and question.is_closed:
        # The form has no answer field. A verdict without `presence` may have free text, which moves to the comment.
        presence = presence or (infer_presence(trail["question"], answer) if answer else None)
        answer, report_comment = None, report_comment if presence else report_comment or answer
    elif question and answer == question.format_answer(presence, verdict.side):
        answer = None  # It was derived, and must follow the next choice.
    fields = {
        "answer": answer,
        "box": box,
        "presence": presence,
        "side": verdict.side,
        "report_comment": report_comment,
    }
    return values | {name: value for name, value in fields.items() if value}


def find_edits(connection: Connection, trail: JsonObject, draft: Draft) -> Draft:
    """Return all verdict fields of `draft` if any differs from what its page was rendered with, else none."""
    rendered = build_form_values(trail, find_verdict(connection, trail["trail_id"], _get_version(draft)))
    fields = select_fields(draft, VERDICT_FIELDS)
    return fields if any(value.split() != rendered[name].split() for name, value in fields.items()) else {}


def is_stale(draft: Draft, stored: StoredVerdict | None) -> bool:
    """Whether `stored` was recorded after the page of `draft` was rendered."""
    return stored is not None and stored.position != _get_version(draft)


def save_verdict(
    connection: Connection, trail: JsonObject, reviewer: str, choice: Literal["agree", "disagree"], draft: Draft
) -> None:
    """Record the verdict in a write transaction. Raise `VerdictConflictError` if the draft is stale."""
    verdict, comment = _parse_verdict(trail, choice, draft), draft.get("comment", "").strip()
    stored = find_verdict(connection, trail["trail_id"])
    if stored and is_stale(draft, stored):
        if (stored.reviewer, stored.verdict, stored.comment) == (reviewer, verdict, comment):
            return  # The same request was sent twice.
        raise VerdictConflictError(
            f"Your verdict was not saved: {stored.reviewer} gave one while this page was open. "
            "Read it below the form, and submit yours again to replace it."
        )
    record_verdict(connection, trail, reviewer, verdict, comment)


def _get_version(draft: Draft) -> int:
    """Return the chain position of the verdict that the page showed, or 0 if it showed none."""
    text = draft.get("verdict_version", "")
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else 0


def _parse_verdict(trail: JsonObject, choice: Literal["agree", "disagree"], draft: Draft) -> Verdict:
    verdict = Verdict(choice, draft.get("answer", "").strip() or None, _parse_box(draft.get("box", "")))
    if not (question := find_finding_question(trail)):
        return verdict
    verdict = replace(
        verdict,
        presence=_parse_option(draft, "presence", get_args(Presence)),
        side=_parse_option(draft, "side", get_args(Side)),
        report_comment=draft.get("report_comment", "").strip() or None,
    )
    return complete_verdict(trail, question, verdict)


def _parse_option(draft: Draft, name: str, options: tuple[Any, ...]) -> Any:
    if (value := draft.get(name)) and value not in options:
        raise UsageError(f"The field {name} must be one of: {', '.join(options)}.")
    return value or None


def _parse_box(text: str) -> PixelBox | None:
    if not text.strip():
        return None
    try:
        x1, y1, x2, y2 = map(int, re.split(r"[\s,;]+", text.strip(" []()")))
        return PixelBox(x1, y1, x2, y2)
    except ValueError:
        raise UsageError("A box is four whole numbers: left, top, right and bottom, in stored pixels.") from None
