"""Self-tests of a model with the user's weights, device and precision."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.log_suppression import silence_transformers
from cotbox_clinic.models.vlm.answerer import LanguageAnswerer
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.decoding import DecodingSession, DecodingStrategy
from cotbox_clinic.models.vlm.grounder import LanguageGrounder
from cotbox_clinic.models.vlm.predictor import ModelPredictor

QUESTION = "Where is the left lung?"
# A question with a long answer, since a wrong position or mask may not show in the first token.
_LONG_QUESTION = "What does this image show, in detail?"
_MAX_TOKENS = 24
# On a token's log-probability. The cached and stock paths sum in different orders, so they round differently.
_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.1, torch.bfloat16: 0.5}


@dataclass(frozen=True)
class SelfTestResult:
    name: str
    passed: bool
    detail: str


def run_self_tests(predictor: ModelPredictor) -> Iterator[SelfTestResult]:
    view, answerer, grounder = create_phantom(), predictor.answerer, predictor.grounder
    if isinstance(answerer, LanguageAnswerer):
        yield _compare_with_stock("answer tokens", answerer.backbone, view, answerer.instruction)
    if isinstance(grounder, LanguageGrounder):
        yield _compare_with_stock("grounder tokens", grounder.backbone, view, grounder.instruction)

    prompt = answerer.create_soft_prompt().requires_grad_()
    answer_session = answerer.create_session(view, QUESTION)
    yield _check_gradient(
        "answer gradient",
        answer_session.compute_loss(answer_session.generate_answer(prompt, _MAX_TOKENS), prompt),
        prompt,
    )
    prompt = grounder.create_soft_prompt().requires_grad_()
    grounding_session = grounder.create_session(view, QUESTION)
    yield _check_gradient(
        "box gradient", grounding_session.compute_loss(NormalizedBox(0.55, 0.2, 0.8, 0.8), prompt), prompt
    )

    if box := grounding_session.predict_box(prompt):
        yield SelfTestResult(
            "box", True, f"{list(box.to_pixels(*view.size).corners)} of {view.width} x {view.height} pixels"
        )
    else:
        yield SelfTestResult("box", False, "the model's box lies outside the image; check [box] in its adapter.toml")


def measure_episode(predictor: ModelPredictor) -> tuple[SelfTestResult, float | None]:
    """Run one episode on an uncached image. Return the result and its duration in seconds, or None if it failed."""
    start = time.perf_counter()
    try:
        epochs = predictor.predict_ignoring_scope(
            create_phantom().rotate(2), QUESTION, ImageMetadata(), predictor.settings
        ).epochs
    except ClinicError as error:
        return SelfTestResult("episode", False, str(error)), None
    seconds = time.perf_counter() - start
    return SelfTestResult("episode", True, f"{seconds:.1f} s per question, with {len(epochs)} epochs"), seconds


def create_phantom() -> Image.Image:
    """Return a synthetic chest radiograph with unequal width and height."""
    image = Image.new("L", (640, 480), 10)
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((90, 40, 550, 520), 120, fill=170)
    draw.ellipse((130, 90, 295, 400), fill=50)
    draw.ellipse((345, 90, 510, 400), fill=50)
    draw.ellipse((270, 250, 420, 410), fill=200)
    return image.filter(ImageFilter.GaussianBlur(6)).convert("RGB")


def build_stock_inputs(
    backbone: VlmBackbone, view: Image.Image, text_tokens: list[int]
) -> tuple[dict[str, Tensor], int]:
    """Return the stock model's inputs for `view` followed by `text_tokens`, and the index at which the text starts."""
    inputs = backbone.build_image_inputs(view)
    start = inputs["input_ids"].shape[1]
    text_ids = torch.tensor([text_tokens], device=backbone.device)
    for name, filler in (
        ("input_ids", text_ids),
        ("attention_mask", 1),
        ("token_type_ids", 0),
        ("mm_token_type_ids", 0),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(text_ids) + filler], dim=1)
    return inputs, start


@torch.no_grad()
@silence_transformers()
def _compare_with_stock(name: str, backbone: VlmBackbone, view: Image.Image, instruction: list[int]) -> SelfTestResult:
    inputs, _ = build_stock_inputs(backbone, view, instruction + backbone.tokenize_question(_LONG_QUESTION))
    stock = backbone.model.generate(
        **inputs,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        max_new_tokens=_MAX_TOKENS,
        eos_token_id=sorted(backbone.stop_tokens),
        output_logits=True,
        return_dict_in_generate=True,
    )
    stock_tokens = stock.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    expected = torch.cat(stock.logits).float().log_softmax(-1)  # (tokens, vocabulary)
    session, prompt = (
        DecodingSession(view, instruction, _LONG_QUESTION, DecodingStrategy(backbone)),
        backbone.create_soft_prompt(len(instruction)),
    )
    tokens = session.decode_greedy(prompt, _MAX_TOKENS)[0]
    error = (
        (session.compute_log_probabilities(stock_tokens, prompt) - expected[range(len(stock_tokens)), stock_tokens])
        .abs()
        .max()
        .item()
    )
    tolerance = _TOLERANCE[backbone.model.dtype]
    if not error <= tolerance:
        return SelfTestResult(
            name, False, f"log-probabilities differ from stock generate by {error:.2g}, over {tolerance}"
        )
    if tokens == stock_tokens:
        return SelfTestResult(
            name, True, f"all {len(tokens)} equal stock generate; log-probabilities within {error:.1g}"
        )
    index = next(index for index, (one, other) in enumerate(zip(tokens, stock_tokens, strict=False)) if one != other)
    if expected[index, stock_tokens[index]] - expected[index, tokens[index]] <= tolerance:
        return SelfTestResult(
            name, True, f"the first {index} equal stock generate, and the next is a tie within rounding"
        )
    return SelfTestResult(name, False, f"token {index + 1} differs from stock generate")


def _check_gradient(name: str, loss: Tensor, prompt: Tensor) -> SelfTestResult:
    norm = torch.autograd.grad(loss, prompt)[0].norm()
    if not norm.isfinite():
        return SelfTestResult(name, False, "not finite; set precision to float32")
    return SelfTestResult(name, True, f"finite, with norm {norm:.2g}")
