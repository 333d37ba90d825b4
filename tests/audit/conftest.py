import sys
from functools import partial
from typing import NamedTuple

import pytest

from cotbox_clinic.cli import main
from cotbox_clinic.database import connect_database
from tests.support.fake_model import create_loading_module

load_fake_model = create_loading_module().load_predictor


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(monkeypatch, capture, *arguments, model_loader=None):
    """Run the command line in this process."""
    monkeypatch.setattr(sys, "argv", ["cotbox-clinic", *map(str, arguments)])
    with pytest.raises(SystemExit) as raised:
        main(model_loader)
    return CommandResult(raised.value.code or 0, *capture.readouterr())


@pytest.fixture
def engine(database_url, monkeypatch):
    """SQLite and PostgreSQL in turn. The commands use the same database."""
    monkeypatch.setenv("COTBOX_DATABASE_URL", database_url)
    engine = connect_database(database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def cli(monkeypatch, capfd):
    """The command line, with the fake model for `ask` and `audit replay`."""
    return partial(run_cli, monkeypatch, capfd, model_loader=load_fake_model)


@pytest.fixture
def real_cli(monkeypatch, capfd):
    return partial(run_cli, monkeypatch, capfd)
