"""A question as a bag of hashed words, bigrams and character n-grams. The n-grams tolerate misspellings."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from cotbox_clinic.domain.text import split_words

BUCKETS = 8192


def hash_terms(question: str) -> Tensor:
    words = split_words(question)
    ngrams = [f"#{word} "[start : start + 4] for word in words if len(word) > 4 for start in range(len(word) - 1)]
    bigrams = [" ".join(pair) for pair in pairwise(["^", *words, "$"])]
    return torch.tensor([zlib.crc32(term.encode()) % BUCKETS for term in (*words, *words, *bigrams, *ngrams)])


def hash_wording(question: str) -> str:
    """Return a hash of the sequence of words in `question`."""
    return f"{zlib.crc32(' '.join(split_words(question)).encode()):08x}"


class HashedEmbeddingBag(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        # Terms that do not occur in training stay near zero.
        self.weight = nn.Parameter(torch.randn(BUCKETS, width) * 0.01)
        self.dropout = nn.Dropout(dropout)

    def forward(self, questions: Sequence[Tensor]) -> Tensor:
        """Each question's terms -> (questions, width)"""
        device = self.weight.device
        lengths = torch.tensor([len(terms) for terms in questions], device=device)
        term_weights = self.dropout(lengths.rsqrt().repeat_interleave(lengths))
        return nn.functional.embedding_bag(
            torch.cat(list(questions)).to(device),
            self.weight,
            lengths.cumsum(0) - lengths,
            mode="sum",
            per_sample_weights=term_weights,
        )
