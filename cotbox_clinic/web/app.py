"""The FastAPI application, its error pages, and the server that runs it."""

import ipaddress
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from cotbox_clinic.database import convert_database_error
from cotbox_clinic.errors import ClinicError, InvalidInputError, TransientError, UsageError
from cotbox_clinic.web.auth.accounts import list_accounts
from cotbox_clinic.web.dependencies import (
    AppState,
    SignInRequiredError,
    get_app_state,
    get_http_status,
    render_template,
)
from cotbox_clinic.web.pages import sign_in, statistics, trail, worklist
from cotbox_clinic.web.proxies import TrustedProxyMiddleware

MAX_BODY_BYTES = 1 << 16
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; form-action 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_app(app_state: AppState) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.app_state = app_state
    for pages in (sign_in, worklist, trail, statistics):
        app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(TrustedProxyMiddleware, settings=app_state.settings)
    app.middleware("http")(_add_security_headers)
    app.exception_handler(SignInRequiredError)(sign_in.require_sign_in)
    for error_type in (HTTPException, RequestValidationError, ClinicError, DBAPIError, OSError):
        app.exception_handler(error_type)(_render_error_page)
    return app


def run_web_server(app_state: AppState) -> None:
    settings = app_state.settings
    # No access log: a search URL can contain a patient's name.
    config = uvicorn.Config(
        create_app(app_state),
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,  # uvicorn would trust any local process; see `TrustedProxyMiddleware`.
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.key,
    )
    if settings.key and not settings.certificate:
        raise UsageError("[review] has a `key` and no `certificate`. Give both, or neither.")
    try:
        config.load()
    except OSError as error:
        raise InvalidInputError(f"Cannot use the certificate {settings.certificate} and its key: {error}") from None
    with _open_server_socket(app_state) as listener:
        host, port = f"[{settings.host}]" if ":" in settings.host else settings.host, listener.getsockname()[1]
        print(f"The review pages are at {'https' if settings.certificate else 'http'}://{host}:{port}/", flush=True)
        uvicorn.Server(config).run([listener])


def _open_server_socket(app_state: AppState) -> socket.socket:
    """Raise UsageError for a non-loopback host unless accounts exist and TLS or a trusted proxy is configured."""
    host, port = app_state.settings.host, app_state.settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family)[0][4][0]
        if not ipaddress.ip_address(address).is_loopback:
            if not list_accounts(app_state.engine):
                raise UsageError("Serving beyond this machine needs accounts. `cotbox-clinic users add NAME` adds one.")
            if not (app_state.settings.certificate or app_state.settings.trusted_proxies):
                raise UsageError(
                    f"Serving on {host} without TLS would expose passwords and images. Set review.certificate and "
                    "review.key, or name the TLS-terminating proxy in review.trusted_proxies."
                )
        return socket.create_server((address, port), family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ClinicError(f"Cannot serve on {host}, port {port}: {cause}. Choose another --host or --port.") from None


async def _add_security_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(SECURITY_HEADERS)
    return response


def _render_error_page(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case ClinicError() if not isinstance(error, TransientError):
            status, message = get_http_status(error), str(error)
        case RequestValidationError():
            status, message = 400, "The form was incomplete. Go back, reload and try again."
        case _:
            engine = get_app_state(request).engine
            cause = convert_database_error(engine, error) if isinstance(error, DBAPIError) else error
            print(f"Error: {cause}", file=sys.stderr)
            status = 503
            message = (
                "The database or the disk is unavailable; the server's log says why. Reload to send the request again."
            )
    return render_template("error.html", status, error_message=message)
