"""Measuring an unadapted model on validation data. The policy answers only what is measured here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from PIL.Image import Image

from cotbox_clinic.domain.answers import parse_answer_values
from cotbox_clinic.domain.calibration import Calibration, ConfidenceFeatures, FindingCalibration, Measurement, logit
from cotbox_clinic.domain.canonical import ModelQuestion
from cotbox_clinic.domain.capabilities import Capability, ImageClass
from cotbox_clinic.domain.lexicon import VALUE_ATTRIBUTES
from cotbox_clinic.domain.questions import Intent, indicates_finding, parse_question
from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.models.ood import OodDetector
from cotbox_clinic.models.vlm.predictor import ModelPredictor
from cotbox_clinic.training.data.datasets import LabeledDataset, compute_enclosing_box
from cotbox_clinic.training.data.examples import Example, create_whole_image_examples
from cotbox_clinic.training.data.targets import TUNED_FINDINGS, GroundingTargets
from cotbox_clinic.training.evaluation.metrics import compute_balanced_weights, fit_logistic, is_exact_match
from cotbox_clinic.training.trainer import Trainer

THRESHOLD = 0.7
FINDING_THRESHOLD = 0.8
MIN_QUESTIONS = 20
MIN_BOX_IOU = 0.5


@dataclass(frozen=True)
class Observation:
    """The unadapted model's result on one validation question."""

    is_correct: bool
    features: ConfidenceFeatures | None = None
    """None for a box."""
    capability: Capability | None = None
    """None if the question does not count toward one."""
    is_positive: bool = False
    attribute_values: frozenset[str] = frozenset()
    """The image's plane, weighting or other value, if the reference answer states it."""


def calibrate_model(
    predictor: ModelPredictor, train: LabeledDataset, validate: LabeledDataset, trainer: Trainer
) -> tuple[Calibration, OodDetector]:
    train_examples = create_whole_image_examples(train)
    embeddings = [
        predictor.answerer.embed_image(example.load_view()).cpu().float()
        for example in trainer.track_progress("training images", train_examples)
    ]
    question_texts = [*(question.text for question in train.questions), *GroundingTargets(train).generate_questions()]
    ood_detector = OodDetector.from_training_data(
        torch.stack(embeddings), [example.radiograph for example in train_examples], question_texts
    )
    predictor = replace(predictor, ood_detector=ood_detector)

    validation_embeddings, observations = [], []
    finding_scores: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for example in trainer.track_progress("validation images", create_whole_image_examples(validate)):
        view = example.load_view()
        validation_embeddings.append(predictor.answerer.embed_image(view))
        observations += observe_example(predictor, example, view)
        for finding in TUNED_FINDINGS:
            if finding.name in example.findings:
                yes = predictor.predict_baseline(view, finding.question).yes_probability
                finding_scores[finding.id].append((logit(0.5 if yes is None else yes), example.findings[finding.name]))

    ood_detector.fit_thresholds(validation_embeddings)
    return fit_calibration(
        observations, {name: _calibrate_finding(rows) for name, rows in finding_scores.items()}
    ), ood_detector


def observe_example(predictor: ModelPredictor, example: Example, view: Image) -> list[Observation]:
    """Return the results on the questions and the organ boxes of one validation image."""
    image_class = predictor.classify_image(view)
    return [
        *_observe_questions(predictor, example, view, image_class),
        *_observe_boxes(predictor, example, view, image_class),
    ]


