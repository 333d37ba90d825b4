from functools import cache

import pytest

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.models.loading import load_predictor
from tests.support.tiny_models import TINY_MODEL_WRITERS


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a function from a family's name to its tiny model's directory. Copy a directory before changing it."""
    return cache(lambda name: TINY_MODEL_WRITERS[name](tmp_path_factory.mktemp("tiny") / name))


@pytest.fixture(scope="session")
def load(checkpoint):
    def load_tiny_predictor(name, **settings):
        return load_predictor(
            ModelSettings(**{"device": "cpu", "precision": "float32", **settings}, name=str(checkpoint(name)))
        )

    return load_tiny_predictor
