"""Box formats, against examples computed by hand from each model's documentation, and constrained decoding."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cotbox_clinic.domain.boxes import NormalizedBox, PixelBox
from cotbox_clinic.models.vlm.box_format import BoxCodec, BoxFormat

PADDED_MODELS = ("viscot", "llava", "llava-med", "medgemma")
EXAMPLES = [
    # VisCoT adds half the missing height, (1000 - 600) / 2 = 200, and divides by the longer side.
    ("viscot", (1000, 600), " [0.200, 0.300, 0.705, 0.700]", (200, 100, 705, 500)),
    ("viscot", (600, 1000), " [0.300, 0.200, 0.700, 0.705]", (100, 200, 500, 705)),
    ("llava", (1000, 600), " [0.20, 0.30, 0.71, 0.70]", (200, 100, 710, 500)),
    ("llava-med", (1000, 600), " [0.20, 0.30, 0.71, 0.70]", (200, 100, 710, 500)),
    # 1,024 cells of 28 x 28: the image shrinks by sqrt(2000 * 1200 / 802816) = 1.729, to 41 x 24 cells, or 1148 x 672.
    ("qwen2.5-vl", (2000, 1200), '```json\n[\n\t{"bbox_2d": [287, 84, 861, 504],', (500, 150, 1500, 900)),
    ("qwen3-vl", (2000, 1200), '```json\n[\n\t{"bbox_2d": [100, 250, 750, 900],', (200, 300, 1500, 1080)),
    # y first, in thousandths of the padded square: 200 rows of padding lie above the image.
    ("medgemma", (1000, 600), '```json\n[{"box_2d": [300, 150, 700, 640],', (150, 100, 640, 500)),
    ("medgemma", (1200, 2000), '```json\n[{"box_2d": [150, 300, 640, 700],', (200, 300, 1000, 1280)),
    # The paper's schema, in pixels of what the model is shown: a tile of 128, and 20 x 10 patches of 14.
    ("smolvlm", (1000, 600), '{"bbox": [32, 16, 96, 64]}', (250, 75, 750, 300)),
    ("hulu-med", (285, 145), '{"bbox": [56, 28, 224, 140]}', (57, 29, 228, 145)),
]


def decode_preferring(grammar, preferred_tokens):
    """Decode with logits that prefer `preferred_tokens`, and otherwise a digit."""
    scores = torch.zeros(len(grammar.backbone.tokenizer))
    scores[grammar.backbone.tokenize_text("0")] = 1
    reply = []
    while len(reply) <= len(grammar.draft) or not grammar.is_complete(reply):
        reply.append(grammar.select_token(reply, scores.index_fill(0, torch.tensor(preferred_tokens[len(reply)]), 2)))
    return reply


@pytest.mark.parametrize(("name", "size", "text", "stored"), EXAMPLES)
def test_grammar_maps_example_to_stored_pixels(load, name, size, text, stored):
    grammar = load(name).grounder.create_grammar(Image.new("RGB", size))
    tokens = grammar.backbone.tokenize_text(text)
    assert grammar.decode_box(decode_preferring(grammar, tokens)).to_pixels(*size).corners == stored
    assert grammar.encode_box(PixelBox(*stored).to_normalized(*size)) == tokens


@pytest.mark.parametrize(
    ("name", "size", "text", "stored"), [example for example in EXAMPLES if example[0] in PADDED_MODELS]
)
def test_padded_input_shows_region_at_example_box(load, name, size, text, stored):
    view = Image.new("RGB", size, "grey")
    view.paste("white", stored)
    pixels = load(name).answerer.backbone.build_image_inputs(view)["pixel_values"][0, 0].numpy()
    rows, columns = np.nonzero(pixels > pixels.max() / 2)
    numbers = np.array(json.loads(text[text.rindex("[") : text.rindex("]") + 1]))
    expected = numbers[[1, 0, 3, 2]] / 1000 if name == "medgemma" else numbers
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(expected * 56, abs=1)


def test_parse_box_clips_to_image_and_rejects_padding():
    text = BoxCodec(BoxFormat(units="thousandths", padded=True), (1000, 600), (56, 56))
    assert text.parse_box("100, 10, 900, 190]") is None
    assert text.parse_box("100, 10, 900, 500]").to_pixels(1000, 600).corners == (100, 0, 900, 300)


sizes = st.tuples(st.integers(20, 3000), st.integers(20, 3000))
box_formats = st.builds(
    BoxFormat,
    order=st.sampled_from(["xyxy", "yxyx"]),
    units=st.sampled_from(["pixels", "thousandths", "fractions"]),
    decimals=st.integers(1, 3),
    padded=st.booleans(),
)
codecs = st.builds(BoxCodec, box_formats, sizes, sizes)


@given(codecs, st.randoms(use_true_random=False))
def test_can_complete_allows_only_valid_boxes(text, rng):
    prefix = ""
    while not prefix.endswith("]"):
        prefix += rng.choice([character for character in "0123456789., ]" if text.can_complete(prefix + character)])
    first, second, third, fourth = json.loads("[" + prefix)
    assert first < third
    assert second < fourth
    assert text.parse_box(prefix) or text.box_format.padded


@given(codecs, st.lists(st.integers(0, 100), min_size=4, max_size=4, unique=True))
def test_format_box_output_is_completable(text, numbers):
    x1, x2, y1, y2 = (number / 100 for number in (*sorted(numbers[:2]), *sorted(numbers[2:])))
    assert text.can_complete(text.format_box(NormalizedBox(x1, y1, x2, y2)))


@pytest.mark.parametrize(
    "prefix", ["-1", "007", "100, ", "5, 5, 5, ", "5, 5, 6, 51", "1, 2, 3]", "1, 2, 3, 4]]", "٣, "]
)
def test_can_complete_rejects_invalid_prefix(prefix):
    assert not BoxCodec(BoxFormat(), (100, 50), (100, 50)).can_complete(prefix)
