"""Every family, built from its real classes, against stock transformers and the reference episode."""

import pytest
import torch
import transformers
from PIL import Image

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.adapter import list_shipped_adapters
from cotbox_clinic.models.self_test import build_stock_inputs
from cotbox_clinic.ttt.episode import run_episode
from tests.models.episodes import LARGE_STEP_SETTINGS, QUESTION, assert_matches_reference, create_random_image
from tests.support.tiny_models import CLIP_CONFIG, SLIDING_WINDOW, TEXT_CONFIG, TINY_MODEL_WRITERS, create_random_viscot

every_family = pytest.mark.parametrize("name", TINY_MODEL_WRITERS)
VARIABLE_GRID_MODELS = ["hulu-med", "qwen2.5-vl", "qwen3-vl"]
WIDE, TALL = create_random_image(160, 130), create_random_image(80, 100)


def test_tiny_models_cover_shipped_adapters():
    assert {*TINY_MODEL_WRITERS, "compact"} == set(list_shipped_adapters())


@every_family
def test_greedy_tokens_equal_stock_generate(load, name):
    answerer = load(name).answerer
    backbone, replies, lengths = answerer.backbone, [], set()
    sessions = [
        (view, answerer.create_session(view, QUESTION)) for view in (WIDE, TALL)
    ]  # Both are cached before either is used.
    for view, session in sessions:
        inputs, start = build_stock_inputs(backbone, view, answerer.instruction + backbone.tokenize_question(QUESTION))
        stock = backbone.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=2 * SLIDING_WINDOW,
            output_logits=True,
            return_dict_in_generate=True,
        )
        reply, scores = session.decoding.decode_greedy(answerer.create_soft_prompt(), 2 * SLIDING_WINDOW)
        assert reply == stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        torch.testing.assert_close(scores, torch.cat(stock.logits), atol=1e-4, rtol=0)
        replies.append(scores[0])
        lengths.add(start)
    assert not torch.allclose(*replies, atol=1e-5), "the image must matter"
    assert len(lengths) == (2 if name in VARIABLE_GRID_MODELS else 1)


@every_family
def test_episode_matches_reference_while_outputs_change(load, name):
    predictor = load(name)
    # Gemma scales its embeddings up, so the same step moves it less.
    settings = LARGE_STEP_SETTINGS.model_copy(
        update={"answer_learning_rate": 200, "box_learning_rate": 200} if name == "medgemma" else {}
    )
    episodes = [assert_matches_reference(predictor, view, settings) for view in (WIDE, TALL)]
    assert any(len({epoch.box for epoch in episode.epochs}) > 1 for episode in episodes)
    assert any(len({epoch.teacher_on_image for epoch in episode.epochs}) > 1 for episode in episodes)


@pytest.mark.parametrize("switch", ["evidence_consistency", "ema_teacher"])
def test_ablation_matches_reference(load, switch):
    episode = assert_matches_reference(load("smolvlm"), WIDE, LARGE_STEP_SETTINGS.model_copy(update={switch: False}))
    assert episode.box_prompt.any() == (switch != "evidence_consistency")
    assert episode.teacher.equal(episode.student) == (switch == "ema_teacher")


def test_episode_runs_with_two_families(load, checkpoint):
    predictor = load("qwen2.5-vl", grounder=str(checkpoint("viscot")))
    assert predictor.grounder.backbone is not predictor.answerer.backbone
    assert assert_matches_reference(predictor, WIDE, LARGE_STEP_SETTINGS).box_prompt.any()


@pytest.mark.parametrize("name", ["llava-med", "medgemma"])
def test_copied_cache_keeps_sliding_window(load, name):
    answerer = load(name).answerer
    backbone, prefix = answerer.backbone, answerer.backbone.get_prefix(WIDE)
    cache = prefix.copy_cache()
    backbone.compute_logits(cache, prefix.next_position, backbone.embed_tokens(answerer.instruction), 1)
    assert cache.layers[0].keys.shape[-2] < cache.get_seq_length() == prefix.cache.get_seq_length() + 32


