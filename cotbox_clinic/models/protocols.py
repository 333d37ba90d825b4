"""The interface that `ModelPredictor` requires of an answerer, in addition to that of the episode."""

from typing import Protocol

from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.domain.inference import BaselinePrediction
from cotbox_clinic.ttt.protocols import Answerer, DecodedAnswer


class ScoringAnswerer(Answerer, Protocol):
    def predict_baseline(self, view: Image, question: str, max_tokens: int) -> BaselinePrediction:
        """Return the answer of the unadapted model."""

    def compute_answer_probability(self, view: Image, question: str, answer: DecodedAnswer) -> float:
        """Return the probability of `answer` under the unadapted model."""

    def embed_image(self, view: Image) -> Tensor:
        """Return a vector of fixed length, for out-of-distribution detection."""
