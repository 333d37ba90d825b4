from functools import partial

import pytest

from cotbox_clinic import database
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.imaging.studies import find_studies
from cotbox_clinic.pipeline import StudyRequest, answer_study
from tests.audit.conftest import load_fake_model, run_cli
from tests.support.fake_model import FakePredictor


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = database.connect_database(f"sqlite:///{tmp_path_factory.mktemp('pipeline') / 'clinic.db'}")
    yield engine
    engine.dispose()


@pytest.fixture(scope="module")
def answer(engine, tmp_path_factory):
    """Answer the only study at `path`. `options` are fields of StudyRequest."""

    def answer_path(path, *questions, examiner=None, on_commit=None, out=None, **options):
        requester = Requester(via="ask", who="test", address="here")
        request = StudyRequest(
            questions or ["is there effusion?"], requester, out or tmp_path_factory.mktemp("out"), **options
        )
        (study,) = find_studies(path).studies
        return answer_study(study, request, examiner or FakePredictor(), engine, on_commit=on_commit)

    return answer_path


@pytest.fixture
def clinic(monkeypatch, capsys):
    """The command line, in this process and with the fake model."""
    return partial(run_cli, monkeypatch, capsys, model_loader=load_fake_model)
