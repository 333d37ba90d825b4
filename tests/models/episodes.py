"""Comparison of the cached episode with the reference implementation."""

import numpy as np
import torch
from PIL import Image

from cotbox_clinic.domain.inference import EpisodeSettings
from cotbox_clinic.ttt.episode import run_episode
from tests.support.reference_episode import list_epoch_outputs, run_reference_episode

QUESTION = "Is there an effusion?"
LARGE_STEP_SETTINGS = EpisodeSettings(
    epochs=3, box_learning_rate=3, answer_learning_rate=3, teacher_momentum=0.5, max_answer_tokens=6
)


def create_random_image(width, height):
    coarse = np.random.default_rng(width).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def assert_matches_reference(predictor, view, settings, question=QUESTION):
    """Assert that both implementations agree, and return the cached episode."""
    cached = run_episode(predictor.grounder, predictor.answerer, view, question, settings)
    reference = run_reference_episode(predictor.grounder, predictor.answerer, view, question, settings)
    assert list_epoch_outputs(cached) == reference.epochs
    assert cached.answer.tokens == reference.tokens
    for name in ("box_prompt", "student", "teacher"):
        expected = getattr(reference, name)
        torch.testing.assert_close(getattr(cached, name), expected, rtol=0, atol=5e-3 * expected.abs().max().item())
    return cached
