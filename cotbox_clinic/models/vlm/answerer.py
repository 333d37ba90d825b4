"""A vision-language model as the episode's answerer."""

from collections.abc import Callable

import torch
from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.domain.inference import BaselinePrediction
from cotbox_clinic.domain.text import parse_yes_no
from cotbox_clinic.models.cache import LruCache, compute_pixel_key
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.decoding import DecodingSession, DecodingStrategy
from cotbox_clinic.ttt.protocols import ANSWER_PROMPT_TOKENS, DecodedAnswer


class LanguageAnswerer:
    def __init__(
        self, backbone: VlmBackbone, create_strategy: Callable[[Image, str], DecodingStrategy] | None = None
    ) -> None:
        self.backbone = backbone
        self.create_strategy = create_strategy or (lambda view, question: DecodingStrategy(backbone))
        self.instruction = backbone.tokenize_instruction(backbone.manifest.prompts.answer, ANSWER_PROMPT_TOKENS)
        self.sessions: LruCache[LanguageAnswerSession] = LruCache(capacity=4)
        yes, no = (
            {backbone.tokenize_text(space + spelling)[0] for space in ("", " ") for spelling in (word, word.title())}
            for word in ("yes", "no")
        )
        self._yes_tokens, self._no_tokens = (
            sorted(yes - no),
            sorted(no - yes),
        )  # Some tokenizers start both with a lone space.

    def embed_image(self, view: Image) -> Tensor:
        return self.backbone.embed_image(view)

    def compute_answer_probability(self, view: Image, question: str, answer: DecodedAnswer) -> float:
        return self.create_session(view, question).compute_probability(answer, self.create_soft_prompt())

    def create_soft_prompt(self) -> Tensor:
        return self.backbone.create_soft_prompt(ANSWER_PROMPT_TOKENS)

    def create_session(self, view: Image, question: str) -> "LanguageAnswerSession":
        return self.sessions.get_or_compute(
            (compute_pixel_key(view), question),
            lambda: LanguageAnswerSession(
                DecodingSession(view, self.instruction, question, self.create_strategy(view, question))
            ),
        )

    def predict_baseline(self, view: Image, question: str, max_tokens: int) -> BaselinePrediction:
        session = self.create_session(view, question)
        reply, scores = session.decoding.decode_greedy(self.create_soft_prompt(), max_tokens)
        text = session.decode_tokens(reply).text
        yes_no_logits = next(
            (row for token, row in zip(reply, scores, strict=True) if token in self._yes_tokens + self._no_tokens), None
        )
        yes = None
        if parse_yes_no(text) and yes_no_logits is not None:
            yes = (
                (yes_no_logits[self._yes_tokens].logsumexp(0) - yes_no_logits[self._no_tokens].logsumexp(0))
                .cpu()
                .double()
                .sigmoid()
                .item()
            )
        log_probabilities = scores.cpu().double().log_softmax(-1)[range(len(reply)), reply]
        return BaselinePrediction(answer=text, probability=log_probabilities.sum().exp().item(), yes_probability=yes)


class LanguageAnswerSession:
    def __init__(self, decoding: DecodingSession) -> None:
        self.decoding = decoding
        self._last_loss: tuple[DecodedAnswer, Tensor, Tensor] | None = None

    def generate_answer(self, prompt: Tensor, max_tokens: int) -> DecodedAnswer:
        return self.decode_tokens(self.decoding.decode_greedy(prompt, max_tokens)[0])

    def compute_loss(self, answer: DecodedAnswer, prompt: Tensor) -> Tensor:
        # If the box covers the whole image, the crop shares this session and repeats the call.
        if not (self._last_loss and self._last_loss[0] == answer and self._last_loss[1] is prompt):
            self._last_loss = answer, prompt, -self.decoding.compute_log_probabilities(answer.tokens, prompt).mean()
        return self._last_loss[2]

    @torch.no_grad()
    def compute_probability(self, answer: DecodedAnswer, prompt: Tensor) -> float:
        return self.decoding.compute_log_probabilities(answer.tokens, prompt).sum().exp().item()

    def decode_tokens(self, reply: list[int]) -> DecodedAnswer:
        return DecodedAnswer(
            tuple(reply), self.decoding.backbone.tokenizer.decode(reply, skip_special_tokens=True).strip()
        )
