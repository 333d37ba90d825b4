"""One wording for each meaning, so that a language model gives equivalent questions the same result.

Where SLAKE has a template for a meaning, the canonical wording is that template.
"""

from dataclasses import dataclass

from cotbox_clinic.domain.findings import FINDINGS
from cotbox_clinic.domain.inference import BaselinePrediction
from cotbox_clinic.domain.questions import Intent, ParsedQuestion, Polarity
from cotbox_clinic.domain.text import parse_yes_no

_OPEN_QUESTIONS = {
    Intent.MODALITY: "What modality is used to take this image?",
    Intent.WEIGHTING: "What is the mr weighting in this image?",
    Intent.PLANE: "What is the scanning plane of this image?",
    Intent.VIEW: "What view is this?",
    Intent.BODY_PART: "Which part of the body does this image belong to?",
    Intent.ORGAN_SYSTEM: "What organ system is pictured?",
    Intent.SEX: "What is the patient's sex?",
    Intent.MAIN_ORGAN: "What is the main organ in the image?",
    Intent.LARGEST_ORGAN: "What is the largest organ in the picture?",
    Intent.LIST_FINDINGS: "What diseases are included in the picture?",
    Intent.LOCATION: "Where is/are the abnormality located?",
    Intent.SIDE: "Which side is abnormal?",
}
_SUBJECT_TEMPLATES = {
    Intent.MODALITY: "Is this {}?",
    Intent.WEIGHTING: "Is this an MRI image with {} weighted?",
    Intent.PLANE: "Is this a {} plane?",
    Intent.VIEW: "Is this a {} film?",
    Intent.BODY_PART: "Is this a study of the {}?",
    Intent.SEX: "Is the patient {}?",
    Intent.ORGAN_PRESENCE: "Does the picture contain {}?",
    Intent.ORGAN_LOCATION: "Where is the {} in this image?",
    Intent.ORGAN_COUNT: "How many {}s in this image?",
}
_SUBJECT_WORDINGS = {
    "radiograph": "a X-Ray",
    "ct": "a CT scan",
    "mr": "an MRI",
    "ultrasound": "an ultrasound",
    "axial": "transverse",
    "pelvis": "pelvic cavity",
}


@dataclass(frozen=True)
class ModelQuestion:
    """The text that a language model is given."""

    text: str
    question: ParsedQuestion | None = None
    """The question of which `text` is the canonical wording. None if `text` is the user's own."""

    @classmethod
    def from_parsed(cls, question: ParsedQuestion, original_text: str = "") -> "ModelQuestion":
        text = _get_canonical_wording(question)
        return cls(text, question) if text else cls(original_text)

    def restore_prediction(self, prediction: BaselinePrediction) -> BaselinePrediction:
        """Return the model's result on `text` as a result on the user's question, whose polarity may be negative."""
        word = parse_yes_no(prediction.answer)
        if not (self.question and word and self.question.intent in (Intent.PRESENCE, Intent.NORMALITY)):
            return prediction
        yes_probability = prediction.yes_probability
        if yes_probability is not None and self.question.polarity is Polarity.NEGATIVE:
            yes_probability = 1 - yes_probability
        answer = self.question.format_answer(word == "yes")
        return BaselinePrediction(answer=answer, probability=prediction.probability, yes_probability=yes_probability)


def _get_canonical_wording(question: ParsedQuestion) -> str | None:
    """Return the wording with positive polarity, or None if no wording has the whole meaning of `question`."""
    is_closed = question.intent in (Intent.PRESENCE, Intent.NORMALITY)
    if not question.is_understood or question.qualifiers or (is_closed and question.polarity is Polarity.UNKNOWN):
        return None
    if question.finding_id:
        return _get_finding_wording(question, question.finding_id)
    subject = _SUBJECT_WORDINGS.get(question.subject or "", question.subject)
    if question.side:
        subject = f"{question.side} {subject}" if subject and question.side != "bilateral" else subject
    if question.intent is Intent.NORMALITY:
        return f"Does the {subject} look abnormal?" if subject else "Are there abnormalities in this image?"
    if subject:
        template = _SUBJECT_TEMPLATES.get(question.intent)
        return template and template.format(subject)
    return None if question.side else _OPEN_QUESTIONS[question.intent]


def _get_finding_wording(question: ParsedQuestion, finding_id: str) -> str:
    finding = FINDINGS[finding_id]
    name = f"{question.side} {finding.name}" if question.side else finding.name
    if question.intent is Intent.LOCATION:
        return f"Where is the {name}?"
    if question.intent is Intent.SIDE:
        return f"Which side is the {name} on?"
    if question.side in ("left", "right"):
        return f"Can {finding.name} be observed on the {question.side} lung in this picture?"
    return f"is there {name}?" if question.side else finding.question
