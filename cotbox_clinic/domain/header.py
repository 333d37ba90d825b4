"""What a header states about an image, in the vocabulary of questions, and whether an answer contradicts it."""

import re
from dataclasses import dataclass

from cotbox_clinic.domain.findings import FINDINGS
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.domain.lexicon import VALUE_ATTRIBUTES, Role, match_terms, normalize_words
from cotbox_clinic.domain.projections import find_named_view, is_frontal_view, is_unknown_view
from cotbox_clinic.domain.questions import DISEASE_INTENTS, ParsedQuestion
from cotbox_clinic.domain.text import is_denial, parse_yes_no

_MODALITIES = {**dict.fromkeys(("CR", "DX", "RG", "MG"), "radiograph"), "CT": "ct", "MR": "mr", "US": "ultrasound"}
_UNSPECIFIED_MODALITIES = ("", "OT", "SC")
_UNSPECIFIED_BODY_PARTS = ("", "UNKNOWN", "UNSPECIFIED", "NONE", "OTHER", "ALL", "BODY", "WHOLEBODY", "WHOLE BODY")
# Searched for within Body Part Examined, whose defined terms join regions: CHESTABDPELVIS.
_REGION_PATTERNS = {
    "head": "HEAD|BRAIN|SKULL|FACE|ORBIT|SINUS|JAW|CEREB",
    "neck": "NECK|LARYNX|THYROID|CSPINE",
    "chest": "CHEST|TH?[OÓ]RA[XC]|LUNG|HEART|MEDIASTIN|CXR",
    "abdomen": "ABD|LIVER|KIDNEY|PANCREAS|SPLEEN|STOMACH|COLON|ADRENAL|GALLBLADDER",
    "pelvis": r"PELVI|\bBLADDER|PROSTATE|UTERUS|RECTUM",
}
# The regions whose studies can show an organ. An organ that is not listed can be in any.
_ORGAN_REGIONS = {
    organ: regions
    for organs, regions in (
        (("brain", "brain stem", "cerebellum", "temporal lobe", "eye", "ear", "parotid", "tooth"), {"head", "neck"}),
        (("lung", "pleura", "mediastinum"), {"neck", "chest", "abdomen"}),
        (("heart", "diaphragm", "spleen", "stomach", "pancreas", "gallbladder"), {"chest", "abdomen"}),
        (("liver", "kidney", "colon", "small bowel", "duodenum"), {"chest", "abdomen", "pelvis"}),
        (("bladder", "rectum", "uterus", "appendix", "femoral head"), {"abdomen", "pelvis"}),
    )
    for organ in organs
}


@dataclass(frozen=True)
class HeaderFacts:
    """The values that hold for each attribute that the header states. An empty set excludes every known value."""

    values: dict[str, set[str]]

    @classmethod
    def from_metadata(cls, kind: ImageMetadata) -> "HeaderFacts":
        values: dict[str, set[str]] = {}
        if kind.modality not in _UNSPECIFIED_MODALITIES:
            values["modality"] = {_MODALITIES.get(kind.modality, kind.modality)}
        if (body_part := kind.body_part.upper()) not in _UNSPECIFIED_BODY_PARTS:
            values["body_part"] = {name for name, pattern in _REGION_PATTERNS.items() if re.search(pattern, body_part)}
        if not is_unknown_view(kind.view_position):
            view = find_named_view(kind.view_position).lower()
            values["view"] = {view, "frontal"} if is_frontal_view(kind.view_position) else {view} & {"lateral"}
        values |= {name: {value} for name, value in (("plane", kind.plane), ("sex", kind.sex)) if value}
        return cls(values)

    def check_value(self, value: str) -> bool | None:
        """Return whether the image has `value`, such as "ct" or "pa", or None if the header does not say."""
        attribute = VALUE_ATTRIBUTES[value]
        if attribute == "weighting":
            return False if self.check_value("mr") is False else None
        stated = self.values.get(attribute)
        if stated is None or (stated == {"frontal"} and value in ("pa", "ap")):
            return None
        return value in stated

    def excludes_organ(self, organ: str) -> bool:
        regions = self.values.get("body_part")
        return bool(regions and regions.isdisjoint(_ORGAN_REGIONS.get(organ, regions)))

    def is_contradicted_by(self, question: ParsedQuestion, answer: str) -> bool:
        if question.intent in DISEASE_INTENTS:
            return False
        word = parse_yes_no(answer)
        if question.subject in VALUE_ATTRIBUTES and word:
            return self.check_value(question.subject) is (word == "no")
        if question.subject:
            return self.excludes_organ(question.subject) and not is_denial(answer) and answer != "0"
        if not question.is_understood or is_denial(answer):
            return False
        terms = match_terms(normalize_words(answer))
        return any(term.role is Role.ORGAN and self.excludes_organ(term.name) for term in terms) or any(
            term.role is Role.VALUE and self.check_value(term.name) is False for term in terms
        )


def resolve_finding_id(question: ParsedQuestion, kind: ImageMetadata) -> str | None:
    """Return the id of the finding asked about. "Is there edema?" of a head CT does not ask about pulmonary edema."""
    if question.finding_id and FINDINGS[question.finding_id].is_thoracic:
        header = HeaderFacts.from_metadata(kind)
        if header.values.get("body_part") == set() or header.excludes_organ("lung"):
            return None
    return question.finding_id
