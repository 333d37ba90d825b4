"""Conservative correction of typing errors: a word that could be meant as two different words is left as it is."""

from dataclasses import dataclass

_MIN_LENGTH = 5
_MIN_LENGTH_FOR_SUBSTITUTION = 7
_MIN_LENGTH_FOR_TWO_EDITS = 11


@dataclass(frozen=True)
class SpellingCorrector:
    vocabulary: set[str]
    confusable_words: set[str]
    """Correctly spelled words outside `vocabulary`. A word at least as close to one of these is not corrected."""
    filler_words: set[str]
    """Words of `vocabulary` that the parser ignores. Correcting "prevent" to "present" would hide its meaning, so a
    substitution or a second edit never leads to one of these."""

    def correct_word(self, word: str) -> str:
        """Return the word of the vocabulary that `word` is, is the plural of, or misspells; otherwise `word`."""
        if word in self.vocabulary:
            return word
        singular = word.removesuffix("s")
        if len(singular) > 2 and singular in self.vocabulary:
            return singular
        if len(word) < _MIN_LENGTH or not word.isalpha():
            return word
        corrected = self._find_nearest_word(word) or self._find_nearest_word(singular)
        return corrected if corrected in self.vocabulary else word

    def _find_nearest_word(self, word: str) -> str:
        """Return the only known word within the allowed edit distance of `word` that is nearest to it, or ""."""
        max_distance = 2 if len(word) >= _MIN_LENGTH_FOR_TWO_EDITS else 1
        distances = {
            candidate: compute_edit_distance(word, candidate)
            for candidate in self.vocabulary | self.confusable_words
            if abs(len(candidate) - len(word)) <= max_distance and len(set(word) - set(candidate)) <= max_distance
        }
        distance = min(distances.values(), default=max_distance + 1)
        nearest = [candidate for candidate in distances if distances[candidate] == distance]
        # A different first letter is often a prefix that changes the meaning, as in "afebrile" or "unenlarged".
        if distance > max_distance or len(nearest) > 1 or nearest[0][0] != word[0] or len(nearest[0]) < _MIN_LENGTH:
            return ""
        is_substitution = len(word) == len(nearest[0]) and sorted(word) != sorted(nearest[0])
        if nearest[0] in self.filler_words and (is_substitution or distance > 1):
            return ""
        return "" if is_substitution and len(word) < _MIN_LENGTH_FOR_SUBSTITUTION else nearest[0]


def compute_edit_distance(first: str, second: str) -> int:
    """Return the number of insertions, deletions, substitutions and adjacent transpositions between two words."""
    rows = [list(range(len(second) + 1))]
    for i, character in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (character != other))
            if i > 1 and j > 1 and character == second[j - 2] and first[i - 2] == other:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
