"""The grounder's targets, and the assignment of a training question to one of them.

The synonyms and question templates are model-written. They only label training questions: at run time a trained network
classifies the question.
"""

import random
import re
from collections.abc import Iterable

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.findings import FINDINGS, Finding
from cotbox_clinic.domain.lexicon import find_named_findings
from cotbox_clinic.domain.text import split_words
from cotbox_clinic.models.compact.heads import DEFAULT_FINDINGS
from cotbox_clinic.training.data.datasets import LabeledDataset

WHOLE_IMAGE = "whole image"
TUNED_FINDINGS = [FINDINGS[finding_id] for finding_id in DEFAULT_FINDINGS]
"""The 14 findings of ChestX-ray14, in the order of the finding classifier's channels."""

_PAIRED = ("lung", "kidney", "femoral head", "mandible", "parotid", "temporal lobe", "eye", "ear")
_BRAIN_TUMORS = ("brain enhancing tumor", "brain non-enhancing tumor")
_TUMORS = (*_BRAIN_TUMORS, "liver cancer", "lung cancer", "mass")
_CHEST = (
    "atelectasis",
    "cardiomegaly",
    "effusion",
    "infiltrate",
    "infiltration",
    "nodule",
    "pneumonia",
    "pneumothorax",
)

# A target's boxes are those of its own label and of these.
_PARTS = {
    **{organ: (f"left {organ}", f"right {organ}") for organ in _PAIRED},
    "heart": ("cardiomegaly",),
    **{finding.name: tuple(map(str.lower, finding.labels)) for finding in TUNED_FINDINGS if finding.labels},
    "brain tumor": _BRAIN_TUMORS,
    "mass": _TUMORS,
    "abnormality": (*_TUMORS, *_CHEST, "brain edema"),
}
_RENAMED = [label.lower() for finding in TUNED_FINDINGS for label in finding.labels]

_SYNONYMS = {
    "abnormality": ("abnormalities", "abnormal", "disease", "diseases", "lesion", "lesions", "pathology", "edema"),
    "bladder": ("urinary bladder",),
    "brain edema": ("cerebral edema", "vasogenic edema"),
    "brain enhancing tumor": ("enhancing tumor",),
    "brain non-enhancing tumor": ("non-enhancing tumor", "nonenhancing tumor"),
    "brain stem": ("brainstem",),
    "brain tumor": ("glioma", "brain tumour"),
    "colon": ("large bowel", "large intestine"),
    "esophagus": ("oesophagus",),
    "heart": ("cardiac silhouette", "cardiac shadow"),
    "liver cancer": ("liver tumor", "liver lesion", "hepatic mass", "liver mass"),
    "lung": ("lung fields", "both lungs"),
    "lung cancer": ("lung tumor",),
    "mandible": ("jaw",),
    "mass": ("tumor", "tumour", "cancer"),
    "small bowel": ("small intestine",),
    "tooth": ("teeth",),
    "trachea": ("windpipe",),
}

PRESENCE_TEMPLATES = (
    "is there {}?",
    "{}?",
    "any {}?",
    "is there any evidence of {}?",
    "does this chest x-ray show {}?",
    "does the patient have {}?",
    "can you see {}?",
    "is {} present?",
    "are there signs of {} in this image?",
)
_LOCATION_TEMPLATES = (
    "where is the {}?",
    "where is the {} located in this image?",
    "where are the {}?",
    "where is the patient's {}?",
    "show me the {}",
    "locate the {}",
    "find the {} on this radiograph",
    "is the {} normal?",
    "does the {} look abnormal?",
    "how large is the {}?",
)


def sample_finding_question(finding: Finding, rng: random.Random) -> str:
    return rng.choice(PRESENCE_TEMPLATES).format(rng.choice(finding.wordings))


def group_boxes_by_target(labeled: dict[str, list[NormalizedBox]]) -> dict[str, list[NormalizedBox]]:
    """Convert one image's boxes from a mapping by label to a mapping by target."""
    boxes = {label: matches for label, matches in labeled.items() if label not in _RENAMED}
    for target, parts in _PARTS.items():
        if matches := [box for label in dict.fromkeys((target, *parts)) for box in labeled.get(label, [])]:
            boxes[target] = matches
    return boxes


class GroundingTargets:
    """The targets that have boxes in a data set. The first is the whole image, for questions about no single region."""

    def __init__(self, data: LabeledDataset) -> None:
        boxed = sorted({target for labeled in data.boxes.values() for target in group_boxes_by_target(labeled)})
        self.names = [WHOLE_IMAGE, *boxed]
        self._wordings = {
            " ".join(split_words(wording)): target
            for target in boxed
            for wording in (target, f"{target}s", *_SYNONYMS.get(target, ()))
        }

    def find_target(self, question: str) -> str:
        text = " ".join(split_words(question))
        matched = {wording: target for wording, target in self._wordings.items() if re.search(rf"\b{wording}\b", text)}
        named = {
            target
            for wording, target in matched.items()
            if not any(wording != longer and f" {wording} " in f" {longer} " for longer in matched)
        }
        if finding := next(
            (candidate for candidate in find_named_findings(question) if candidate in TUNED_FINDINGS), None
        ):
            if finding.name in self.names:
                return finding.name
            # Findings with no boxes of their own are looked for in the lungs. Plain "edema" may be the brain's.
            if "lung" in self.names and not (
                "abnormality" in named and named.isdisjoint({"lung"}) and "pulmonary" not in text
            ):
                return "lung"
        named = named - {"abnormality"} or named
        return named.pop() if len(named) == 1 else WHOLE_IMAGE

    def generate_questions(self) -> Iterable[str]:
        """Yield every template with every wording."""
        nouns = [*self._wordings, *(wording for finding in TUNED_FINDINGS for wording in finding.wordings)]
        for noun in dict.fromkeys(nouns):
            yield from (template.format(noun) for template in PRESENCE_TEMPLATES)
            yield from (template.format(re.sub("^an? ", "", noun)) for template in _LOCATION_TEMPLATES)
