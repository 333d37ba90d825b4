"""Yes/no questions whose answers are derived from an image's labels.

The question sets ask "is this a CT?" of a few dozen images and name the modality of hundreds. The wordings here are
model-written.
"""

import random
import re

from cotbox_clinic.domain.text import split_words
from cotbox_clinic.training.data.datasets import LabeledDataset, LabeledQuestion

_MODALITY = {
    "ct|computed tomography": ("a ct", "a ct scan", "a ct image", "a computed tomography image"),
    "mri?|magnetic resonance|flair|dwi|t[12]": ("an mri", "an mri image", "an mr scan", "a magnetic resonance image"),
    "x ?ray|cxr|radiograph|pa|ap": ("an x-ray", "a plain film", "a radiograph", "an xray image"),
}
_PLANE = {
    "axial|transverse": ("axial", "transverse"),
    "coronal": ("coronal",),
    "sagg?itt?al": ("sagittal", "saggital"),
}
_WEIGHTING = {
    "t1": ("t1", "t1 weighted"),
    "t2": ("t2", "t2 weighted"),
    "flair": ("flair",),
    "dwi|diffusion|adc": ("dwi", "diffusion weighted"),
}
_REGION = {
    "head|brain": ("head", "brain"),
    "chest|lung": ("chest", "thorax"),
    "abd|abdomen": ("abdomen",),
}
_ATTRIBUTES = (
    (_MODALITY, ("is this {}?", "is this image {}?", "was this taken as {}?", "is the study shown {}?")),
    (_PLANE, ("is this a {} image?", "is this in the {} plane?", "is this a {} section?", "is the view {}?")),
    (_WEIGHTING, ("is this a {} image?", "is this a {} mri?", "was a {} sequence used?")),
    (_REGION, ("is this an image of the {}?", "is this a study of the {}?", "is this the {}?")),
)


def generate_synthetic_questions(data: LabeledDataset, rng: random.Random) -> list[LabeledQuestion]:
    """Return one "yes" and one "no" question per image, about an attribute on which its descriptions agree."""
    questions = []
    for image, descriptions in data.descriptions.items():
        text = " ".join(split_words(" ".join(descriptions).replace("_", " ")))
        known = []
        for values, templates in _ATTRIBUTES:
            matches = [pattern for pattern in values if re.search(rf"\b(?:{pattern})\b", text)]
            if len(matches) == 1:
                false_wordings = [
                    wording for pattern in values if pattern not in matches for wording in values[pattern]
                ]
                known.append((templates, values[matches[0]], false_wordings))
        if known:
            # The last known attribute is nearly always the region, which is the easiest.
            templates, true_wordings, false_wordings = rng.choice(known[:-1] or known)
            for wordings, answer in ((true_wordings, "yes"), (false_wordings, "no")):
                question = rng.choice(templates).format(rng.choice(wordings)).replace("a axial", "an axial")
                questions.append(LabeledQuestion(image, question, answer, closed=True))
    return questions
