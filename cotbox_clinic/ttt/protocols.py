"""The episode's interface to its two frozen models. A soft prompt is a float32 tensor of (tokens, width)."""

from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.domain.boxes import NormalizedBox

BOX_PROMPT_TOKENS = 24
ANSWER_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class DecodedAnswer:
    tokens: tuple[int, ...]
    text: str


class GroundingSession(Protocol):
    """A grounder's state for one view and one question."""

    def predict_box(self, prompt: Tensor) -> NormalizedBox | None:
        """Return the box, or None if grounding fails."""

    def compute_loss(self, box: NormalizedBox, prompt: Tensor) -> Tensor:
        """Return the mean token loss of `box`."""


class AnswerSession(Protocol):
    """An answerer's state for one view and one question."""

    def generate_answer(self, prompt: Tensor, max_tokens: int) -> DecodedAnswer:
        """Return the greedily decoded answer."""

    def compute_loss(self, answer: DecodedAnswer, prompt: Tensor) -> Tensor:
        """Return the mean token loss of `answer`."""


class Grounder(Protocol):
    def create_soft_prompt(self) -> Tensor: ...

    def create_session(self, view: Image, question: str) -> GroundingSession: ...


class Answerer(Protocol):
    def create_soft_prompt(self) -> Tensor: ...

    def create_session(self, view: Image, question: str) -> AnswerSession: ...
