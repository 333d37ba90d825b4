import random
import re
from pathlib import Path

import pytest

from cotbox_clinic.training.data.datasets import LabeledDataset
from cotbox_clinic.training.data.synthetic_questions import generate_synthetic_questions


def generate_questions(*descriptions):
    data = LabeledDataset(descriptions={Path(f"{index}.png"): list(descriptions) for index in range(200)})
    return generate_synthetic_questions(data, random.Random(0))


@pytest.mark.parametrize(
    ("descriptions", "true_pattern"),
    [
        (("CT", "Chest_lung", "Transverse  Plane"), r"\bct\b|computed|axial|transverse"),
        (("HEAD", "MR - FLAIR"), r"\bmri?\b(?<!t[12] mri)(?<!ted mri)(?<!dwi mri)|magnetic|flair"),
        (("ABD",), "abdomen"),
    ],
)
def test_synthetic_answers_follow_descriptions(descriptions, true_pattern):
    questions = generate_questions(*descriptions)
    assert [question.answer for question in questions] == ["yes", "no"] * 200
    assert all((question.answer == "yes") == bool(re.search(true_pattern, question.text)) for question in questions)


def test_conflicting_descriptions_yield_no_questions():
    assert generate_questions("CT", "MRI", "", "with contrast") == []
