"""Classifies over the training answers, from the question and the other heads' outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cotbox_clinic.models.compact.features import CHANNELS
from cotbox_clinic.models.compact.text_features import HashedEmbeddingBag

MEMBERS = 3
FACTS_PER_TARGET = 6
_EMBEDDING_WIDTH = 40
_WIDTH = 256


class AnswerNetwork(nn.Module):
    def __init__(self, target_count: int, answer_count: int, finding_count: int) -> None:
        super().__init__()
        self.bag = HashedEmbeddingBag(_EMBEDDING_WIDTH, dropout=0.1)
        self.asked = nn.Sequential(nn.Linear(_EMBEDDING_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 4 * _WIDTH))
        self.appearance = nn.Sequential(nn.Dropout(0.3), nn.Linear(CHANNELS, _WIDTH))
        self.found = nn.Sequential(nn.Dropout(0.15), nn.Linear(target_count * FACTS_PER_TARGET + finding_count, _WIDTH))
        self.named = nn.Linear(FACTS_PER_TARGET, _WIDTH)
        self.output = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.GELU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.GELU(),
            nn.Dropout(0.2),
            nn.Linear(_WIDTH, answer_count),
        )

    def forward(
        self, questions: Sequence[Tensor], target_weights: Tensor, appearance: Tensor, facts: Tensor, findings: Tensor
    ) -> Tensor:
        """`target_weights` is (batch, targets), `facts` (batch, targets, facts). The question gates each source."""
        question_features, *gates = self.asked(self.bag(questions)).chunk(4, dim=-1)
        sources = (
            self.appearance(appearance),
            self.found(torch.cat([facts.flatten(1), findings], dim=1)),
            self.named((target_weights[..., None] * facts).sum(1)),
        )
        logits: Tensor = self.output(
            question_features + sum((1 + gate) * source for gate, source in zip(gates, sources, strict=True))
        )
        return logits
