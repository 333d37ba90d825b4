"""The question parser. A question is understood only if every one of its words is accounted for."""

import re
import unicodedata
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from cotbox_clinic.domain.findings import FINDINGS
from cotbox_clinic.domain.lexicon import (
    NEGATION_WORDS,
    SIDE_WORDS,
    VALUE_ATTRIBUTES,
    Role,
    Term,
    match_terms,
    normalize_words,
)
from cotbox_clinic.domain.text import is_denial, parse_yes_no, split_words


class Intent(StrEnum):
    """What a question asks for. The values are stored in trails and calibrations."""

    PRESENCE = "presence"
    SIDE = "side"
    LOCATION = "location"
    NORMALITY = "normality"
    LIST_FINDINGS = "list_findings"
    MODALITY = "modality"
    WEIGHTING = "weighting"
    PLANE = "plane"
    VIEW = "view"
    BODY_PART = "body_part"
    SEX = "sex"
    ORGAN_SYSTEM = "organ_system"
    MAIN_ORGAN = "main_organ"
    LARGEST_ORGAN = "largest_organ"
    ORGAN_PRESENCE = "organ_presence"
    ORGAN_LOCATION = "organ_location"
    ORGAN_COUNT = "organ_count"
    COMPOUND = "compound"
    UNKNOWN = "unknown"


DISEASE_INTENTS = frozenset((Intent.PRESENCE, Intent.SIDE, Intent.LOCATION, Intent.NORMALITY, Intent.LIST_FINDINGS))


class Polarity(StrEnum):
    """The meaning of "yes": the finding or abnormality is present (POSITIVE), or it is absent (NEGATIVE).

    UNKNOWN is the polarity of open questions, and of wordings such as "isn't there ...?" that can be read both ways.
    """

    POSITIVE = "positive"
    NEGATIVE = "negative"
    UNKNOWN = "unknown"


