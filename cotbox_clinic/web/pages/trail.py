"""The trail page: image, details, verdict form, and report verification."""

import base64
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response
from fastapi.responses import RedirectResponse

from cotbox_clinic.audit import formatting
from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.images import load_image_png
from cotbox_clinic.audit.query.search import list_trail_events, resolve_trail
from cotbox_clinic.audit.verdicts import find_verdict, get_model_answer
from cotbox_clinic.database import begin_read_snapshot, begin_write_transaction
from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.errors import ClinicError, ConflictError
from cotbox_clinic.web.dependencies import RequestContext, SubmittedDraft, get_http_status
from cotbox_clinic.web.pages.worklist import Worklist
from cotbox_clinic.web.review.deliveries import load_delivery_states
from cotbox_clinic.web.review.drafts import REPORT_FIELDS, Draft, select_fields
from cotbox_clinic.web.review.finding_choices import find_finding_question
from cotbox_clinic.web.review.report_preview import ReportPreview, build_preview
from cotbox_clinic.web.review.verdict_form import (
    VerdictConflictError,
    build_form_values,
    find_edits,
    is_stale,
    save_verdict,
)
from cotbox_clinic.web.review.verification import ReportAction, issue_follow_up_report, load_review_state

router = APIRouter(prefix="/trails/{trail_id}")


@router.get("")
def show_trail(context: RequestContext, trail_id: str) -> Response:
    draft_trail_id, draft = context.app_state.pending_drafts.pop(context.token, (None, {}))
    return _render_page(context, trail_id, draft if draft_trail_id == trail_id else {})


@router.post("/draft")
def restore_draft(draft: SubmittedDraft, context: RequestContext, trail_id: str) -> Response:
    """Show the page again with the submitted input. A tab posts here when another tab signs out."""
    return _redirect_to_trail(context, trail_id, draft)


@router.post("/verdict")
def submit_verdict(
    draft: SubmittedDraft,
    context: RequestContext,
    trail_id: str,
    verdict: Annotated[Literal["agree", "disagree"], Form()],
) -> Response:
    try:
        with begin_write_transaction(context.app_state.engine) as connection:
            save_verdict(connection, resolve_trail(connection, trail_id), context.account.name, verdict, draft)
    except ClinicError as error:
        return _render_page(context, trail_id, draft, error)
    return _redirect_to_trail(context, trail_id, select_fields(draft, REPORT_FIELDS))


@router.post("/report")
def issue_report(
    draft: SubmittedDraft,
    context: RequestContext,
    trail_id: str,
    action: Annotated[ReportAction, Form()],
    seen: Annotated[int, Form()],
) -> Response:
    app_state = context.app_state
    try:
        with begin_read_snapshot(app_state.engine) as connection:
            if action == "verified" and find_edits(connection, resolve_trail(connection, trail_id), draft):
                raise ConflictError("Nothing was sent: the verdict has unsaved changes. Save or discard them first.")
        organization = app_state.settings.organization or draft.get("organization", "")
        issue_follow_up_report(
            app_state.engine, trail_id, context.account, organization, action, seen, draft.get("reason", "").strip()
        )
    except ClinicError as error:
        return _render_page(context, trail_id, draft, error)
    return _redirect_to_trail(context, trail_id, draft | {"reason": ""} if action == "withdrawn" else draft)


def _redirect_to_trail(context: RequestContext, trail_id: str, unused_input: Draft) -> Response:
    context.app_state.pending_drafts[context.token] = trail_id, unused_input
    path = context.request.url.path.rpartition("/")[0]
    return RedirectResponse(f"{path}?{Worklist.from_query(context.request.query_params).to_query_string()}", 303)


def _render_page(context: RequestContext, trail_id: str, draft: Draft, error: ClinicError | None = None) -> Response:
    """Render the stored state, with the unsaved input of `draft` in the form."""
    with begin_read_snapshot(context.app_state.engine) as connection:
        trail = resolve_trail(connection, trail_id)
        png = load_image_png(connection, trail["trail_id"])
        stored = find_verdict(connection, trail["trail_id"])
        events = list_trail_events(connection, trail)
        report = trail["report"] and load_review_state(connection, trail)
        deliveries = load_delivery_states(connection, context.app_state.deliveries, report) if report else []
        edits = find_edits(connection, trail, draft)
    notices = []
    if "is_interrupted" in draft:
        notices.append(
            "Your earlier session had ended, so nothing was saved or sent. Check the form and submit it again."
        )
    has_conflict = "verdict_version" in draft and is_stale(draft, stored)
    if has_conflict and not isinstance(error, VerdictConflictError):
        notices.append("Another verdict was saved in the meantime. It is shown below the form.")
    return context.render_page(
        "trail.html",
        {},
        get_http_status(error) if error else 200,
        trail["trail_id"],
        trail=trail,
        model_answer=get_model_answer(trail),
        # Inlined, so that the image cannot be fetched without a page-view event.
        png=png and base64.b64encode(png).decode(),
        steps=_build_viewer_steps(trail),
        stored=stored,
        finding_question=find_finding_question(trail),
        has_conflict=has_conflict,
        report=report,
        preview=build_preview(report) if report else ReportPreview(),
        input_notes=_describe_input_check(trail),
        deliveries=deliveries,
        organization=context.app_state.settings.organization,
        form=build_form_values(trail, stored) | select_fields(draft, REPORT_FIELDS) | edits,
        has_edits=bool(edits),
        error_message=error and str(error),
        notice=" ".join(notices),
        query=Worklist.from_query(context.request.query_params).to_query_string(),
        sections=formatting.format_trail_sections(trail),
        epochs=[formatting.EPOCH_HEADINGS, *formatting.format_epoch_rows(trail)],
        events=formatting.format_event_rows(events),
    )


def _describe_input_check(trail: JsonObject) -> list[str]:
    """Return what the model's input check found and corrected."""
    check = InputCheck.model_validate((trail["examination"] or {}).get("input_check") or {})
    notes = {
        f"Input check: {(check.fault or '').replace('_', ' ')}.": check.fault,
        f"The model saw the image reoriented: {check.orientation.replace('_', ' ')}.": check.orientation != "identity",
        "The image is a negative. The model saw it inverted.": check.is_negative,
        "The image appears mirrored. Check the side marker before choosing a side.": not check.is_side_certain,
    }
    return [note for note, applies in notes.items() if applies]


def _build_viewer_steps(trail: JsonObject) -> list[JsonObject]:
    """Return the slider's steps: each epoch, then the result. Boxes are in stored pixels."""
    epochs = formatting.get_epochs(trail)
    steps = [
        {
            "title": f"Epoch {number} of {len(epochs)}",
            **{key: epoch[key] and formatting.to_pixel_corners(trail, epoch[key]) for key in ("box", "crop_box")},
            "answers": f"On the image: {epoch['teacher_on_image']} · On the crop: {epoch['teacher_on_crop'] or '-'}",
        }
        for number, epoch in enumerate(epochs, 1)
    ]
    unadapted = (trail["examination"] or {}).get("unadapted")
    answers = f"Before adaptation: {unadapted['answer']} · After: {get_model_answer(trail)}" if unadapted else ""
    return [*steps, {"title": "Result", "box": trail["box"], "crop_box": None, "answers": answers}]
