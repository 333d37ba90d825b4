import threading
from contextlib import ExitStack

import pytest

from cotbox_clinic.node.server import run_listener
from tests.support.node_harness import NodeHarness, Pacs


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def pacs():
    with Pacs() as pacs:
        yield pacs


@pytest.fixture
def new_site(home, stack):
    def create_harness(**settings):
        site = stack.enter_context(NodeHarness(home, **settings))
        stack.callback(lambda: print(site.log))  # pytest shows it when the test fails.
        return site

    return create_harness


@pytest.fixture
def receiving(new_site, stack):
    """Return a function that starts a listener without a worker in this process."""

    def start_listener(**settings):
        site = new_site(**settings)
        stack.enter_context(run_listener(site.config, threading.Event(), with_worker=False))
        return site

    return start_listener


@pytest.fixture
def start_node(receiving, pacs, monkeypatch):
    """Like `receiving`, for a listener that closes studies immediately and sends reports to `pacs`."""
    for module in ("server", "outbox.dispatcher"):
        monkeypatch.setattr(f"cotbox_clinic.node.{module}.POLL_INTERVAL_SECONDS", 0.03)

    def start_reporting_listener(node=(), **settings):
        return receiving(node={"send_to": pacs.address, "quiet_seconds": 0, **dict(node)}, **settings)

    return start_reporting_listener