class ParsedQuestion(BaseModel):
    """The meaning of a question. Equivalent wordings differ at most in `polarity`, `options` and `premises`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    intent: Intent
    finding_id: str | None = None
    polarity: Polarity = Polarity.UNKNOWN
    side: Literal["left", "right", "bilateral"] | None = Field(None, description="The patient's side.")
    qualifiers: tuple[str, ...] = Field((), description="Further restrictions: size, zone, change, sign and others.")
    subject: str | None = Field(None, description='The organ asked about, or the value to confirm, such as "ct".')
    options: tuple[str, ...] = Field((), description="The alternatives that the question offers.")
    premises: tuple[str, ...] = Field((), description='What it assumes of the image, such as "chest" or "pa".')

    @property
    def is_understood(self) -> bool:
        return self.intent not in (Intent.UNKNOWN, Intent.COMPOUND)

    def format_answer(self, is_present: bool) -> str:
        """Return the answer to a PRESENCE or NORMALITY question, given whether what it asks about is present."""
        if self.options:
            return "abnormal" if is_present else "normal"
        return "yes" if is_present != (self.polarity is Polarity.NEGATIVE) else "no"


def indicates_finding(question: ParsedQuestion, answer: str) -> bool | None:
    """Return whether `answer` reports a disease or a device, or None if that cannot be determined."""
    if not question.is_understood:
        return None
    if question.intent not in DISEASE_INTENTS:
        return False
    word = parse_yes_no(answer)
    if word is None or question.intent not in (Intent.PRESENCE, Intent.NORMALITY):
        return not is_denial(answer)
    if question.polarity is Polarity.UNKNOWN or question.options:
        return None
    return (word == "yes") == (question.polarity is Polarity.POSITIVE)


_NOT_UNDERSTOOD = ParsedQuestion(intent=Intent.UNKNOWN)
# Symbols such as "+", "<" or an arrow carry meaning, and splitting into words would drop them.
_UNKNOWN_SYMBOL = re.compile(r"""[^\w\s?.,;:!'"()/\-\u2010-\u2014\u2018\u2019\u201c\u201d]""")
# Idioms are rewritten in this order, on the words joined by single spaces.
_REWRITES = [
    (re.compile(rf"\b(?:{pattern})\b"), replacement)
    for pattern, replacement in (
        (r"(?:answer )?(?:yes (?:or )?no|y n)|or not?$|(?:present|presence) or (?:absent|absence)", ""),
        (r"is are|are is", "is"),
        # "Rule out" is a request to look, unless a modal verb asks whether the finding can be excluded.
        (r"(?:need|want|like) to (?:rule out|exclude)", "check"),
        (
            r"^((?:(?!(?:can|could|would|may|might|do|does|did|able|possible|not?)\b)\w+ )*)(?:rule out|exclude)",
            r"\1check",
        ),
        (r"^ro|r o(?= \w)", "check"),
        (r"rule[ds]? out|excludes|(?:free|clear) (?:of|from)|negative for", "excluded"),
        (r"(?:is|are|does|do)n t|isnt|arent|doesnt", "not not"),
        (r"nothing", "no"),
        (r"b l|(?:left and (?:the )?right|right and (?:the )?left)", "bilateral"),
        (r"bibasilar|bibasal", "bilateral basal"),
        (r"([lr])[uml]l", r"\1 lobe"),
        (r"cxr", "chest radiograph"),
        (r"in view", "visible"),
        (r"to be|belong to$", ""),
        (r"^(?:finding|impression|diagnosis)$", "what finding"),
        (r"heart (?:is )?(mildly|slightly|moderately|markedly|severely) enlarged", r"\1 enlarged heart"),
        (r"brain (ct|mri?)", r"head \1"),
        (r"(ct|mri?|study) of the brain", r"\1 of the head"),
        (r"what is this an? (?:image|picture|scan) of", "what body part"),
        (r"how (?:was|is) (?:this|the) (?:image|scan|picture) (?:taken|acquired)", "what modality"),
        (r"^what (?:does|do|can) (.*) (?:show|see)( (?:in|on) .*|$)", r"what finding \1\2"),
        (r"(?:do|are) the organ in the image (?:exist )?in the", "is this the"),
    )
]
_WHICH_SIDE = re.compile(
    r"\b(?:(?:which|what) (?:side|(?:lung|hemithorax)(?= (?:is|are|has|does|show|contain)\b))"
    r"|laterality|unilateral or bilateral"
    r"|(?:left|right) (?:side |sided |lung )?or (?:on )?(?:the )?(?:left|right))\b"
)
# "Right" and "left" as a tag question, as "remaining", or as a side of the image and not of the patient.
_AMBIGUOUS_SIDE = re.compile(
    r"^(?:is|are|was|were|there|no|any|do|does|can|has|have)\b.*(?<! the)(?<! on)(?<! s) (?:left|right)$"
    r"|(?<! the)(?<! on)(?<! s) (?:left|right) (?:in|on|at|within|from)\b"
    r"|\b(?:my|our|(?:image|picture|film|scan|screen)(?: s)?) (?:left|right)(?: side|$)"
    r"|\b(?:left|right) (?:side )?(?:now|here|there"
    r"|of (?:the |this )?(?:chest )?(?:image|picture|photo|film|scan|screen|slice|x ray|xray|radiograph))\b"
)
# A speaker can mean "yes" either way in reply to these.
_AMBIGUOUS_POLARITY = re.compile(
    r"\b(?:is|are) (?:there|it|this|that) not\b|\b(?:do|does|can) (?:you|we|he|she|it|(?:the|this) \w+) not\b"
    r"|^no (?:is|are|do|does|can)\b|\b(?:no|not)$"
    r"|\b(?:(?:could|would) you|please|pls|kindly)(?: \w+)? excluded?\b|^(?:could|would) you\b.*\bexcluded?\b"
)
# With a negative polarity these deny the finding on each side: "are both lungs free of effusion?".
_EACH_SIDE = re.compile(r"\b(?:both|bilaterally)\b|\bbilat(?:eral)?(?: lung\b|$)")
# These ask what an image could show, and not what this one shows.
_HYPOTHETICAL = re.compile(r"^would (?!(?:you|like)\b)|^(?:can|could) (?!(?:you|we|i)\b).*\bdetect\b")
# The symptoms with which a request starts, as in "cough and fever, ?pneumonia".
_INDICATION = re.compile(
    r"^(?:(?:cough|fever|sob|dyspno?ea|shortness of breath|chest pain|hypoxia)(?:\s*(?:,|/|and\b)\s*)?)+\s*[,.;:]",
    re.IGNORECASE,
)
_ASKS_VISIBILITY = re.compile(
    r"^(?:is|are|do|does|can)\b.*\b(?:contain|include|included|there|visible|visuali[sz]ed|see|seen|shown?|appear|exist"
    r"|present|in (?:this|the) (?:image|picture|slice|scan))\b"
)


@dataclass(frozen=True)
class _Analysis:
    """The parts of a question, before they are checked against the form of an intent."""

    text: str
    terms: list[Term]
    side: str | None
    negation_count: int
    interrogative: str | None

    def get_names(self, role: Role) -> list[str]:
        return list(dict.fromkeys(term.name for term in self.terms if term.role is role))

    def has_only(self, *roles: Role) -> bool:
        return all(term.role in (*roles, Role.FILLER, Role.INTERROGATIVE, Role.VALUE) for term in self.terms)

    def get_polarity(self, states_absence: bool) -> Polarity:
        if self.interrogative or self.negation_count > 1 or _AMBIGUOUS_POLARITY.search(self.text):
            return Polarity.UNKNOWN
        return Polarity.NEGATIVE if states_absence != bool(self.negation_count) else Polarity.POSITIVE

    def build_question(self, intent: Intent, **fields: object) -> ParsedQuestion:
        defaults = {
            "side": self.side,
            "qualifiers": sorted(self.get_names(Role.QUALIFIER)),
            "premises": sorted(self.get_names(Role.VALUE)),
        }
        if fields.get("polarity") is Polarity.NEGATIVE and _EACH_SIDE.search(self.text) and " not " not in self.text:
            defaults["side"] = None
        return ParsedQuestion.model_validate({"intent": intent, **defaults, **fields})


@lru_cache(maxsize=1024)
def parse_question(text: str) -> ParsedQuestion:
    """Return the meaning of `text`. Its intent is UNKNOWN or COMPOUND if it is not one question that is understood."""
    analysis = _analyze_text(unicodedata.normalize("NFKC", text))
    if analysis is None:
        return _NOT_UNDERSTOOD
    if analysis.get_names(Role.FINDING):
        return _parse_finding_question(analysis)
    if analysis.get_names(Role.NORMAL) or analysis.get_names(Role.ABNORMAL):
        return _parse_normality_question(analysis)
    if analysis.negation_count:
        return _NOT_UNDERSTOOD
    organs = analysis.get_names(Role.ORGAN)
    return _parse_organ_question(analysis) if organs else _parse_attribute_question(analysis)


def _analyze_text(text: str) -> _Analysis | None:
    if _UNKNOWN_SYMBOL.search(text) or re.search(r",\s*right\W*$", text, re.IGNORECASE):
        return None
    text = " ".join(normalize_words(_INDICATION.sub("", text)))
    for pattern, replacement in _REWRITES:
        text = " ".join(pattern.sub(replacement, text).split())
    text, side_question_count = _WHICH_SIDE.subn("", text)
    words = split_words(text)
    sides = {SIDE_WORDS[word] for word in words if word in SIDE_WORDS}
    terms = match_terms([word for word in words if word not in SIDE_WORDS and word not in NEGATION_WORDS])
    interrogatives = {term.name for term in terms if term.role is Role.INTERROGATIVE}
    interrogatives |= {"which_side"} if side_question_count else set()
    if len(sides) > 1 or len(interrogatives) > 1 or _AMBIGUOUS_SIDE.search(text) or _HYPOTHETICAL.search(text):
        return None
    if any(term.role is Role.UNKNOWN for term in terms):
        return None
    negation_count = sum(word in NEGATION_WORDS for word in words)
    return _Analysis(
        " ".join(words), terms, min(sides, default=None), negation_count, min(interrogatives, default=None)
    )


def _parse_finding_question(analysis: _Analysis) -> ParsedQuestion:
    term, *others = (candidate for candidate in analysis.terms if candidate.role is Role.FINDING)
    if others:
        return ParsedQuestion(intent=Intent.COMPOUND)
    finding = FINDINGS[term.name]
    intents = {None: Intent.PRESENCE, "where": Intent.LOCATION, "which_side": Intent.SIDE}
    intent = intents.get(analysis.interrogative)
    organs = {finding.site, "lung"} if finding.has_side else {finding.site}
    attributes = {VALUE_ATTRIBUTES[value] for value in analysis.get_names(Role.VALUE) if value != "chest"}
    if (
        intent is None
        # "Edema of the neck" is not the catalog's pulmonary edema.
        or (finding.is_thoracic and attributes == {"body_part"})
        or not analysis.has_only(Role.FINDING, Role.ORGAN, Role.QUALIFIER, Role.POSITIONING, Role.ATTRIBUTE)
        or not organs.issuperset(analysis.get_names(Role.ORGAN))
        or not {"view"}.issuperset(analysis.get_names(Role.ATTRIBUTE))
        or (not finding.has_side and (analysis.side or intent is Intent.SIDE))
        or (intent is not Intent.PRESENCE and (analysis.negation_count or term.is_negated))
    ):
        return _NOT_UNDERSTOOD
    qualifiers = sorted(analysis.get_names(Role.QUALIFIER) + ["sign"] * term.is_sign)
    polarity = analysis.get_polarity(term.is_negated)
    return analysis.build_question(intent, finding_id=finding.id, polarity=polarity, qualifiers=qualifiers)


def _parse_normality_question(analysis: _Analysis) -> ParsedQuestion:
    roles = [term.role for term in analysis.terms if term.role in (Role.NORMAL, Role.ABNORMAL, Role.CONJUNCTION)]
    organs = analysis.get_names(Role.ORGAN)
    # "Is the image clear?" asks about its quality.
    asks_quality = "clear" in analysis.get_names(Role.NORMAL) and not re.search(r"\b(lung|chest)\b", analysis.text)
    if not analysis.has_only(*roles, Role.ORGAN, Role.QUALIFIER, Role.POSITIONING) or len(organs) > 1 or asks_quality:
        return _NOT_UNDERSTOOD
    subject = min(organs, default=None)
    if analysis.interrogative:
        intents = {"what": Intent.LIST_FINDINGS, "where": Intent.LOCATION, "which_side": Intent.SIDE}
        if roles == [Role.ABNORMAL] and analysis.interrogative in intents and not analysis.negation_count:
            return analysis.build_question(intents[analysis.interrogative], subject=subject)
    elif roles in ([Role.NORMAL], [Role.ABNORMAL]):
        polarity = analysis.get_polarity(roles == [Role.NORMAL])
        return analysis.build_question(Intent.NORMALITY, subject=subject, polarity=polarity)
    elif len(roles) == len(set(roles)) == 3 and not analysis.negation_count:
        options = ("abnormal", "normal")
        return analysis.build_question(Intent.NORMALITY, subject=subject, polarity=Polarity.POSITIVE, options=options)
    return _NOT_UNDERSTOOD


def _parse_organ_question(analysis: _Analysis) -> ParsedQuestion:
    organ, *others = analysis.get_names(Role.ORGAN)
    if others or not analysis.has_only(Role.ORGAN):
        return _NOT_UNDERSTOOD
    if analysis.interrogative == "where":
        return analysis.build_question(Intent.ORGAN_LOCATION, subject=organ)
    if analysis.interrogative == "how_many" and not analysis.side:
        return analysis.build_question(Intent.ORGAN_COUNT, subject=organ)
    if analysis.interrogative is None and _ASKS_VISIBILITY.search(analysis.text):
        return analysis.build_question(Intent.ORGAN_PRESENCE, subject=organ, polarity=Polarity.POSITIVE)
    return _NOT_UNDERSTOOD


def _parse_attribute_question(analysis: _Analysis) -> ParsedQuestion:
    values, named_attributes = analysis.get_names(Role.VALUE), analysis.get_names(Role.ATTRIBUTE)
    if not analysis.has_only(Role.ATTRIBUTE, Role.CONJUNCTION) or analysis.side or len(named_attributes) > 1:
        return _NOT_UNDERSTOOD
    # "Is this a PA chest radiograph?" asks about the most specific attribute, and assumes the others.
    attributes = [VALUE_ATTRIBUTES[value] for value in values]
    precedence = ("sex", "view", "weighting", "plane", "modality", "body_part")
    candidates = [name for name in precedence if name in attributes]
    candidates.sort(key=attributes.count, reverse=True)
    attribute = next(iter(named_attributes if analysis.interrogative else candidates), None)
    if attribute is None or analysis.interrogative not in (None, "what"):
        return _NOT_UNDERSTOOD
    asked_values = sorted(value for value in values if VALUE_ATTRIBUTES[value] == attribute)
    premises = sorted(set(values) - set(asked_values))
    has_options = len(asked_values) > 1 and " or " in analysis.text and " and " not in analysis.text
    if has_options or (analysis.interrogative and not asked_values and not analysis.get_names(Role.CONJUNCTION)):
        return analysis.build_question(Intent(attribute), options=asked_values, premises=premises)
    is_request = re.search(r"\b(check|assess|eval|evaluate|screen|please)\b", analysis.text)
    if len(asked_values) > 1 or analysis.interrogative or analysis.get_names(Role.CONJUNCTION) or is_request:
        return _NOT_UNDERSTOOD
    return analysis.build_question(
        Intent(attribute), subject=asked_values[0], polarity=Polarity.POSITIVE, premises=premises
    )
