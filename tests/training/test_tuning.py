"""The `tune` and `eval` commands, on a tiny model and synthetic images."""

import json
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from cotbox_clinic.cli import app
from cotbox_clinic.domain.inference import ImageMetadata, ModelSettings
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.training import tuning
from cotbox_clinic.training.compact import heads
from cotbox_clinic.training.data.datasets import open_rgb_image
from cotbox_clinic.training.trainer import Trainer
from cotbox_clinic.ttt.episode import run_episode
from tests.support.reference_episode import list_epoch_outputs, run_reference_episode
from tests.support.tiny_models import save_tiny_smolvlm
from tests.training import factories


def run_cli(*arguments, home):
    arguments = [*map(str, arguments), "--precision", "float32", "--device", "cpu"]
    return CliRunner().invoke(app, arguments, env={"COTBOX_HOME": str(home)}, catch_exceptions=False)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("tuning")
    factories.write_slake_dataset(work_directory / "slake")
    save_tiny_smolvlm(work_directory / "base")
    return work_directory


def run_tune(work_directory, output_directory, *arguments, model="base"):
    data = f"slake={work_directory / 'slake'}"
    return run_cli(
        "tune",
        "--data",
        data,
        "--model",
        work_directory / model,
        "--out",
        output_directory,
        *arguments,
        home=output_directory.parent / "home",
    )


@pytest.fixture(scope="module")
def tuned_adapter(work_directory):
    # This language model starts from random weights, and needs more steps than a real one before it says words.
    with patch.object(heads, "StageEpochs", partial(heads.StageEpochs, answerer=40)):
        assert run_tune(work_directory, work_directory / "tuned").exit_code == 0
    return work_directory / "tuned"


@pytest.fixture(scope="module")
def predictor(tuned_adapter):
    return load_predictor(ModelSettings(name=str(tuned_adapter), precision="float32", device="cpu"))


def run_eval(work_directory, model, home, *arguments):
    return run_cli("eval", "slake", work_directory / "slake", "--model", model, "--epochs", 1, *arguments, home=home)


def test_tuned_model_beats_image_blind_baseline(work_directory, tuned_adapter, home):
    metrics = json.loads(run_eval(work_directory, tuned_adapter, home, "--json").stdout)
    assert metrics["questions"] == {"closed_accuracy": 6, "open_recall": 6, "open_f1": 6, "box_miou": 3}
    assert (metrics["closed_accuracy"], metrics["open_recall"]) == (100, 100)
    assert metrics["image_blind"]["closed_accuracy"] == 50
    assert metrics["box_miou"] > metrics["image_blind"]["box_miou"] + 20


def test_evaluation_resumes_after_interruption(work_directory, tuned_adapter, home):
    complete_run = run_eval(work_directory, tuned_adapter, home, "--json")
    (cache_path,) = (home / "eval").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-20])
    resumed_run = run_eval(work_directory, tuned_adapter, home, "--json")
    assert "1 questions to ask, 14 already" in resumed_run.stderr
    assert resumed_run.stdout == complete_run.stdout


def test_ablation_has_paper_rows(work_directory, tuned_adapter, home):
    table = run_eval(work_directory, tuned_adapter, home, "--ablation", "--limit", 4).stdout
    assert all(f"without {part}" in table for part in ("ema teacher", "evidence consistency", "adaptation"))


def test_resumed_tuning_gives_identical_weights(work_directory, tmp_path, monkeypatch):
    run_tune(work_directory, tmp_path / "one" / "out", "--effort", 0.25)

    def raise_at_stage(message):
        if message.startswith(("locator 2: epoch 3 ", "answerer: epoch 1 ")):
            raise ClinicError("interrupted")

    with monkeypatch.context() as patched:
        patched.setattr(tuning, "Trainer", lambda *arguments: replace(Trainer(*arguments), on_progress=raise_at_stage))
        for _ in range(2):
            with pytest.raises(ClinicError, match="interrupted"):
                run_tune(work_directory, tmp_path / "two" / "out", "--effort", 0.25)
    resumed = run_tune(work_directory, tmp_path / "two" / "out", "--effort", 0.25)
    assert "answerer: epoch 1 " not in resumed.stderr
    for path in (tmp_path / "one" / "out").iterdir():
        assert path.read_bytes() == (tmp_path / "two" / "out" / path.name).read_bytes(), path.name


def test_calibrated_random_model_abstains(work_directory, tmp_path):
    run_tune(work_directory, tmp_path / "out", "--calibrate-only")
    predictor = load_predictor(ModelSettings(name=str(tmp_path / "out"), epochs=0))
    view = open_rgb_image(work_directory / "slake/imgs/validate0/source.jpg")
    result = predictor.predict_answer(view, "Does the picture contain liver?", ImageMetadata())
    assert result.status == "indeterminate"
    assert result.confidence < 0.5


def test_tuned_model_answers_only_measured_questions(work_directory, predictor):
    view = open_rgb_image(work_directory / "slake/imgs/test0/source.jpg")
    assert predictor.predict_answer(view, "Is the liver visible?", ImageMetadata()).answer == "yes"
    assert (
        predictor.predict_answer(view, "Is the spleen visible?", ImageMetadata()).reason_code == "unmeasured_question"
    )


def test_noise_and_blanks_are_out_of_scope_by_their_pixels(predictor):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8))
    for view in (noise, Image.new("RGB", (96, 64), "grey")):
        result = predictor.predict_answer(view, "Does the picture contain liver?", ImageMetadata())
        assert (result.status, result.box) == ("out_of_scope", None)


def test_unknown_question_gets_box_without_answer(work_directory, predictor):
    view = open_rgb_image(work_directory / "slake/imgs/validate0/source.jpg")
    result = predictor.predict_answer(view, "Who won yesterday's football match?", ImageMetadata())
    assert result.status == "indeterminate"
    assert result.reason_code == "question_not_understood"
    assert "whether it shows the liver" in result.reason
    assert result.box


def test_answer_prior_applies_only_to_seen_wording(work_directory, predictor):
    view = open_rgb_image(work_directory / "slake/imgs/validate0/source.jpg")
    logits = torch.zeros(predictor.answerer.backbone.model.config.text_config.vocab_size)
    known, new = (
        predictor.answerer.create_strategy(view, question).adjust_logits([], logits)
        for question in ("does the picture contain LIVER", "Does this picture contain a liver?")
    )
    assert known.argmax() == predictor.answerer.backbone.tokenize_answer("yes")[0]
    assert new.allclose(logits, atol=1e-6)


def test_compact_episode_matches_reference(work_directory, predictor):
    settings = predictor.settings.model_copy(
        update={"epochs": 6, "box_learning_rate": 40.0, "answer_learning_rate": 1.0}
    )
    view = open_rgb_image(work_directory / "slake/imgs/test0/source.jpg")
    arguments = predictor.grounder, predictor.answerer, view, "Where is the liver?", settings
    cached, reference = run_episode(*arguments), run_reference_episode(*arguments)
    assert len({epoch.box for epoch in cached.epochs}) > 1
    assert (list_epoch_outputs(cached), cached.answer.tokens) == (reference.epochs, reference.tokens)
    assert cached.box_prompt.allclose(reference.box_prompt, atol=1e-4)
    assert cached.student.allclose(reference.student, atol=1e-4)
