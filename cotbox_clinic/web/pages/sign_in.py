"""The pages for signing in and out."""

import json
import re
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from pydantic import TypeAdapter, ValidationError

from cotbox_clinic.web.auth import sessions
from cotbox_clinic.web.auth.accounts import list_accounts
from cotbox_clinic.web.dependencies import (
    SESSION_COOKIE,
    FormField,
    SignInRequiredError,
    get_app_state,
    get_session_token,
    render_template,
    verify_origin,
)
from cotbox_clinic.web.review.drafts import Draft, parse_draft

router = APIRouter()

RETURN_URL = re.compile(r"/(stats|trails/(?P<trail_id>[\w-]+))?(\?[!-~]*)?", re.ASCII)


@router.get("/sign-in")
def show_sign_in_form(request: Request, then: str = "/", signed_out: bool = False) -> Response:
    is_signed_out = signed_out and not sessions.find_session_account(
        get_app_state(request).engine, get_session_token(request)
    )
    return _render_form(request, then, {}, is_signed_out=is_signed_out)


@router.post("/sign-in", dependencies=[Depends(verify_origin)])
def sign_in(
    request: Request, name: FormField = "", password: FormField = "", then: FormField = "/", draft: FormField = "{}"
) -> Response:
    try:
        fields = parse_draft(TypeAdapter(Draft).validate_json(draft))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    engine = get_app_state(request).engine
    token = sessions.sign_in(engine, name, password, request.client.host if request.client else "")
    if not token:
        return _render_form(request, then, fields, name, is_refused=True)
    # The new cookie replaces the previous one, whose session could otherwise never be signed out.
    sessions.sign_out(engine, get_session_token(request))
    return _set_session_cookie(_redirect_with_draft(request, token, then, fields), request, token)


@router.post("/sign-out", dependencies=[Depends(verify_origin)])
def sign_out(request: Request) -> Response:
    app_state, token = get_app_state(request), get_session_token(request)
    sessions.sign_out(app_state.engine, token)
    app_state.pending_drafts.pop(token, None)
    # Changing the cookie also evicts this site's `no-store` pages from Chromium's back/forward cache.
    return _set_session_cookie(RedirectResponse("/sign-in?signed_out=1", 303), request, sessions.generate_token())


def require_sign_in(request: Request, error: SignInRequiredError) -> Response:
    """Redirect through sign-in to the requested page. Submitted input is restored, and its action is not run."""
    path = request.url.path if request.method == "GET" else request.url.path.rpartition("/")[0]
    return_url, token = f"{path}?{request.url.query}".rstrip("?"), get_session_token(request)
    if sessions.find_session_account(get_app_state(request).engine, token):
        return _redirect_with_draft(request, token, return_url, error.draft)
    if error.draft:
        return _render_form(request, return_url, error.draft)
    return RedirectResponse(f"/sign-in?{urlencode({'then': return_url})}", 303)


def _redirect_with_draft(request: Request, token: str, return_url: str, draft: Draft) -> Response:
    match = RETURN_URL.fullmatch(return_url)
    if match and match["trail_id"] and draft:
        get_app_state(request).pending_drafts[token] = match["trail_id"], draft | {"is_interrupted": "true"}
    return RedirectResponse(return_url if match else "/", 303)


def _render_form(
    request: Request,
    return_url: str,
    draft: Draft,
    name: str = "",
    is_refused: bool = False,
    is_signed_out: bool = False,
) -> Response:
    # Before sign-in, the cookie holds a token without a session, from which the CSRF token is derived.
    token = get_session_token(request) or sessions.generate_token()
    response = render_template(
        "sign_in.html",
        403 if is_refused else 200,
        csrf=sessions.compute_csrf_token(token),
        then=return_url,
        name=name,
        is_refused=is_refused,
        has_accounts=bool(list_accounts(get_app_state(request).engine)),
        draft=json.dumps(draft, ensure_ascii=False) if draft else None,
        is_signed_out=is_signed_out,
    )
    return _set_session_cookie(response, request, token)


def _set_session_cookie(response: Response, request: Request, token: str) -> Response:
    response.set_cookie(SESSION_COOKIE, token, httponly=True, samesite="lax", secure=request.url.scheme == "https")
    return response
