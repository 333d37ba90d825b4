"""TLS-terminating proxies. Remote peers are simulated in the ASGI scope; sockets bind to loopback only."""

import http.client
import re
import socket
from contextlib import closing
from urllib.parse import urlencode

import pytest

from cotbox_clinic.audit.query.search import iter_events
from cotbox_clinic.audit.tables import records
from cotbox_clinic.config import Review
from cotbox_clinic.node.tables import deliveries
from cotbox_clinic.web.app import MAX_BODY_BYTES, create_app
from cotbox_clinic.web.auth import sessions
from cotbox_clinic.web.auth.accounts import add_account, build_account
from cotbox_clinic.web.dependencies import SESSION_COOKIE, AppState
from tests.support.node_harness import NodeHarness, wait_until
from tests.web.conftest import PASSWORD, WebClient


def get_sign_in_addresses(engine):
    with engine.connect() as connection:
        return [event["details"]["address"] for event in iter_events(connection, records.c.kind == "sign_in")]


def test_non_loopback_host_needs_a_certificate_or_a_trusted_proxy(make_client, cli, home, monkeypatch):
    def refuse_to_bind(address, **_):
        raise OSError(f"bind to {address[0]} was attempted")

    make_client("ann")
    monkeypatch.setattr(socket, "create_server", refuse_to_bind)
    result = cli("review", "--host", "0.0.0.0")
    assert result.status == 2 and "review.trusted_proxies" in result.err and "attempted" not in result.err
    (home / "config.toml").write_text('[review]\ntrusted_proxies = ["192.0.2.0/28"]\n')
    assert "bind to 0.0.0.0 was attempted" in cli("review", "--host", "0.0.0.0").err


def test_plain_http_is_served_only_to_the_proxy_and_to_loopback(engine):
    app = create_app(AppState(engine, Review(trusted_proxies=["192.0.2.0/28"]), deliveries))
    for peer, scheme, forwarded_scheme, expected_status in (
        ("192.0.2.1", "http", None, 200),
        ("192.0.2.1", "http", "https", 200),
        ("192.0.2.1", "http", "http", 403),
        ("192.0.2.99", "http", "https", 403),
        ("192.0.2.99", "https", None, 200),
        ("127.0.0.1", "http", None, 200),
    ):
        headers = {"X-Forwarded-For": "192.0.2.1"} | (
            {"X-Forwarded-Proto": forwarded_scheme} if forwarded_scheme else {}
        )
        client = WebClient(app, f"{scheme}://testserver", client=(peer, 1234), headers=headers)
        assert client.get("/sign-in").status_code == expected_status, (peer, scheme, forwarded_scheme)


@pytest.mark.parametrize(("proxies", "expected_address"), [([], "127.0.0.1"), (["127.0.0.1"], "192.0.2.7")])
def test_forwarded_address_and_chunked_post_over_a_real_socket(home, proxies, expected_address):
    def post_chunked(**extra_fields):
        body = urlencode({"csrf": sessions.compute_csrf_token("t"), "name": "ann", "password": PASSWORD} | extra_fields)
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Cookie": f"{SESSION_COOKIE}=t",
            "X-Forwarded-For": "192.0.2.200, 192.0.2.7",  # The client supplied the first, and the proxy the second.
        }
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/sign-in", iter([body[:20].encode(), body[20:].encode()]), headers)
            return connection.getresponse()

    with NodeHarness(home, review={"port": 0, "trusted_proxies": proxies}) as site:
        add_account(site.engine, build_account("ann", None, False), PASSWORD, "test")
        site.start("review")
        port = int(wait_until(lambda: re.search(r"pages are at \S+:(\d+)/", site.log))[1])
        response = post_chunked()
        assert response.status == 303 and ("Secure" in response.headers["set-cookie"]) == bool(proxies)
        assert post_chunked(padding="x" * MAX_BODY_BYTES).status == 413
        assert get_sign_in_addresses(site.engine) == [expected_address]
        assert "Traceback" not in site.log
