"""Accounts, sessions, CSRF protection and server start-up errors."""

import io
import json
import re
import socket
import ssl
import subprocess
import time
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import pytest

from cotbox_clinic.web.auth import sessions
from cotbox_clinic.web.dependencies import SESSION_COOKIE
from tests.audit.factories import add_trail
from tests.support.node_harness import NodeHarness, wait_until
from tests.support.prerequisites import require_executable
from tests.web.conftest import PASSWORD


def list_events(engine):
    with engine.connect() as connection:
        return list(connection.exec_driver_sql("SELECT kind, actor FROM qa_events ORDER BY position"))


def advance_clock(monkeypatch, seconds):
    monkeypatch.setattr(sessions, "time", type("Clock", (), {"time": lambda: time.time() + seconds}))


def test_users_command_adds_lists_and_removes_accounts(engine, cli, make_client, monkeypatch):
    def add_user(*arguments, password=PASSWORD):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\r\n"))
        return cli("users", "add", *arguments)

    assert add_user("Ann").out == "Added ann as a reviewer.\n"
    assert add_user("vera", "--verifier", "--full-name", "Test^Vera").status == 0
    assert "already an account" in add_user("ANN").err
    assert "8 to 1000 characters" in add_user("bob", password="short").err
    assert "cannot be an account's name" in add_user("<b>").err
    accounts = [json.loads(line) for line in cli("users", "list", "--json").out.splitlines()]
    assert [(account["name"], account["verifier"]) for account in accounts] == [("ann", False), ("vera", True)]

    ann = make_client()
    assert ann.sign_in(" Ann ").url.path == "/"
    assert cli("users", "remove", "ann").status == 0
    assert ann.get("/").url.path == "/sign-in"
    assert "no account ann" in cli("users", "remove", "ann").err
    assert [kind for kind, _ in list_events(engine)] == [
        "account_added",
        "account_added",
        "sign_in",
        "look",
        "account_removed",
    ]


def test_routes_require_a_session(engine, make_client):
    trail, anonymous = f"/trails/{add_trail(engine).trail_id}", make_client()
    for path in ("/", "/stats", trail, f"{trail}/next"):
        assert anonymous.get(path).url.path == "/sign-in"
    for form, fields in (("verdict", {"verdict": "agree"}), ("report", {"action": "verified", "seen": 0})):
        assert anonymous.submit_form("/sign-in", f"{trail}/{form}", **fields).url.path == "/sign-in"
    assert "users add" in anonymous.get("/").text
    assert list_events(engine) == []


def test_forms_require_the_csrf_token_of_their_session(engine, make_client):
    trail, ann, bob = f"/trails/{add_trail(engine).trail_id}", make_client("ann", verifier=True), make_client("bob")
    other_token = re.search(r'name="csrf" value="(\w+)"', bob.get("/").text)[1]
    before = list_events(engine)
    fields = {"verdict": "agree", "action": "withdrawn", "seen": 0, "reason": "x", "name": "ann", "password": PASSWORD}
    for path in (f"{trail}/verdict", f"{trail}/report", "/sign-out", "/sign-in"):
        for token in ({}, {"csrf": other_token}, {"csrf": "é"}):
            assert ann.post(path, data=fields | token).status_code == 403
    assert list_events(engine) == before


def test_session_ends_on_sign_out_and_on_expiry(make_client, monkeypatch):
    ann, bob = make_client("ann"), make_client("bob")
    token = ann.cookies[SESSION_COOKIE]
    ann.submit_form("/", "/sign-out")
    assert make_client().get("/", headers={"Cookie": f"{SESSION_COOKIE}={token}"}).url.path == "/sign-in"
    assert bob.get("/").url.path == "/"
    advance_clock(monkeypatch, sessions.SESSION_SECONDS)
    assert bob.get("/").url.path == "/sign-in"


def test_failed_sign_ins_are_logged_and_rate_limited(engine, make_client, monkeypatch):
    make_client("ann")
    guest = make_client()
    assert {guest.sign_in(name, "wrong").status_code for name in ["ann"] * 5 + ["nobody", "\0"]} == {403}
    assert guest.sign_in("ann").status_code == 403
    assert list_events(engine).count(("sign_in_refused", "ann")) == 5
    advance_clock(monkeypatch, sessions.LOCKOUT_SECONDS)
    assert guest.sign_in("ann").status_code == 200


def test_sign_in_redirects_only_to_local_pages(make_client):
    make_client("ann")
    for return_url, expected in {"/stats?since=7d": "/stats?since=7d", "//x.invalid": "/", "/\\x.invalid": "/"}.items():
        assert make_client().sign_in("ann", then=return_url).history[0].headers["location"] == expected


def test_pages_disable_caching_and_limit_the_body_size(make_client):
    ann = make_client("ann")
    headers = ann.get("/").headers
    assert headers["cache-control"] == "no-store" and "default-src 'none'" in headers["content-security-policy"]
    assert ann.post("/sign-in", data={"name": "x" * 100_000}).status_code == 413


def test_server_reports_start_up_errors(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        result = cli("review", "--port", occupied_socket.getsockname()[1])
    assert result.status == 1 and "Address already in use" in result.err
    monkeypatch.setenv("COTBOX_REVIEW__CERTIFICATE", "/no/such.pem")
    assert "Cannot use the certificate" in cli("review", "--port", 0).err


def test_non_loopback_host_requires_accounts(cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it opened a port"))
    result = cli("review", "--host", "0.0.0.0")
    assert result.status == 2 and "needs accounts" in result.err


def test_https_sets_a_secure_cookie_and_logs_no_query(home, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require_executable("openssl"), *request.split(), "-out", certificate, "-keyout", key], check=True)
    with NodeHarness(home, review={"port": 0, "certificate": certificate, "key": key}) as site:
        site.start("review")
        url = wait_until(lambda: re.search(r"https://\S+", site.log))[0]
        opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=certificate)))
        with opener.open(f"{url}?patient=Secret") as response:
            assert {"Secure", "HttpOnly"} <= set(response.headers["set-cookie"].split("; "))
        assert "Secret" not in site.log
