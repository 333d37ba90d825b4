"""The ordered rules that decide whether an answer about one image is given. The first rule that objects decides.

The policy is an allow-list: a calibrated model answers only the capabilities that its validation data measured.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cotbox_clinic.domain.answers import has_expected_form
from cotbox_clinic.domain.capabilities import Capabilities, Capability, ImageClass
from cotbox_clinic.domain.findings import FINDINGS
from cotbox_clinic.domain.header import HeaderFacts
from cotbox_clinic.domain.inference import AnswerStatus, ImageMetadata, InputCheck
from cotbox_clinic.domain.lexicon import VALUE_ATTRIBUTES, find_named_findings
from cotbox_clinic.domain.projections import is_non_frontal_view
from cotbox_clinic.domain.questions import DISEASE_INTENTS, Intent, ParsedQuestion, Polarity

MIN_AGE_YEARS = 18

# What the pixels of each class establish, as a header would state it.
_CLASS_KINDS = {
    ImageClass.CHEST_RADIOGRAPH: ImageMetadata(modality="DX", body_part="CHEST", view_position="FRONTAL"),
    ImageClass.CT: ImageMetadata(modality="CT"),
    ImageClass.MR: ImageMetadata(modality="MR"),
    ImageClass.OTHER: ImageMetadata(),
}


@dataclass(frozen=True)
class PolicyInput:
    """The inputs of the rules. `IMAGE_RULES` do not read `question`, and only `ANSWER_RULES` read the last two."""

    kind: ImageMetadata
    image_class: ImageClass
    capabilities: Capabilities | None
    """None for an uncalibrated model, to which only the rules with `applies_uncalibrated` apply."""
    question: ParsedQuestion
    input_check: InputCheck | None = None
    scope_fault: str | None = None
    """Why the header is outside the adapter's declared scope."""
    is_blank: bool = False
    is_familiar: bool = True
    """False if the model's features of the image are far from those of its training images."""
    answer: str = ""
    uncertainty: str | None = None
    """Why the model's calibrated score does not reach the threshold for `answer`."""

    @property
    def header(self) -> HeaderFacts:
        return HeaderFacts.from_metadata(self.kind)

    @property
    def pixels(self) -> HeaderFacts:
        return HeaderFacts.from_metadata(_CLASS_KINDS[self.image_class])

    @property
    def capability(self) -> Capability:
        return Capability.from_question(self.question, self.image_class)


@dataclass(frozen=True)
class Decision:
    status: AnswerStatus
    reason_code: str | None = None
    message: str | None = None


@dataclass(frozen=True)
class Rule:
    reason_code: str
    status: AnswerStatus
    description: str
    """The condition under which the answer is withheld. It is the message too, unless `check` returns its own."""
    check: Callable[[PolicyInput], bool | str | None]
    applies_uncalibrated: bool = False


def _has_fault(fault: str) -> Callable[[PolicyInput], bool]:
    return lambda inputs: inputs.input_check is not None and inputs.input_check.fault == fault


def _is_non_frontal_chest(inputs: PolicyInput) -> bool:
    is_chest = inputs.image_class is ImageClass.CHEST_RADIOGRAPH or inputs.header.check_value("chest")
    return (
        bool(is_chest) and is_non_frontal_view(inputs.kind.view_position) and inputs.kind.modality not in ("CT", "MR")
    )


def _has_header_mismatch(inputs: PolicyInput) -> bool:
    shown = (value for name in ("modality", "body_part") for value in inputs.pixels.values.get(name, ()))
    return any(inputs.header.check_value(value) is False for value in shown)


def _has_unmeasured_plane(inputs: PolicyInput) -> bool:
    values = inputs.capabilities.attribute_values.get(inputs.image_class, ()) if inputs.capabilities else ()
    planes = [value for value in values if VALUE_ATTRIBUTES[value] == "plane"]
    return bool(planes and inputs.kind.plane and inputs.kind.plane not in planes)


def _has_ambiguous_polarity(inputs: PolicyInput) -> bool:
    return (
        inputs.question.intent in (Intent.PRESENCE, Intent.NORMALITY) and inputs.question.polarity is Polarity.UNKNOWN
    )


