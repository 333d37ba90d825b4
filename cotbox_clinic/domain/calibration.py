"""calibration.json: what was measured of a model on validation data, and the capabilities that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import Field, field_validator

from cotbox_clinic.domain.capabilities import Capabilities, Capability, ImageClass
from cotbox_clinic.domain.findings import find_finding_by_label
from cotbox_clinic.domain.inference import FrozenModel
from cotbox_clinic.domain.lexicon import VALUE_ATTRIBUTES
from cotbox_clinic.domain.questions import DISEASE_INTENTS, Intent

# For a disease or a device.
MIN_POSITIVES = MIN_NEGATIVES = 20
MIN_SENSITIVITY = MIN_SPECIFICITY = 0.7
# For other questions: an intent on a class of image, and then each organ or value that such a question names.
MIN_INTENT_QUESTIONS = 10
MIN_SUBJECT_QUESTIONS = 5
MIN_ACCURACY = 0.8


def logit(probability: float, limit: float = 1e-12) -> float:
    bounded = min(max(probability, limit), 1 - limit)
    return math.log(bounded / (1 - bounded))


def sigmoid(value: float) -> float:
    return (1 + math.tanh(value / 2)) / 2


@dataclass(frozen=True)
class ConfidenceFeatures:
    """The inputs of the confidence. All come from the unadapted model, so adaptation cannot inflate it."""

    probability: float
    """The probability of the final answer."""
    is_yes_or_no: bool
    familiarity: float
    """The similarity to the nearest training question, from 0 to 1."""

    def get_regressors(self) -> list[float]:
        log_odds, closed, seen = logit(self.probability, 1e-5), float(self.is_yes_or_no), self.familiarity > 0.99
        return [1.0, log_odds, closed, closed * log_odds, self.familiarity, seen, seen * log_odds]


def _describe_shortfall(positives: int, negatives: int | None, sensitivity: float, specificity: float) -> str | None:
    """Return the figures as text if they are insufficient for a disease or a device."""
    has_enough = positives >= MIN_POSITIVES and (negatives is None or negatives >= MIN_NEGATIVES)
    if has_enough and sensitivity >= MIN_SENSITIVITY and specificity >= MIN_SPECIFICITY:
        return None
    counts = f"{positives} positives" + ("" if negatives is None else f" and {negatives} negatives")
    return f"sensitivity {sensitivity:.0%} and specificity {specificity:.0%}, measured on {counts}"


class FindingCalibration(FrozenModel):
    """A finding's presence on labeled chest radiographs, with positives and negatives weighted equally."""

    positives: int
    negatives: int | None = Field(None, description="Null in a file of version 0.1.0.")
    sensitivity: float
    specificity: float
    slope: float
    intercept: float
    threshold: float

    def compute_probability(self, yes_probability: float) -> float:
        """Return the calibrated probability that the finding is present."""
        return sigmoid(self.slope * logit(yes_probability) + self.intercept)

    @property
    def shortfall(self) -> str | None:
        return _describe_shortfall(self.positives, self.negatives, self.sensitivity, self.specificity)


class Measurement(FrozenModel):
    """The validation questions of one capability. Each image counts once for each canonical wording."""

    image_class: ImageClass
    intent: Intent
    subject: str = ""
    has_side: bool = False
    question_count: int
    correct_count: int
    positive_count: int = Field(0, description="The questions whose reference answer reports a disease or a device.")
    true_positive_count: int = 0

    @property
    def capability(self) -> Capability:
        return Capability(self.image_class, self.intent, self.subject, self.has_side)

    @property
    def disease_shortfall(self) -> str | None:
        positives, negatives = self.positive_count, self.question_count - self.positive_count
        sensitivity = self.true_positive_count / max(positives, 1)
        specificity = (self.correct_count - self.true_positive_count) / max(negatives, 1)
        return _describe_shortfall(positives, negatives, sensitivity, specificity)


def _is_accurate(measurements: Sequence[Measurement], min_question_count: int) -> bool:
    count = sum(measurement.question_count for measurement in measurements)
    return (
        count >= min_question_count
        and sum(measurement.correct_count for measurement in measurements) >= MIN_ACCURACY * count
    )


