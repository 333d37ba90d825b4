"""Words and phrases of questions and answers."""

import re
from itertools import product

# Phrases are matched after these words have been removed.
SKIPPED_WORDS = frozenset(
    ("a", "an", "the", "any", "is", "are", "look", "looks", "appear", "appears", "appearing", "seem", "seems")
)

Phrase = tuple[str, ...]


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def expand_phrases(*patterns: str) -> list[Phrase]:
    """Return every phrase that the patterns denote: "(left|right|) lung" denotes three."""
    phrases = []
    for pattern in patterns:
        for choice in product(*(part.split("|") for part in re.split(r"[()]", pattern))):
            phrases.append(tuple(word for word in split_words(" ".join(choice)) if word not in SKIPPED_WORDS))
    return phrases


def parse_yes_no(answer: str) -> str | None:
    """Return "yes" or "no" for an answer such as "Yes." or "no, it is clear", and None for "no. 3" or "normal"."""
    match = re.match(r"\s*(yes|no)\s*($|[.,;:!](?!\s*\d))", answer, re.IGNORECASE)
    return match[1].lower() if match else None


def is_denial(answer: str) -> bool:
    """Return True if an open answer states that there is nothing to report."""
    words = r"no|none|not|nothing|nowhere|neither|absent|negative|normal|healthy|unremarkable|clear"
    return re.search(rf"\b({words})\b", answer, re.IGNORECASE) is not None and parse_yes_no(answer) != "yes"