def _has_unconfirmed_premise(inputs: PolicyInput) -> bool:
    # "Yes" to "is this a head CT?" asserts the premise too, so there it must be known and not merely possible.
    is_asserted = inputs.question.subject in VALUE_ATTRIBUTES
    checks = [
        {inputs.header.check_value(premise), inputs.pixels.check_value(premise)} for premise in inputs.question.premises
    ]
    return any(False in results or (is_asserted and True not in results) for results in checks)


def _check_qualifiers(inputs: PolicyInput) -> str | None:
    question = inputs.question
    name = FINDINGS[question.finding_id].name if question.finding_id else "a finding"
    if not question.qualifiers:
        return None
    return f"the model was not measured on this aspect of {name}: {', '.join(question.qualifiers)}"


def _check_reliability(inputs: PolicyInput) -> str | None:
    figures = inputs.capabilities.unreliable.get(inputs.capability) if inputs.capabilities else None
    name = FINDINGS[inputs.question.finding_id].name if inputs.question.finding_id else "this question"
    return figures and f"the model is not reliable for {name}: {figures}"


def _is_unmeasured(inputs: PolicyInput) -> bool:
    if inputs.capabilities is None or inputs.capability not in inputs.capabilities.supported:
        return True
    # "T2 or FLAIR?" cannot be decided if the model recognized no validation image as FLAIR.
    measured = {value for values in inputs.capabilities.attribute_values.values() for value in values}
    return any(option in VALUE_ATTRIBUTES and option not in measured for option in inputs.question.options)


def _is_side_uncertain(inputs: PolicyInput) -> bool:
    return inputs.input_check is not None and not inputs.input_check.is_side_certain


def _asks_uncertain_side(inputs: PolicyInput) -> bool:
    intents = (Intent.SIDE, Intent.LOCATION, Intent.ORGAN_LOCATION)
    return _is_side_uncertain(inputs) and (
        inputs.question.side in ("left", "right") or inputs.question.intent in intents
    )


def _names_unasked_disease(inputs: PolicyInput) -> bool:
    return inputs.question.intent not in DISEASE_INTENTS and bool(find_named_findings(inputs.answer))


