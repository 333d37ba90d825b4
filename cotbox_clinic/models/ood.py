"""Out-of-distribution detection against sketches of the training images and questions (reference.safetensors)."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from cotbox_clinic.domain.text import split_words

_SKETCH_WIDTH = 384
_NEIGHBOR_COUNT = 5
_THRESHOLD_MARGIN = 1.1
_MAX_WORDS = 24


@dataclass
class OodDetector:
    """The field names are the keys of the file."""

    mean: Tensor
    spread: Tensor
    images: Tensor
    """(images, sketch)"""
    kinds: Tensor
    """For each image, 1 if it is a chest radiograph, 0 if not, and -1 if it is unlabeled."""
    max_distances: Tensor
    """Two thresholds: for other images, and for chest radiographs, which vary much less."""
    vocabulary: Tensor
    """The sorted hashes of the words."""
    questions: Tensor
    """(questions, words): indices into `vocabulary`, padded with its length."""

    @classmethod
    def from_training_data(
        cls, embeddings: Tensor, radiographs: Sequence[bool | None], questions: Iterable[str]
    ) -> "OodDetector":
        bags = [torch.tensor(bag[:_MAX_WORDS]) for bag in sorted({_hash_words(text) for text in questions}) if bag]
        vocabulary = torch.cat(bags).unique()
        indices = pad_sequence([torch.searchsorted(vocabulary, bag) for bag in bags], True, len(vocabulary))
        mean, spread = embeddings.mean(0), embeddings.std(0, correction=0) + 1e-6
        kinds = torch.tensor([-1 if label is None else label for label in radiographs], dtype=torch.int8)
        images = _compute_sketch((embeddings - mean) / spread).half()
        return cls(mean, spread, images, kinds, torch.full((2,), torch.inf), vocabulary, indices.int())

    @classmethod
    def from_file(cls, path: Path) -> "OodDetector":
        return cls(**load_file(path))

    def save_tensors(self, path: Path) -> None:
        save_file(vars(self), path)

    def fit_thresholds(self, embeddings: Sequence[Tensor]) -> None:
        """Set `max_distances` from the 99th percentile of the distances of held-out `embeddings`."""
        distances = torch.tensor([self._compute_neighbor_distance(embedding) for embedding in embeddings])
        radiographs = torch.tensor([self.is_radiograph(embedding) for embedding in embeddings])
        groups = [distances[members] if members.any() else distances for members in (~radiographs, radiographs)]
        self.max_distances = _THRESHOLD_MARGIN * torch.stack([group.quantile(0.99) for group in groups])

    def is_in_distribution(self, embedding: Tensor) -> bool:
        return bool(
            self._compute_neighbor_distance(embedding) <= self.max_distances[int(self.is_radiograph(embedding))]
        )

    def is_radiograph(self, embedding: Tensor) -> bool:
        nearest = self.kinds[self._compute_distances(embedding).argsort()]
        return bool(nearest[nearest >= 0][:_NEIGHBOR_COUNT].float().mean() > 0.5)

    def compute_familiarity(self, question: str) -> float:
        """Return the IDF-weighted cosine similarity to the nearest training question.

        An unknown word has 1.5 times the weight of the rarest known word.
        """
        indices = self.questions.long()
        counts = indices.flatten().bincount(minlength=len(self.vocabulary) + 1)[:-1]
        weights = pad(((1 + len(indices)) / counts).log().square(), (0, 1))
        hashes = torch.tensor(_hash_words(question), dtype=torch.long)
        query = weights * pad(torch.isin(self.vocabulary, hashes), (0, 1))
        unknown = torch.isin(hashes, self.vocabulary, invert=True).sum() * 1.5**2 * weights.max()
        lengths = (weights[indices].sum(1) * (query.sum() + unknown)).sqrt()
        return (query[indices].sum(1) / lengths.clamp(min=1e-6)).max().item()

    def _compute_neighbor_distance(self, embedding: Tensor) -> float:
        """Return the mean distance to the `_NEIGHBOR_COUNT` nearest training images."""
        return self._compute_distances(embedding).sort().values[:_NEIGHBOR_COUNT].mean().item()

    def _compute_distances(self, embedding: Tensor) -> Tensor:
        sketch = _compute_sketch((embedding.cpu().float() - self.mean) / self.spread)
        distances: Tensor = (self.images.float() - sketch).norm(dim=1)
        return distances


def _compute_sketch(standardized: Tensor) -> Tensor:
    """Sum slices of width `_SKETCH_WIDTH`. Unlike PCA, this preserves directions absent from the training data."""
    width = standardized.shape[-1]
    folded: Tensor = pad(standardized, (0, -width % _SKETCH_WIDTH)).unflatten(-1, (-1, _SKETCH_WIDTH))
    return folded.sum(-2) / math.sqrt(width)


def _hash_words(question: str) -> tuple[int, ...]:
    return tuple(sorted({zlib.crc32(word.removesuffix("s").encode()) for word in split_words(question)}))