def _observe_questions(
    predictor: ModelPredictor, example: Example, view: Image, image_class: ImageClass
) -> Iterator[Observation]:
    counted_wordings = set()
    for text, expected in example.questions:
        question = parse_question(text)
        model_question = ModelQuestion.from_parsed(question, text)
        prediction = model_question.restore_prediction(
            predictor.answerer.predict_baseline(view, model_question.text, predictor.settings.max_answer_tokens)
        )
        values = parse_answer_values(question.intent, expected)
        is_same_value = bool(values) and values == parse_answer_values(question.intent, prediction.answer)
        # An organ's location is measured by its box, and not by the text.
        is_counted = model_question.question and question.intent is not Intent.ORGAN_LOCATION
        yield Observation(
            is_correct=is_same_value or is_exact_match(prediction.answer, expected),
            features=predictor.compute_confidence_features(model_question.text, prediction),
            capability=Capability.from_question(question, image_class)
            if is_counted and model_question.text not in counted_wordings
            else None,
            is_positive=bool(indicates_finding(question, expected)),
            attribute_values=frozenset(values.intersection(VALUE_ATTRIBUTES)),
        )
        counted_wordings.add(model_question.text)


def _observe_boxes(
    predictor: ModelPredictor, example: Example, view: Image, image_class: ImageClass
) -> Iterator[Observation]:
    # A heart that is boxed only where there is cardiomegaly is no sample of hearts.
    finding_boxes = [example.boxes.get(finding.name) for finding in TUNED_FINDINGS]
    for target, boxes in example.boxes.items():
        model_question = ModelQuestion.from_parsed(parse_question(f"Where is the {target}?"))
        if (
            model_question.question
            and model_question.question.intent is Intent.ORGAN_LOCATION
            and boxes not in finding_boxes
        ):
            box = predictor.grounder.create_session(view, model_question.text).predict_box(
                predictor.grounder.create_soft_prompt()
            )
            is_correct = box is not None and box.compute_iou(compute_enclosing_box(boxes)) >= MIN_BOX_IOU
            yield Observation(is_correct, capability=Capability.from_question(model_question.question, image_class))


def fit_calibration(observations: Sequence[Observation], findings: dict[str, FindingCalibration]) -> Calibration:
    regressors = np.array(
        [observation.features.get_regressors() for observation in observations if observation.features]
    )
    outcomes = np.array([observation.is_correct for observation in observations if observation.features])
    groups: dict[Capability, list[Observation]] = defaultdict(list)
    attribute_values: dict[ImageClass, set[str]] = defaultdict(set)
    for observation in observations:
        if observation.capability:
            groups[observation.capability].append(observation)
            if observation.is_correct:
                attribute_values[observation.capability.image_class] |= observation.attribute_values
    measurements = [
        Measurement(
            **asdict(capability),
            question_count=len(group),
            correct_count=sum(observation.is_correct for observation in group),
            positive_count=sum(observation.is_positive for observation in group),
            true_positive_count=sum(observation.is_positive and observation.is_correct for observation in group),
        )
        for capability, group in sorted(groups.items())
    ]
    return Calibration(
        weights=tuple(fit_logistic(regressors, outcomes, np.ones(len(outcomes)))),
        threshold=THRESHOLD,
        findings=findings,
        measurements=tuple(measurements),
        attribute_values={image_class: tuple(sorted(names)) for image_class, names in sorted(attribute_values.items())},
    )


def check_question_counts(train: LabeledDataset, validate: LabeledDataset) -> None:
    if not train.questions or len(validate.questions) < MIN_QUESTIONS:
        raise InvalidInputError(
            f"Calibration requires at least 1 training question and {MIN_QUESTIONS} validation questions; got "
            f"{len(train.questions)} and {len(validate.questions)}. Add a data set."
        )


def _calibrate_finding(rows: list[tuple[float, bool]]) -> FindingCalibration:
    scores, present = np.array([score for score, _ in rows]), np.array([is_present for _, is_present in rows])
    weights = compute_balanced_weights(present)
    intercept, slope = fit_logistic(np.stack([np.ones(len(rows)), scores], axis=1), present, weights * len(rows))
    correct_weights = 2 * weights * ((scores > 0) == present)
    return FindingCalibration(
        positives=int(present.sum()),
        negatives=int((~present).sum()),
        sensitivity=correct_weights[present].sum(),
        specificity=correct_weights[~present].sum(),
        slope=slope,
        intercept=intercept,
        threshold=FINDING_THRESHOLD,
    )
