"""Metrics of answers, and their confidence intervals."""

import re
import string
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Rows = NDArray[np.intp]
_RESAMPLES = 2000


def normalize_answer_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without punctuation and articles."""
    stripped = re.sub(f"[{re.escape(string.punctuation)}]", "", text.lower())
    return [word for word in stripped.split() if word not in ("a", "an", "the")]


def is_exact_match(answer: str, reference: str) -> bool:
    return normalize_answer_words(answer) == normalize_answer_words(reference)


def compute_word_recall(answer: str, reference: str) -> float:
    """Return the fraction of the distinct words of `reference` that `answer` contains."""
    expected = set(normalize_answer_words(reference))
    return len(expected & set(normalize_answer_words(answer))) / max(len(expected), 1)


def compute_word_f1(answer: str, reference: str) -> float:
    actual, expected = set(normalize_answer_words(answer)), set(normalize_answer_words(reference))
    return 2 * len(actual & expected) / max(len(actual) + len(expected), 1)


def compute_auc(scores: Values, present: NDArray[np.bool_]) -> float:
    """Return the probability that a positive outscores a negative, with ties as half. NaN if a class is empty."""
    positives, negatives = scores[present], np.sort(scores[~present])
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.sum() / (2 * len(positives) * len(negatives))) if len(positives) and len(negatives) else np.nan


def compute_balanced_weights(present: NDArray[np.bool_]) -> Values:
    """Return sample weights that sum to 0.5 over each class."""
    return np.where(present, 0.5 / max(present.sum(), 1), 0.5 / max((~present).sum(), 1))


def compute_bootstrap_interval(statistic: Callable[[Rows], float], groups: Sequence[Hashable]) -> tuple[float, float]:
    """Return a seeded 95% cluster bootstrap interval. Rows with equal `groups` values are resampled together."""
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    clusters = [np.array(rows) for rows in members.values()]
    draws = np.random.default_rng(0).integers(len(clusters), size=(_RESAMPLES, len(clusters)))
    values = [statistic(np.concatenate([clusters[index] for index in draw])) for draw in draws]
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)


def fit_logistic(inputs: Values, outcomes: NDArray[np.bool_], weights: Values) -> Values:
    """Return coefficients fitted by Newton's method. A small L2 penalty keeps them finite on separable data."""
    coefficients, ridge = np.zeros(inputs.shape[1]), 0.3 * np.eye(inputs.shape[1])
    for _ in range(50):
        probabilities = (1 + np.tanh(inputs @ coefficients / 2)) / 2
        gradient = inputs.T @ (weights * (probabilities - outcomes)) + ridge @ coefficients
        coefficients -= np.linalg.solve(
            (inputs.T * weights * probabilities * (1 - probabilities)) @ inputs + ridge, gradient
        )
    return coefficients
