"""The rules for a series, without images."""

import pytest

from cotbox_clinic.domain.inference import BaselinePrediction
from cotbox_clinic.domain.series_policy import check_series, select_key_frame


def build_predictions(*answers):
    probabilities = {"yes": 0.9, "no": 0.1}
    return {
        position: BaselinePrediction(answer=answer, probability=0.9, yes_probability=probabilities.get(answer))
        for position, answer in enumerate(answers, 1)
    }


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Is there a mass?", "no"),
        ("Is the liver larger than normal?", "no"),
        ("Is there a mass on this CT without contrast?", "no"),
        ("Is the liver normal?", "yes"),
        ("Are the lungs free of nodules?", "yes"),
        ("Does the picture contain liver?", "no"),
        ("Where is the mass?", "none"),
        ("Is the flange not unremarkable or so?", "yes"),
        ("Is the flange not unremarkable or so?", "no"),
    ],
)
def test_negative_or_unknown_answer_requires_every_frame(question, answer):
    assert check_series(question, answer, [answer] * 32, False).reason_code == "series_partly_screened"
    assert check_series(question, answer, [answer] * 31 + ["other"], True).reason_code == "frames_disagree"
    assert check_series(question, answer, [answer] * 32, True) is None


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Is there a mass, yes or no?", "yes"),
        ("Are the lungs healthy?", "no"),
        ("Does the picture contain liver?", "yes"),
        ("Which modality is this?", "CT"),
        ("Is this an MRI?", "no"),
    ],
)
def test_positive_or_descriptive_answer_requires_only_significant_agreement(question, answer):
    assert check_series(question, f"{answer}.", [answer] * 24 + ["other"] * 8, False) is None
    assert check_series(question, answer, [answer] * 23 + ["other"] * 9, True).reason_code == "insufficient_agreement"


def test_key_frame_is_the_most_abnormal_or_has_the_most_frequent_answer():
    assert select_key_frame("Are the lungs healthy?", build_predictions("yes", "yes", "yes", "no")) == 4
    assert select_key_frame("Is there a mass?", build_predictions("yes", "no", "no", "no")) == 1
    assert select_key_frame("Which modality is this?", build_predictions("CT", "CT", "MRI", "CT")) != 3
