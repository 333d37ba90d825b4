"""The allow-list: the kinds of question that a model answers on each class of image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby

from cotbox_clinic.domain.findings import FINDINGS
from cotbox_clinic.domain.questions import Intent, ParsedQuestion


class ImageClass(StrEnum):
    """What the pixels show. The values are stored in calibrations."""

    CHEST_RADIOGRAPH = "chest_radiograph"
    CT = "ct"
    MR = "mr"
    OTHER = "other"

    @property
    def description(self) -> str:
        descriptions = {"chest_radiograph": "a frontal chest radiograph", "ct": "a CT slice", "mr": "an MR slice"}
        return descriptions.get(self, "an image of another kind")


@dataclass(frozen=True, order=True)
class Capability:
    """One kind of question on one class of image, in either polarity."""

    image_class: ImageClass
    intent: Intent
    subject: str = ""
    """The finding's id, the organ or the value that the question names, if any."""
    has_side: bool = False
    """The question names a side, as "is there a left effusion?" does."""

    @classmethod
    def from_question(cls, question: ParsedQuestion, image_class: ImageClass) -> "Capability":
        return cls(image_class, question.intent, question.finding_id or question.subject or "", bool(question.side))

    @property
    def subject_name(self) -> str:
        return FINDINGS[self.subject].name if self.subject in FINDINGS else self.subject


@dataclass(frozen=True)
class Capabilities:
    supported: frozenset[Capability]
    unreliable: Mapping[Capability, str] = field(default_factory=dict)
    """Measured and found insufficient, each with its figures as text."""
    attribute_values: Mapping[ImageClass, tuple[str, ...]] = field(default_factory=dict)
    """The planes, weightings and other values that the model named correctly on each class's validation images."""

    def supports_on_any_class(self, question: ParsedQuestion) -> bool:
        return any(Capability.from_question(question, image_class) in self.supported for image_class in ImageClass)

    def list_questions(self, image_class: ImageClass) -> list[str]:
        """Return a description of each kind of question that is answered on `image_class`."""
        ordered = sorted(
            (capability for capability in self.supported if capability.image_class is image_class),
            key=lambda capability: (list(Intent).index(capability.intent), capability.has_side, capability.subject),
        )
        return [
            _describe_questions(intent, has_side, group)
            for (intent, has_side), group in groupby(
                ordered, key=lambda capability: (capability.intent, capability.has_side)
            )
        ]


# For each intent, the description without a subject and the template with subjects.
_DESCRIPTIONS = {
    Intent.PRESENCE: ("", "whether there is {}"),
    Intent.SIDE: ("which side is abnormal", "the side of {}"),
    Intent.LOCATION: ("where the abnormality is", "the location of {}"),
    Intent.NORMALITY: ("whether it is normal", "whether the {} is normal"),
    Intent.LIST_FINDINGS: ("what the findings are", "what the findings in the {} are"),
    Intent.WEIGHTING: ("the MR weighting", ""),
    Intent.ORGAN_PRESENCE: ("", "whether it shows the {}"),
    Intent.ORGAN_LOCATION: ("", "where the {} is"),
    Intent.ORGAN_COUNT: ("", "the {} count"),
}


def _describe_questions(intent: Intent, has_side: bool, capabilities: Iterable[Capability]) -> str:
    plain, template = _DESCRIPTIONS.get(intent, (f"the {intent.replace('_', ' ')}", ""))
    names = [capability.subject_name for capability in capabilities]
    *first, last = [name for name in names if name] or [""]
    parts = [plain] if "" in names or not template else []
    if last and template:
        parts.append(template.format(f"{', '.join(first)} or {last}" if first else last))
    return ", or ".join(parts) + (", on a named side" if has_side else "")
