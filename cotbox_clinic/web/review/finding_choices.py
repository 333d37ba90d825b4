"""A reviewer's structured choice for a catalogued finding, and the answer that follows from it."""

from dataclasses import dataclass, replace

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.verdicts import Presence, Side, Verdict, get_model_answer
from cotbox_clinic.domain.findings import FINDINGS, Finding
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.domain.questions import Intent, ParsedQuestion, Polarity, parse_question
from cotbox_clinic.domain.text import parse_yes_no, split_words
from cotbox_clinic.errors import UsageError
from cotbox_clinic.reports.dicom.codes import find_coded_finding
from cotbox_clinic.reports.statement import infer_presence


@dataclass(frozen=True)
class FindingQuestion:
    finding: Finding
    parsed: ParsedQuestion

    @property
    def is_closed(self) -> bool:
        """Whether presence and side determine the answer. They do not for "where ...?" or "is it larger?"."""
        parsed = self.parsed
        return parsed.intent is Intent.PRESENCE and parsed.polarity is not Polarity.UNKNOWN and not parsed.qualifiers

    def format_answer(self, presence: Presence | None, side: Side | None) -> str | None:
        if presence not in ("present", "absent"):
            return None
        if self.parsed.intent is Intent.SIDE and side:
            return side
        if not self.is_closed:
            return " ".join(filter(None, (side, self.finding.name, presence)))
        is_on_asked_side = self.parsed.side in (None, side) or side == "bilateral"
        return self.parsed.format_answer(presence == "present" and is_on_asked_side)


def find_finding_question(trail: JsonObject) -> FindingQuestion | None:
    """Return None unless the trail's question names one catalogued finding whose code applies to its image."""
    kind = ImageMetadata.model_validate(trail["image"]["kind"]) if trail["image"] else ImageMetadata()
    finding_id = find_coded_finding(trail["question"], kind)
    return FindingQuestion(FINDINGS[finding_id], parse_question(trail["question"])) if finding_id else None


def complete_verdict(trail: JsonObject, question: FindingQuestion, verdict: Verdict) -> Verdict:
    """Derive the corrected answer from `presence` and `side`. Raise `UsageError` if the input contradicts itself."""
    name, typed_answer = question.finding.name, verdict.answer
    presence = verdict.presence or ("present" if verdict.side else None)
    if presence is None and verdict.verdict == "agree":
        return verdict
    if presence is None or (question.is_closed and typed_answer):
        raise UsageError(f"Choose whether {name} is present or absent, or that you cannot tell. Words go in a comment.")
    if presence == "indeterminate" and typed_answer:
        raise UsageError('"Cannot tell" leaves the question unanswered. Clear the answer, or choose present or absent.')
    side = (verdict.side or question.parsed.side) if presence == "present" and question.finding.has_side else None
    answer = question.format_answer(presence, side)
    if question.is_closed or answer is None:
        original = get_model_answer(trail)
        is_unchanged = answer == (original and (parse_yes_no(original) or original))
        if is_unchanged and verdict.verdict == "disagree" and answer:
            raise UsageError(f'Your choice gives the answer "{answer}", as the model did. Agree to save it.')
        if not is_unchanged and verdict.verdict == "agree":
            raise UsageError("Your choice differs from the model's answer. Disagree to save it, or change it.")
    elif verdict.verdict == "agree" or typed_answer:
        final_answer = typed_answer or get_model_answer(trail)
        implied_presence = infer_presence(trail["question"], final_answer) if final_answer else None
        named_sides = {"left", "right", "bilateral"} & set(split_words(final_answer or ""))
        if side and len(named_sides) == 1 and side not in named_sides:
            raise UsageError(f"The answer says {named_sides.pop()}, and your choice says {side}.")
        if implied_presence not in (None, presence):
            raise UsageError(
                f"The answer says that {name} is {implied_presence}, and your choice that it is {presence}."
            )
    answer = typed_answer or (answer if verdict.verdict == "disagree" else None)
    return replace(verdict, answer=answer, presence=presence, side=side)
