"""The episode's arithmetic, on models so small that each step can be worked out by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cotbox_clinic.domain.boxes import NormalizedBox, PixelBox
from cotbox_clinic.domain.inference import EpisodeSettings
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.ttt.crop import mask_outside_box
from cotbox_clinic.ttt.episode import run_episode
from cotbox_clinic.ttt.protocols import DecodedAnswer

IMAGE = Image.new("RGB", (20, 10), "black")
FIRST, SECOND = NormalizedBox(0.0, 0.0, 0.5, 1.0), NormalizedBox(0.0, 0.0, 0.25, 1.0)


class StubModel:
    """A grounder and answerer. Its loss has gradient `-slope`, and it answers "yes" once the prompt reaches 1."""

    def __init__(self, slope=1.0, fails=False, on_crop=False):
        self.slope, self.fails, self.on_crop, self.losses = slope, fails, on_crop, []

    def create_soft_prompt(self):
        return torch.zeros(1, 1)

    def create_session(self, view, question):
        session = StubModel(self.slope, self.fails, on_crop=view is not IMAGE)
        session.losses = self.losses
        return session

    def predict_box(self, prompt):
        return None if self.fails else SECOND if self.on_crop else FIRST

    def generate_answer(self, prompt, max_tokens):
        return DecodedAnswer((0,), "crop" if self.on_crop else "yes" if prompt.item() >= 1 else "no")

    def compute_loss(self, target, prompt):
        self.losses.append((self.on_crop, getattr(target, "text", target)))
        return -self.slope * prompt.sum()


def run_stub_episode(grounder=None, answerer=None, **settings):
    return run_episode(grounder or StubModel(), answerer or StubModel(), IMAGE, "?", EpisodeSettings(**settings))


def test_episode_uses_paper_learning_rates_and_momentum():
    episode = run_stub_episode(epochs=2)
    assert episode.box_prompt.item() == pytest.approx(2 * 1e-3)
    assert episode.student.item() == pytest.approx(2 * 2 * 5e-4)
    assert episode.teacher.item() == pytest.approx(0.9 * 0.1 * 1e-3 + 0.1 * 2e-3)
    assert len(run_stub_episode().epochs) == 20


def test_losses_use_paper_views_and_targets():
    grounder, answerer = StubModel(), StubModel()
    episode = run_stub_episode(grounder, answerer, epochs=1)
    assert grounder.losses == [(False, SECOND)]
    assert answerer.losses == [(False, "no"), (True, "crop")]
    assert episode.box == FIRST


def test_episode_returns_student_answer():
    episode = run_stub_episode(epochs=2, answer_learning_rate=0.5)
    assert [epoch.teacher_on_image for epoch in episode.epochs] == ["no", "no"]
    assert episode.answer.text == "yes"


def test_teacher_equals_student_without_ema():
    episode = run_stub_episode(epochs=2, answer_learning_rate=0.5, ema_teacher=False)
    assert [epoch.teacher_on_image for epoch in episode.epochs] == ["no", "yes"]


def test_without_evidence_consistency_the_box_prompt_stays_zero():
    episode = run_stub_episode(epochs=2, evidence_consistency=False)
    assert episode.box_prompt.item() == 0
    assert [(epoch.crop_box, epoch.teacher_on_crop) for epoch in episode.epochs] == [(None, "crop")] * 2


def test_failed_grounding_gives_no_box():
    episode = run_stub_episode(StubModel(fails=True), epochs=1)
    assert (episode.box, episode.epochs[0].teacher_on_crop, episode.answer.text) == (None, None, "no")


def test_early_stopping_waits_for_unchanged_outputs():
    assert len(run_stub_episode(patience=1).epochs) == 1
    assert len(run_stub_episode(patience=1, answer_learning_rate=0.5, ema_teacher=False).epochs) == 2


def test_non_finite_gradient_raises_error():
    with pytest.raises(ClinicError, match="not finite"):
        run_stub_episode(answerer=StubModel(slope=float("nan")))


@given(st.lists(st.integers(0, 20), min_size=2, max_size=2, unique=True), st.integers(0, 9))
def test_mask_outside_box_keeps_region_in_position(columns, top):
    x1, x2 = sorted(columns)
    cropped = mask_outside_box(IMAGE, PixelBox(x1, top, x2, 10).to_normalized(*IMAGE.size))
    kept = {(x, y) for x in range(20) for y in range(10) if cropped.getpixel((x, y)) != (255, 255, 255)}
    assert kept == {(x, y) for x in range(x1, x2) for y in range(top, 10)}