@every_family
def test_loss_gradient_reaches_only_its_prompt(load, name):
    predictor = load(name)
    grounder, answerer, model = predictor.grounder, predictor.answerer, predictor.answerer.backbone.model
    before = {key: weight.clone() for key, weight in model.state_dict().items()}
    prompts = grounder.create_soft_prompt().requires_grad_(), answerer.create_soft_prompt().requires_grad_()
    session = answerer.create_session(WIDE, QUESTION)
    box_loss = grounder.create_session(WIDE, QUESTION).compute_loss(NormalizedBox(0.1, 0.2, 0.6, 0.9), prompts[0])
    answer_loss = session.compute_loss(session.generate_answer(prompts[1], 6), prompts[1])
    for index, loss in enumerate((box_loss, answer_loss)):
        gradients = torch.autograd.grad(loss, prompts, allow_unused=True)
        assert gradients[index].isfinite().all()
        assert gradients[index].any()
        assert gradients[1 - index] is None

    frozen_settings = LARGE_STEP_SETTINGS.model_copy(update={"answer_learning_rate": 0})
    both, boxes_only = (
        run_episode(grounder, answerer, WIDE, QUESTION, settings) for settings in (LARGE_STEP_SETTINGS, frozen_settings)
    )
    assert both.student.any()
    assert not boxes_only.student.any()
    torch.testing.assert_close(both.box_prompt, boxes_only.box_prompt)
    assert all(weight.equal(before[key]) for key, weight in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())


@every_family
def test_bfloat16_answers_with_a_float32_prompt(load, name):
    predictor = load(name, precision="bfloat16")
    assert predictor.answerer.backbone.model.dtype == torch.bfloat16
    episode = run_episode(
        predictor.grounder, predictor.answerer, TALL, QUESTION, LARGE_STEP_SETTINGS.model_copy(update={"epochs": 1})
    )
    assert episode.student.dtype == torch.float32
    assert episode.student.any()


@every_family
def test_tokenize_text_yields_no_special_token(load, name):
    backbone = load(name).answerer.backbone
    controls = backbone.tokenizer.added_tokens_decoder
    assert not set(backbone.tokenize_text(" ".join(map(str, controls.values())))) & set(controls)


@every_family
def test_embed_image_has_fixed_size_and_depends_on_image(load, name):
    backbone = load(name).answerer.backbone
    wide, tall, dot = map(backbone.embed_image, (WIDE, TALL, create_random_image(1, 1)))
    assert wide.shape == tall.shape == dot.shape
    assert not torch.allclose(wide, tall)


@pytest.mark.parametrize("name", VARIABLE_GRID_MODELS)
def test_image_token_count_is_bounded(load, name):
    backbone = load(name).answerer.backbone
    tokens = (
        backbone.build_image_inputs(create_random_image(2000, 1200))["input_ids"]
        == backbone.model.config.image_token_id
    ).sum()
    assert 0.9 * backbone.manifest.max_image_tokens < tokens <= backbone.manifest.max_image_tokens


def test_extreme_aspect_ratio_is_rejected_or_downscaled(load):
    strip = Image.new("RGB", (60_000, 2))
    assert load("medgemma").answerer.backbone.pad_image(strip).size == (4096, 4096)
    with pytest.raises(ClinicError, match="cannot take an image of 60000 x 2"):
        load("qwen3-vl").answerer.backbone.get_prefix(strip)


@pytest.mark.parametrize(
    ("name", "stock"), [("qwen2.5-vl", transformers.Qwen2_5_VLProcessor), ("qwen3-vl", transformers.Qwen3VLProcessor)]
)
def test_qwen_inputs_equal_its_stock_processors(load, name, stock):
    class WithoutVideo(stock):
        def check_argument_for_proper_class(self, *_):
            """The video processor needs torchvision."""

    backbone = load(name).answerer.backbone
    processor = WithoutVideo(backbone.processor.image_processor, backbone.tokenizer, None)
    text = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>"
    torch.testing.assert_close(
        backbone.build_image_inputs(WIDE), dict(processor(text=text, images=[WIDE], return_tensors="pt"))
    )


def test_gemma_gets_one_start_token_and_its_image_marked_for_two_way_attention(load):
    backbone = load("medgemma").answerer.backbone
    inputs = backbone.build_image_inputs(WIDE)
    assert (inputs["input_ids"] == backbone.tokenizer.bos_token_id).sum() == 1
    assert inputs["token_type_ids"].bool().equal(inputs["input_ids"] == backbone.model.config.image_token_id)


def test_random_viscot_has_real_parameter_count():
    parameters = create_random_viscot("meta", torch.bfloat16).model.num_parameters()
    assert parameters == pytest.approx(7.06e9, rel=0.002)
    small = {
        "text_config": {**TEXT_CONFIG, "model_type": "llama"},
        "vision_config": {**CLIP_CONFIG, "model_type": "clip_vision_model"},
    }
    assert create_random_viscot("cpu", torch.bfloat16, **small).embed_image(WIDE).isfinite().all()


def test_uncalibrated_model_has_no_confidence(load):
    result = load("hulu-med", epochs=0).predict_answer(WIDE, QUESTION, ImageMetadata())
    assert (result.status, result.confidence) == ("answered", None)