# These need no model output, so a predictor applies them before it runs an episode.
IMAGE_RULES = (
    Rule(
        "outside_model_scope",
        "out_of_scope",
        "the header's modality or body part is outside the adapter's `[scope]`",
        lambda inputs: inputs.scope_fault,
        applies_uncalibrated=True,
    ),
    Rule(
        "blank_image", "out_of_scope", "the image is blank", lambda inputs: inputs.is_blank, applies_uncalibrated=True
    ),
    Rule(
        "patient_under_18",
        "out_of_scope",
        f"the patient is under {MIN_AGE_YEARS}, and the model was not measured on children",
        lambda inputs: inputs.kind.age_years is not None and inputs.kind.age_years < MIN_AGE_YEARS,
    ),
    Rule(
        "non_frontal_view", "out_of_scope", "the header names a chest view that is not frontal", _is_non_frontal_chest
    ),
    Rule(
        "not_frontal_chest",
        "out_of_scope",
        "the pixels do not show a frontal chest radiograph",
        _has_fault("not_frontal_chest"),
    ),
    Rule("lungs_cut_off", "out_of_scope", "part of the lungs is outside the image", _has_fault("lungs_cut_off")),
    Rule(
        "uncertain_orientation",
        "indeterminate",
        "the image may be rotated or flipped",
        _has_fault("uncertain_orientation"),
    ),
    Rule("uncertain_polarity", "indeterminate", "the image may be a negative", _has_fault("uncertain_polarity")),
    Rule(
        "unfamiliar_image",
        "out_of_scope",
        "the image is unlike those that the model was trained on",
        lambda inputs: not inputs.is_familiar,
    ),
)
QUESTION_RULES = (
    Rule(
        "header_pixel_mismatch",
        "indeterminate",
        "the header and the pixels disagree on the modality or the body part",
        _has_header_mismatch,
    ),
    Rule(
        "unmeasured_plane",
        "indeterminate",
        "the model was not measured on slices in the plane that the header states",
        _has_unmeasured_plane,
    ),
    Rule(
        "compound_question",
        "indeterminate",
        "the question names several findings; ask about one at a time",
        lambda inputs: inputs.question.intent is Intent.COMPOUND,
    ),
    Rule(
        "question_not_understood",
        "indeterminate",
        "the question is not understood",
        lambda inputs: not inputs.question.is_understood,
    ),
    Rule(
        "ambiguous_polarity",
        "indeterminate",
        '"yes" could mean either present or absent; ask without the negation',
        _has_ambiguous_polarity,
    ),
    Rule(
        "unconfirmed_premise",
        "indeterminate",
        "the question assumes a modality, view, plane, body part or sex that is not confirmed for this image",
        _has_unconfirmed_premise,
    ),
    Rule(
        "unmeasured_qualifier",
        "indeterminate",
        "the question asks about a finding's size, zone, count, subtype or change, or about a sign of it",
        _check_qualifiers,
    ),
    Rule(
        "unreliable_finding",
        "indeterminate",
        "the disease question was measured, with too few cases or too low a sensitivity or specificity",
        _check_reliability,
    ),
    Rule(
        "unmeasured_question",
        "indeterminate",
        "validation data does not support this kind of question on this kind of image",
        _is_unmeasured,
    ),
)
ANSWER_RULES = (
    Rule(
        "uncertain_side",
        "indeterminate",
        "the image may be mirrored, and the answer depends on left and right",
        lambda inputs: (
            _asks_uncertain_side(inputs)
            or (_is_side_uncertain(inputs) and bool(re.search(r"\b(left|right)\b", inputs.answer, re.IGNORECASE)))
        ),
        applies_uncalibrated=True,
    ),
    Rule(
        "empty_answer",
        "indeterminate",
        "the model said nothing",
        lambda inputs: not inputs.answer,
        applies_uncalibrated=True,
    ),
    Rule(
        "contradicts_header",
        "indeterminate",
        "the answer contradicts the header",
        lambda inputs: inputs.header.is_contradicted_by(inputs.question, inputs.answer),
        applies_uncalibrated=True,
    ),
    Rule(
        "answer_names_disease",
        "indeterminate",
        "the answer names a disease that was not asked about",
        _names_unasked_disease,
    ),
    Rule(
        "unexpected_answer",
        "indeterminate",
        "the answer does not fit the question or the kind of image",
        lambda inputs: (
            not has_expected_form(inputs.question, inputs.answer)
            or inputs.pixels.is_contradicted_by(inputs.question, inputs.answer)
        ),
    ),
    Rule("low_confidence", "indeterminate", "the confidence is under the threshold", lambda inputs: inputs.uncertainty),
)
RULES = IMAGE_RULES + QUESTION_RULES + ANSWER_RULES


def apply_policy(inputs: PolicyInput, rules: Sequence[Rule] = RULES) -> Decision:
    """Return the decision of the first of `rules` that withholds the answer, or the status "answered"."""
    for rule in rules:
        if (inputs.capabilities or rule.applies_uncalibrated) and (objection := rule.check(inputs)):
            message = objection if isinstance(objection, str) else rule.description
            if inputs.capabilities and rule not in ANSWER_RULES:
                message += _suggest_questions(
                    inputs.capabilities, inputs.image_class if rule in QUESTION_RULES else None
                )
            return Decision(rule.status, rule.reason_code, message)
    return Decision("answered")


def _suggest_questions(capabilities: Capabilities, image_class: ImageClass | None) -> str:
    if image_class and (questions := capabilities.list_questions(image_class)):
        return f". Of {image_class.description}, the model can be asked: {'; '.join(questions)}"
    classes = [candidate.description for candidate in ImageClass if capabilities.list_questions(candidate)]
    return f". The model can be asked about {' or '.join(classes)} of an adult" if classes else ""


def format_rule_table() -> str:
    """Return the Markdown table of reason codes that docs/method.md contains."""
    rows = [
        f"| `{rule.reason_code}`{' *' if rule.applies_uncalibrated else ''} | `{rule.status}` "
        f"| {rule.description[0].upper()}{rule.description[1:]}. |"
        for rule in RULES
    ]
    return "\n".join(["| `reason_code` | Status | Withheld when |", "|---|---|---|", *rows])
