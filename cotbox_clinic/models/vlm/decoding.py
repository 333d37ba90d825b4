"""Cached decoding of one question about one image, under a soft prompt that changes between epochs."""

from collections.abc import Sequence

import torch
from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.models.vlm.backbone import VlmBackbone


class DecodingStrategy:
    """Adjusts logits, selects tokens and ends a reply. This base class is unconstrained greedy decoding."""

    draft: Sequence[int] = ()
    """Speculative first tokens of the reply. They affect the number of forward passes, but not the result."""

    def __init__(self, backbone: VlmBackbone) -> None:
        self.backbone = backbone

    def adjust_logits(self, reply: Sequence[int], logits: Tensor) -> Tensor:
        """Return the next token's logits, for both decoding and the loss."""
        return logits

    def select_token(self, reply: Sequence[int], scores: Tensor) -> int:
        return int(scores.argmax())

    def is_complete(self, reply: Sequence[int]) -> bool:
        return reply[-1] in self.backbone.stop_tokens


class DecodingSession:
    def __init__(self, view: Image, instruction: list[int], question: str, strategy: DecodingStrategy) -> None:
        self.backbone = strategy.backbone
        self.strategy = strategy
        self._prefix = self.backbone.get_prefix(view)
        self._instruction = self.backbone.embed_tokens(instruction)
        self._question = self.backbone.embed_tokens(self.backbone.tokenize_question(question))
        self._draft = list(strategy.draft)
        self._last_result: tuple[Tensor, int, list[int], Tensor] | None = None

    @torch.no_grad()
    def decode_greedy(self, prompt: Tensor, max_tokens: int) -> tuple[list[int], Tensor]:
        """Return the reply's tokens and the (tokens, vocabulary) logits from which they were selected."""
        if not (self._last_result and self._last_result[1] == max_tokens and self._last_result[0].equal(prompt)):
            self._last_result = (prompt.clone(), max_tokens, *self._decode_with_draft(prompt, max_tokens))
            self._draft = self._last_result[2][:-1]
        return self._last_result[2:]

    def compute_log_probabilities(self, reply: Sequence[int], prompt: Tensor) -> Tensor:
        """Return the log-probability of each token of `reply`, given the preceding tokens."""
        logits = self.backbone.compute_logits(
            self._prefix.copy_cache(),
            self._prefix.next_position,
            self._build_embeddings(prompt, reply[:-1]),
            len(reply),
        )
        scores = torch.stack([self.strategy.adjust_logits(reply[:index], row) for index, row in enumerate(logits)])
        return scores.log_softmax(-1)[range(len(reply)), list(reply)]

    def _decode_with_draft(self, prompt: Tensor, max_tokens: int) -> tuple[list[int], Tensor]:
        """Verify the draft in one forward pass, then decode token by token from the first mismatch."""
        reply: list[int] = []
        step_logits: list[Tensor] = []
        input_tokens: list[int] = self._draft
        cache, pending_embeddings = self._prefix.copy_cache(), self._build_embeddings(prompt, input_tokens)
        position = self._prefix.next_position
        while True:
            for logits in self.backbone.compute_logits(
                cache, position, pending_embeddings, len(input_tokens) - len(reply) + 1
            ):
                step_logits.append(self.strategy.adjust_logits(reply, logits))
                reply.append(self.strategy.select_token(reply, step_logits[-1]))
                if len(reply) == max_tokens or self.strategy.is_complete(reply):
                    return reply, torch.stack(step_logits)
                if reply != input_tokens[: len(reply)]:
                    break
            if len(reply) > len(input_tokens):
                position, pending_embeddings = (
                    position + len(pending_embeddings),
                    self.backbone.embed_tokens(reply[-1:]),
                )
            else:  # The cache contains rejected tokens, and a sliding-window cache cannot be rolled back.
                cache, position, pending_embeddings = (
                    self._prefix.copy_cache(),
                    self._prefix.next_position,
                    self._build_embeddings(prompt, reply),
                )
            input_tokens = list(reply)

    def _build_embeddings(self, prompt: Tensor, reply: Sequence[int]) -> Tensor:
        instruction = (self._instruction + prompt).to(self._instruction.dtype)
        return torch.cat([instruction, self._question, self.backbone.embed_tokens(list(reply))])
