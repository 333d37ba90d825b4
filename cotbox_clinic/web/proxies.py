"""Serving behind a reverse proxy that terminates TLS."""

from ipaddress import ip_address, ip_network

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from cotbox_clinic.config import Review


class TrustedProxyMiddleware:
    """Apply `X-Forwarded-For` for the peers in `review.trusted_proxies`, and refuse unencrypted remote clients."""

    def __init__(self, app: ASGIApp, settings: Review) -> None:
        self.app = app
        self.networks = [ip_network(str(proxy)) for proxy in settings.trusted_proxies]
        self.proxied_app: ASGIApp = ProxyHeadersMiddleware(app, [str(network) for network in self.networks])  # type: ignore[arg-type,assignment]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and self.networks:
            client_address = ip_address(scope["client"][0])
            if any(client_address in network for network in self.networks):
                scope["scheme"] = Headers(scope=scope).get("x-forwarded-proto", "https").split(",")[0].strip().lower()
                app, is_protected = self.proxied_app, scope["scheme"] == "https"
            else:
                is_protected = scope["scheme"] == "https" or client_address.is_loopback
            if not is_protected:
                app = PlainTextResponse("Use HTTPS, through a proxy that review.trusted_proxies names.", 403)
        await app(scope, receive, send)
