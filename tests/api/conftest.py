import pytest

from cotbox_clinic import Client
from tests.audit.conftest import cli, engine, load_fake_model  # noqa: F401 (fixtures)


@pytest.fixture
def client():
    with Client(model_loader=load_fake_model) as client:
        yield client
