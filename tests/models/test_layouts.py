"""Checkpoints that stock transformers cannot load: the original LLaVA layout, and Hulu-Med's."""

import json

import pytest
import sentencepiece
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPImageProcessorPil

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.models.self_test import build_stock_inputs
from tests.models.episodes import QUESTION, create_random_image
from tests.support.tiny_models import save_hulu, save_original_llava, train_tokenizer

VIEW = create_random_image(200, 90)
VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions. USER: <image>\n{} ASSISTANT:"
)


def load_backbone(directory):
    return load_predictor(ModelSettings(name=str(directory), device="cpu", precision="float32")).answerer.backbone


def assert_same_logits(backbone, saved):
    inputs, _ = build_stock_inputs(backbone, VIEW, backbone.tokenize_question(QUESTION))
    with torch.no_grad():
        torch.testing.assert_close(backbone.model(**inputs).logits, saved(**inputs).logits)


@pytest.mark.parametrize("mistral", [False, True])
@pytest.mark.parametrize("with_tower", [False, True])
def test_original_llava_layout_gives_same_logits(tmp_path, mistral, with_tower):
    saved = save_original_llava(tmp_path, mistral, with_tower)
    assert_same_logits(load_backbone(tmp_path), saved)


@pytest.mark.parametrize("language", ["qwen2", "qwen3"])
def test_hulu_meds_layout_gives_the_same_logits_without_its_code(tmp_path, language):
    saved = save_hulu(tmp_path, language)
    assert_same_logits(load_backbone(tmp_path), saved)


@pytest.mark.parametrize(("name", "template"), [("viscot", VICUNA), ("llava-med", "[INST] <image>\n{} [/INST]")])
def test_llava_inputs_match_original_implementation(checkpoint, name, template):
    """That code runs SentencePiece on the text either side of the image, and pads with CLIP's mean color."""
    directory = checkpoint(name)
    backbone = load_backbone(directory)
    inputs, _ = build_stock_inputs(backbone, VIEW, backbone.tokenize_question(QUESTION))
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(directory / "tokenizer.model"))
    before, after = pieces.encode(template.format(QUESTION).split("<image>"))
    assert inputs["input_ids"][0].tolist() == [pieces.bos_id(), *before, *[0] * 16, *after]

    clip = CLIPImageProcessorPil.from_pretrained(directory / "clip")
    square = Image.new("RGB", (200, 200), tuple(int(channel_mean * 255) for channel_mean in clip.image_mean))
    square.paste(VIEW, (0, 55))
    torch.testing.assert_close(inputs["pixel_values"], clip(square, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize("other", [{"mm_projector_type": "linear"}, {"image_aspect_ratio": "anyres"}])
def test_unsupported_llava_version_is_rejected(tmp_path, other):
    save_original_llava(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | other))
    with pytest.raises(ClinicError, match=f"not built like LLaVA-1.5: its {next(iter(other))}"):
        load_backbone(tmp_path)


@pytest.mark.parametrize(
    "missing_prefix", ["model.mm_projector.2.", "model.vision_tower.vision_tower.vision_model.encoder"]
)
def test_missing_weights_are_rejected(tmp_path, missing_prefix):
    save_original_llava(tmp_path, mistral=True)
    path = tmp_path / "model.safetensors"
    save_file(
        {key: weight.clone() for key, weight in load_file(path).items() if not key.startswith(missing_prefix)}, path
    )
    with pytest.raises(ClinicError, match=r"lacks \d+ of the weights"):
        load_backbone(tmp_path)


def test_llava_with_unsupported_tokenizer_is_rejected(tmp_path):
    save_original_llava(tmp_path)
    (tmp_path / "tokenizer.model").unlink()
    train_tokenizer([]).save_pretrained(tmp_path)
    with pytest.raises(ClinicError, match="its tokenizer is not Llama"):
        load_backbone(tmp_path)
