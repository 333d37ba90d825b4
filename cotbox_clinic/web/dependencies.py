"""FastAPI dependencies: application state, authentication, CSRF checks and template rendering."""

import hmac
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Form, HTTPException, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from sqlalchemy import Engine, Table

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.formatting import format_person_name
from cotbox_clinic.audit.query.dates import format_local_time
from cotbox_clinic.config import Review
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import ClinicError, ConflictError, NotFoundError, TransientError, UsageError
from cotbox_clinic.web.auth.accounts import Account
from cotbox_clinic.web.auth.sessions import compute_csrf_token, find_session_account
from cotbox_clinic.web.review.drafts import Draft, parse_draft

SESSION_COOKIE = "cotbox_session"
ERROR_STATUSES = {UsageError: 400, NotFoundError: 404, ConflictError: 409, TransientError: 503}

FormField = Annotated[str, Form()]

templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {"local_time": format_local_time, "person_name": format_person_name, "percent": "{:.0%}".format}


@dataclass(frozen=True)
class AppState:
    engine: Engine
    settings: Review
    deliveries: Table  # The node's outbox, which this package reads and may not import.
    # By session token: a trail id and its draft, held from a redirect until the request that follows it.
    pending_drafts: dict[str, tuple[str, Draft]] = field(default_factory=dict)


class SignInRequiredError(Exception):
    """The request has no valid session, or its form belongs to an earlier one. `draft` is the submitted input."""

    def __init__(self, draft: Draft | None = None) -> None:
        self.draft = draft or {}


def render_template(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(templates.get_template(template).render({"account": None} | values), status)


def get_http_status(error: ClinicError) -> int:
    return next((status for error_type, status in ERROR_STATUSES.items() if isinstance(error, error_type)), 500)


def get_app_state(request: Request) -> AppState:
    app_state: AppState = request.app.state.app_state
    return app_state


def get_session_token(request: Request) -> str:
    return request.cookies.get(SESSION_COOKIE, "")


def _is_current_form(request: Request, csrf: str) -> bool:
    token = get_session_token(request)
    return bool(token) and hmac.compare_digest(csrf.encode(), compute_csrf_token(token).encode())


def verify_origin(request: Request, csrf: FormField = "") -> None:
    """Accept a form of the current session, or one that the browser attributes to this origin (an older tab)."""
    if not (_is_current_form(request, csrf) or request.headers.get("sec-fetch-site") == "same-origin"):
        raise HTTPException(403, "This form is out of date, or came from another site. Go back, reload and try again.")


async def _read_draft(request: Request) -> Draft:
    return parse_draft(await request.form())


def _authorize_draft(request: Request, draft: Annotated[Draft, Depends(_read_draft)], csrf: FormField = "") -> Draft:
    """Accept a form only in the session that rendered it, since its page names the account that signs."""
    verify_origin(request, csrf)
    account = find_session_account(get_app_state(request).engine, get_session_token(request))
    if not (account and _is_current_form(request, csrf)):
        raise SignInRequiredError(draft)
    return draft


class _RequestContext:
    """Requires a valid session, so every route that depends on it is authenticated."""

    def __init__(self, request: Request) -> None:
        self.request, self.app_state = request, get_app_state(request)
        self.token = get_session_token(request)
        if not (account := find_session_account(self.app_state.engine, self.token)):
            raise SignInRequiredError
        self.account: Account = account

    def render_page(
        self, template: str, event_details: JsonObject, status: int = 200, trail_id: str | None = None, **values: object
    ) -> HTMLResponse:
        """Append a page-view event with `event_details`, then render. No page is served unless its event commits."""
        with begin_write_transaction(self.app_state.engine) as connection:
            details = {"page": template.removesuffix(".html"), **event_details}
            append_event(connection, "look", details, actor=self.account.name, trail_id=trail_id)
        return render_template(template, status, account=self.account, csrf=compute_csrf_token(self.token), **values)


RequestContext = Annotated[_RequestContext, Depends(_RequestContext)]
# Declare it before `RequestContext` in a route, so that an expired session raises an error with the draft.
SubmittedDraft = Annotated[Draft, Depends(_authorize_draft)]
