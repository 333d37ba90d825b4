"""The meaning of a model's answer to a question that is not about disease."""

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.lexicon import VALUE_ATTRIBUTES, Role, match_terms, normalize_words
from cotbox_clinic.domain.questions import DISEASE_INTENTS, Intent, ParsedQuestion, Polarity
from cotbox_clinic.domain.text import parse_yes_no

# The image's center only approximates the patient's midline, so a side needs this share of the box's width.
_MIN_SIDE_SHARE = 0.8


def parse_answer_values(intent: Intent, answer: str) -> set[str]:
    """Return the organs or attribute values that an open answer gives, or an empty set if it has any other content."""
    terms = match_terms(normalize_words(answer))
    if any(term.role not in (Role.VALUE, Role.ORGAN, Role.ATTRIBUTE, Role.FILLER) for term in terms):
        return set()
    if intent in (Intent.MAIN_ORGAN, Intent.LARGEST_ORGAN):
        return {term.name for term in terms if term.role is Role.ORGAN}
    intent = Intent.BODY_PART if intent is Intent.ORGAN_SYSTEM else intent
    if intent is Intent.BODY_PART and [term.name for term in terms] == ["brain"]:
        return {"head"}
    return {term.name for term in terms if term.role is Role.VALUE and VALUE_ATTRIBUTES[term.name] == intent}


def has_expected_form(question: ParsedQuestion, answer: str) -> bool:
    """Return whether `answer` is one of the answers that `question` admits."""
    if question.intent is Intent.NORMALITY and question.options:
        return answer in question.options
    if question.polarity is not Polarity.UNKNOWN:
        return parse_yes_no(answer) is not None
    if question.intent is Intent.ORGAN_COUNT:
        return answer.isdecimal()
    if question.intent is Intent.ORGAN_LOCATION:
        return question.side not in ("left", "right") or question.side in answer
    return question.intent in DISEASE_INTENTS or bool(parse_answer_values(question.intent, answer))


def describe_position(box: NormalizedBox) -> str:
    """Return the patient's side of a box in a frontal or axial image in the conventional display orientation."""
    left_share = (box.x2 - 0.5) / (box.x2 - box.x1)
    if 1 - _MIN_SIDE_SHARE < left_share < _MIN_SIDE_SHARE:
        return "across the midline"
    return f"on the patient's {'left' if left_share > 0.5 else 'right'}"
