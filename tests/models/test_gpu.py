"""The model tests on a CUDA device."""

import pytest
import torch

from cotbox_clinic.domain.inference import EpisodeSettings
from cotbox_clinic.models.devices import estimate_memory_bytes
from cotbox_clinic.models.self_test import run_self_tests
from cotbox_clinic.models.vlm.answerer import LanguageAnswerer
from cotbox_clinic.models.vlm.grounder import LanguageGrounder
from cotbox_clinic.ttt.episode import run_episode
from tests.models.episodes import LARGE_STEP_SETTINGS, QUESTION, assert_matches_reference, create_random_image
from tests.support.tiny_models import TINY_MODEL_WRITERS, create_random_viscot

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("name", TINY_MODEL_WRITERS)
def test_episode_matches_reference(load, name):
    assert assert_matches_reference(
        load(name, device="cuda"), create_random_image(200, 90), LARGE_STEP_SETTINGS
    ).student.is_cuda


@pytest.mark.parametrize("name", TINY_MODEL_WRITERS)
def test_gpu_is_selected_by_default_and_passes_self_tests(load, name):
    predictor = load(name, device=None, precision=None)
    assert predictor.identity.device.startswith("cuda")
    # Random weights may put a box in the padding.
    assert [result for result in run_self_tests(predictor) if not result.passed and result.name != "box"] == []


def test_7b_model_stays_within_memory_estimate():
    estimated_bytes = estimate_memory_bytes(7.1e9, "bfloat16")
    if torch.cuda.mem_get_info()[0] < estimated_bytes:
        pytest.skip("too little GPU memory")
    torch.cuda.reset_peak_memory_stats()
    backbone = create_random_viscot("cuda", torch.bfloat16)
    settings = EpisodeSettings(epochs=5, max_answer_tokens=16)
    run_episode(
        LanguageGrounder(backbone), LanguageAnswerer(backbone), create_random_image(900, 600), QUESTION, settings
    )
    assert torch.cuda.max_memory_allocated() <= estimated_bytes
