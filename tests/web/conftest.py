import re

import pytest
from starlette.testclient import TestClient

from cotbox_clinic.config import Review
from cotbox_clinic.node.tables import deliveries
from cotbox_clinic.web.app import create_app
from cotbox_clinic.web.auth import accounts
from cotbox_clinic.web.dependencies import AppState
from tests.audit.conftest import cli, engine, real_cli  # noqa: F401 (fixtures)
from tests.web.browser import Browser

PASSWORD = "correct horse"


class WebClient(TestClient):
    def submit_form(self, page, path, **fields):
        """GET `page`, then POST its hidden fields and `fields` to `path`."""
        hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', self.get(page).text))
        return self.post(path, data=hidden | fields)

    def sign_in(self, name, password=PASSWORD, **fields):
        return self.submit_form("/sign-in", "/sign-in", name=name, password=password, **fields)

    def submit_trail_form(self, trail_id, form, **fields):
        return self.submit_form(f"/trails/{trail_id}", f"/trails/{trail_id}/{form}", **fields)


@pytest.fixture
def make_client(engine, monkeypatch):  # noqa: F811
    """Return a factory of HTTP clients. With `name`, it creates that account and signs in."""
    monkeypatch.setattr(accounts, "SCRYPT_PARAMETERS", (16, 1, 1))

    def create_client(name=None, verifier=False, organization="Test Hospital"):
        client = WebClient(create_app(AppState(engine, Review(organization=organization), deliveries)))
        if name:
            accounts.add_account(engine, accounts.build_account(name, None, verifier), PASSWORD, "test")
            assert client.sign_in(name).url.path == "/"
        return client

    return create_client


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser
