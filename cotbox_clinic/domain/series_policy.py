"""Rules that decide whether the answer for one image applies to its series or study.

One image can show that something is present. Only all images together can show that it is absent.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cotbox_clinic.domain.assertions import Assertion, classify_answer
from cotbox_clinic.domain.inference import BaselinePrediction, InferenceResult
from cotbox_clinic.domain.projections import is_frontal_view
from cotbox_clinic.domain.text import parse_yes_no, split_words

SIGNIFICANCE_LEVEL = 0.01


@dataclass(frozen=True)
class Abstention:
    """Why an answer is withheld. `reason_code` is stored in trails and must not change."""

    reason_code: str
    message: str


@dataclass(frozen=True)
class Exposure:
    """The examination of one frontal or unlabeled radiograph."""

    examination: InferenceResult
    view_position: str
    processing_level: int = 0
    """Only the exposures with the study's lowest level can supply the answer. The others can contradict it."""

    @property
    def is_possibly_frontal(self) -> bool:
        """False if the pixel check found no frontal chest and the header does not claim one."""
        check = self.examination.input_check
        return check is None or check.fault != "not_frontal_chest" or is_frontal_view(self.view_position)


def requires_all_images(question: str, answer: str) -> bool:
    """Return True if `answer` is negative or of unknown polarity, so that an unexamined image could contradict it."""
    return classify_answer(question, answer) in (Assertion.NEGATIVE, Assertion.UNKNOWN)


def check_study_completeness(question: str, answer: str, incomplete_reason: str | None) -> Abstention | None:
    """Withhold an `answer` that requires all images if `incomplete_reason` says that some are missing."""
    if incomplete_reason is None or not requires_all_images(question, answer):
        return None
    return Abstention("incomplete_study", f"the study is incomplete ({incomplete_reason}); missing images may differ")


def select_key_frame(question: str, predictions: Mapping[int, BaselinePrediction]) -> int:
    """Return the position in `predictions` of the frame to examine. Ties go to the frame nearest the middle.

    For a yes/no question it is the frame most likely to show the finding. For an open question it is the most
    confident frame of the most frequent answer, among the answers that report a finding if there are any.
    """
    vote_counts = Counter(_normalize_answer(prediction.answer) for prediction in predictions.values())
    is_closed = 2 * sum(prediction.yes_probability is not None for prediction in predictions.values()) > len(
        predictions
    )
    is_yes_negative = classify_answer(question, "yes") is Assertion.NEGATIVE
    middle = list(predictions)[len(predictions) // 2]

    def compute_priority(prediction: BaselinePrediction) -> tuple[float, ...]:
        if not is_closed:
            is_informative = not requires_all_images(question, prediction.answer)
            return is_informative, vote_counts[_normalize_answer(prediction.answer)], prediction.probability
        if prediction.yes_probability is None:
            return (-1,)
        return (1 - prediction.yes_probability if is_yes_negative else prediction.yes_probability,)

    return max(predictions, key=lambda position: (compute_priority(predictions[position]), -abs(position - middle)))


def check_series(
    question: str, answer: str, screened_answers: Sequence[str], is_fully_screened: bool
) -> Abstention | None:
    """Return the reason to abstain for the series, or None if `answer` applies to the whole series.

    Args:
        question: The question as asked.
        answer: The answer for the key frame.
        screened_answers: The unadapted model's answer for each screened frame.
        is_fully_screened: True if every frame of the series was readable, in scope and screened.
    """
    frame_count = len(screened_answers)
    agreeing_count = sum(_normalize_answer(other) == _normalize_answer(answer) for other in screened_answers)
    if requires_all_images(question, answer):
        if not is_fully_screened:
            return Abstention("series_partly_screened", "frames that were not examined may show otherwise")
        if agreeing_count < frame_count:
            message = f"{frame_count - agreeing_count} of the {frame_count} frames screened read otherwise"
            return Abstention("frames_disagree", message)
    # One-sided binomial test with null probability 0.5, which is conservative for an open answer such as "CT".
    p_value = sum(math.comb(frame_count, count) for count in range(agreeing_count, frame_count + 1)) / 2**frame_count
    if p_value > SIGNIFICANCE_LEVEL:
        message = f"agreement on {agreeing_count} of the {frame_count} frames screened is too little to go by"
        return Abstention("insufficient_agreement", message)
    return None


def combine_exposures(
    question: str, exposures: Sequence[Exposure], unexamined_count: int
) -> tuple[int, Abstention | None]:
    """Return the index of the exposure whose examination is the result, and any reason to withhold its answer.

    Args:
        question: The question as asked.
        exposures: At least one exposure, in order of preference.
        unexamined_count: The number of images that may be frontal exposures but could not be examined.
    """
    results = [exposure.examination for exposure in exposures]
    frontal = [index for index, exposure in enumerate(exposures) if exposure.is_possibly_frontal]
    lowest_level = min((exposures[index].processing_level for index in frontal), default=0)
    primary = [index for index in frontal if exposures[index].processing_level == lowest_level]
    usable = [index for index in frontal if results[index].status != "out_of_scope"]
    candidates = [index for index in primary if index in usable]
    if not candidates:
        return next(iter(primary), 0), None

    answers = {index: answer for index in usable if (answer := results[index].answer) is not None}
    positive = [
        index
        for index in candidates
        if index in answers and classify_answer(question, answers[index]) is Assertion.POSITIVE
    ]
    if positive:
        key_index = max(positive, key=lambda index: results[index].confidence or 0)
        return key_index, _check_agreement([answers[index] for index in positive])

    # The exposure most likely to show the finding represents the study. One without an answer gives its own reason.
    key_index = max(candidates, key=lambda index: (index not in answers, results[index].probability or 0))
    if key_index not in answers:
        return key_index, None
    if abstention := _check_agreement([answers.get(index) for index in usable]):
        return key_index, abstention
    if not requires_all_images(question, answers[key_index]):
        return key_index, None
    if unusable := [results[index] for index in primary if index not in usable]:
        message = f"another frontal exposure may show otherwise and is not usable: {unusable[0].reason}"
        return key_index, Abstention("unusable_exposure", message)
    if unexamined_count:
        message = f"{unexamined_count} image(s) of the study could not be examined and may show otherwise"
        return key_index, Abstention("unexamined_exposure", message)
    return key_index, None


def _check_agreement(answers: Sequence[str | None]) -> Abstention | None:
    if len({answer and _normalize_answer(answer) for answer in answers}) == 1:
        return None
    return Abstention("exposures_disagree", f"the {len(answers)} exposures compared do not all give the same answer")


def _normalize_answer(answer: str) -> str:
    return parse_yes_no(answer) or " ".join(split_words(answer))