class Calibration(FrozenModel):
    weights: tuple[float, ...] = Field(description="Of a logistic regression of correctness on `ConfidenceFeatures`.")
    threshold: float
    findings: dict[str, FindingCalibration] = Field(description="By catalog id.")
    measurements: tuple[Measurement, ...] = Field((), description="Absent from a file of version 0.1.0.")
    attribute_values: dict[ImageClass, tuple[str, ...]] = Field({}, description="See `Capabilities`.")

    @field_validator("findings")
    @classmethod
    def _key_by_id(cls, findings: dict[str, FindingCalibration]) -> dict[str, FindingCalibration]:
        """Version 0.1.0 keyed the findings by name."""
        return {
            (finding.id if (finding := find_finding_by_label(key)) else key): calibration
            for key, calibration in findings.items()
        }

    def compute_confidence(self, features: ConfidenceFeatures) -> float:
        return sigmoid(
            sum(weight * regressor for weight, regressor in zip(self.weights, features.get_regressors(), strict=True))
        )

    def estimate_accuracy(self, capability: Capability) -> float:
        """Return the validation accuracy of `capability` by Laplace's rule, which gives 0.5 if it was not measured."""
        matches = [measurement for measurement in self.measurements if measurement.capability == capability]
        return (sum(measurement.correct_count for measurement in matches) + 1) / (
            sum(measurement.question_count for measurement in matches) + 2
        )

    @cached_property
    def capabilities(self) -> Capabilities:
        shortfalls = {
            measurement.capability: measurement.disease_shortfall
            for measurement in self.measurements
            if measurement.intent in DISEASE_INTENTS and measurement.question_count >= MIN_POSITIVES + MIN_NEGATIVES
        }
        for finding_id, finding in self.findings.items():
            shortfalls[Capability(ImageClass.CHEST_RADIOGRAPH, Intent.PRESENCE, finding_id)] = finding.shortfall
        supported = {capability for capability, shortfall in shortfalls.items() if shortfall is None}
        for image_class in ImageClass:
            for intent in set(Intent) - DISEASE_INTENTS:
                supported.update(self._list_supported(image_class, intent))
        unreliable = {capability: shortfall for capability, shortfall in shortfalls.items() if shortfall}
        return Capabilities(frozenset(supported), unreliable, self.attribute_values)

    def _list_supported(self, image_class: ImageClass, intent: Intent) -> list[Capability]:
        """Return the capabilities of one intent that is not about disease."""
        intent_measurements = [measurement for measurement in self.measurements if measurement.intent is intent]
        class_measurements = [
            measurement for measurement in intent_measurements if measurement.image_class is image_class
        ]
        if intent in (Intent.ORGAN_PRESENCE, Intent.ORGAN_LOCATION, Intent.ORGAN_COUNT):
            # Each organ is a separate task, so one that is read poorly says nothing of another.
            if sum(measurement.question_count for measurement in class_measurements) < MIN_INTENT_QUESTIONS:
                return []
            if intent is Intent.ORGAN_LOCATION and image_class is not ImageClass.CHEST_RADIOGRAPH:
                # A slice may not show the organ, so its presence has to be established first.
                detected = {
                    measurement.subject for measurement in self._list_supported(image_class, Intent.ORGAN_PRESENCE)
                }
                class_measurements = [
                    measurement for measurement in class_measurements if measurement.subject in detected
                ]
            return [
                measurement.capability
                for measurement in class_measurements
                if _is_accurate([measurement], MIN_SUBJECT_QUESTIONS)
            ]
        if not _is_accurate(class_measurements, MIN_INTENT_QUESTIONS):
            return []
        # "Is this a CT?" needs both answers to be measured, so a value's questions are pooled over the classes.
        return [
            Capability(image_class, intent, subject)
            for subject in ("", *VALUE_ATTRIBUTES)
            if _is_accurate(
                [measurement for measurement in intent_measurements if measurement.subject == subject],
                MIN_SUBJECT_QUESTIONS,
            )
        ]
