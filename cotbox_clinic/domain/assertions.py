"""What an answer asserts, given its question. The rules for a study and the reports share this classification."""

from enum import Enum, auto

from cotbox_clinic.domain.questions import DISEASE_INTENTS, Intent, ParsedQuestion, indicates_finding, parse_question
from cotbox_clinic.domain.text import is_denial, parse_yes_no, split_words

ORGAN_INTENTS = (Intent.ORGAN_PRESENCE, Intent.ORGAN_LOCATION, Intent.ORGAN_COUNT)
# A longer denial, such as "effusion but no mass", may also report a finding.
MAX_DENIAL_WORDS = 2


class Assertion(Enum):
    POSITIVE = auto()
    """A finding or an abnormality is present."""
    NEGATIVE = auto()
    """The finding, abnormality or organ that was asked about is absent."""
    DESCRIPTIVE = auto()
    """A property that one image can show and that is not a finding, such as the modality or an organ's location."""
    UNKNOWN = auto()


def classify_answer(question: str, answer: str) -> Assertion:
    parsed = parse_question(question)
    is_present = indicates_finding(parsed, answer)
    if is_present is None:
        return Assertion.UNKNOWN
    if parsed.intent not in DISEASE_INTENTS:
        is_absent = parsed.intent in ORGAN_INTENTS and (is_denial(answer) or split_words(answer) == ["0"])
        return Assertion.NEGATIVE if is_absent else Assertion.DESCRIPTIVE
    if not _is_conclusive(parsed, answer, is_present):
        return Assertion.UNKNOWN
    return Assertion.POSITIVE if is_present else Assertion.NEGATIVE


def _is_conclusive(question: ParsedQuestion, answer: str, is_present: bool) -> bool:
    """Return False if `answer` is compatible with both the presence and the absence of the finding."""
    words, qualifiers = split_words(answer), set(question.qualifiers) - {"sign"}
    # "No" to "is there a large effusion?" or to "is it bilateral?" does not exclude an effusion.
    if "change" in qualifiers or (not is_present and (qualifiers or question.side == "bilateral")):
        return False
    if question.intent in (Intent.PRESENCE, Intent.NORMALITY):
        return parse_yes_no(answer) is not None or words in (["normal"], ["abnormal"])
    return is_present or len(words) <= MAX_DENIAL_WORDS
