"""The predictor of a vision-language model: image preparation, episode, calibration and policy."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from PIL.Image import Image

from cotbox_clinic.domain.answers import describe_position, parse_answer_values
from cotbox_clinic.domain.calibration import Calibration, ConfidenceFeatures
from cotbox_clinic.domain.canonical import ModelQuestion
from cotbox_clinic.domain.capabilities import ImageClass
from cotbox_clinic.domain.header import resolve_finding_id
from cotbox_clinic.domain.inference import (
    BaselinePrediction,
    EpisodeSettings,
    Epoch,
    ImageMetadata,
    InferenceResult,
    ModelIdentity,
)
from cotbox_clinic.domain.policy import IMAGE_RULES, PolicyInput, apply_policy
from cotbox_clinic.domain.questions import Intent, ParsedQuestion, Polarity, indicates_finding, parse_question
from cotbox_clinic.domain.text import parse_yes_no
from cotbox_clinic.models.adapter import ModelScope
from cotbox_clinic.models.ood import OodDetector
from cotbox_clinic.models.preparation import PreparedView, ViewPreparer
from cotbox_clinic.models.protocols import ScoringAnswerer
from cotbox_clinic.ttt.episode import run_episode
from cotbox_clinic.ttt.protocols import Grounder

# The decisions whose confidence was measured. Any other is reported with at most _MAX_UNMEASURED_CONFIDENCE.
_MEASURED_REASON_CODES = (None, "low_confidence", "unreliable_finding")
_MAX_UNMEASURED_CONFIDENCE = 0.5


@dataclass(frozen=True)
class _Score:
    confidence: float | None = None
    uncertainty: str | None = None
    finding_probability: float | None = None

    @classmethod
    def from_threshold(cls, confidence: float, threshold: float, finding_probability: float | None = None) -> "_Score":
        uncertainty = f"confidence {confidence:.3f} is under the threshold of {threshold:.2f}"
        return cls(confidence, uncertainty if confidence < threshold else None, finding_probability)


@dataclass(frozen=True)
class ModelPredictor:
    identity: ModelIdentity
    settings: EpisodeSettings
    grounder: Grounder
    answerer: ScoringAnswerer
    scope: ModelScope
    calibration: Calibration | None = None
    ood_detector: OodDetector | None = None
    preparer: ViewPreparer = field(default_factory=ViewPreparer)

    def select_predictor(self, view: Image, question: str, kind: ImageMetadata) -> "ModelPredictor":
        return self

    def get_out_of_scope_reason(self, view: Image, kind: ImageMetadata) -> str | None:
        policy_input = self._build_policy_input(
            self._prepare_view(view, kind), kind, ParsedQuestion(intent=Intent.UNKNOWN)
        )
        decision = apply_policy(policy_input, IMAGE_RULES)
        return decision.message if decision.status == "out_of_scope" else None

    def predict_baseline(self, view: Image, question: str) -> BaselinePrediction:
        model_question = self.build_model_question(question, self.settings)
        if self.calibration and model_question.question and model_question.question.intent is Intent.ORGAN_LOCATION:
            # The frames of a series are compared with the reported answer, which describes the box.
            presence = self._predict_canonical(view, _build_presence_question(model_question.question))[1]
            box = self.grounder.create_session(view, model_question.text).predict_box(
                self.grounder.create_soft_prompt()
            )
            answer = describe_position(box) if box and parse_yes_no(presence.answer) == "yes" else "not visible"
            return BaselinePrediction(answer=answer, probability=presence.probability, yes_probability=None)
        return model_question.restore_prediction(
            self.answerer.predict_baseline(view, model_question.text, self.settings.max_answer_tokens)
        )

    def predict_answer(
        self,
        view: Image,
        question: str,
        kind: ImageMetadata,
        settings: EpisodeSettings | None = None,
        on_epoch: Callable[[Epoch], None] | None = None,
    ) -> InferenceResult:
        settings = settings or self.settings
        prepared = self._prepare_view(view, kind)
        policy_input = self._build_policy_input(prepared, kind, parse_question(question))
        decision = apply_policy(policy_input, IMAGE_RULES)
        if decision.status == "answered":
            return self._run_inference(prepared, policy_input, question, settings, on_epoch)
        return InferenceResult(
            status=decision.status,
            reason=decision.message,
            reason_code=decision.reason_code,
            raw_answer=None,
            confidence=None,
            box=None,
            unadapted=None,
            epochs=(),
            settings=settings,
            finding=resolve_finding_id(policy_input.question, kind),
            parsed_question=policy_input.question,
            input_check=prepared.input_check,
        )

    def predict_ignoring_scope(
        self, view: Image, question: str, kind: ImageMetadata, settings: EpisodeSettings
    ) -> InferenceResult:
        """Like `predict_answer`, but run the episode on an out-of-scope image too: `eval` scores every question."""
        prepared = self._prepare_view(view, kind)
        policy_input = self._build_policy_input(prepared, kind, parse_question(question))
        return self._run_inference(prepared, policy_input, question, settings, None)

    def build_model_question(self, text: str, settings: EpisodeSettings) -> ModelQuestion:
        """Return the canonical wording for a presence question or a supported one, and the user's text otherwise."""
        question = parse_question(text)
        is_answerable = self.calibration is None or self.calibration.capabilities.supports_on_any_class(question)
        if settings.canonical_wording and (is_answerable or question.intent is Intent.PRESENCE):
            return ModelQuestion.from_parsed(question, text)
        return ModelQuestion(text)

    def classify_image(self, image: Image) -> ImageClass:
        """Return the class of `image` from its pixels alone."""
        assert self.ood_detector
        answer = self._predict_canonical(image, ParsedQuestion(intent=Intent.MODALITY))[1].answer
        modalities = parse_answer_values(Intent.MODALITY, answer)
        if modalities in ({"ct"}, {"mr"}):
            return ImageClass(modalities.pop())
        # This test comes second, because the nearest labeled neighbors of some MR slices are radiographs.
        is_radiograph = self.ood_detector.is_radiograph(self.answerer.embed_image(image))
        return ImageClass.CHEST_RADIOGRAPH if is_radiograph else ImageClass.OTHER

    def compute_confidence_features(self, model_question: str, prediction: BaselinePrediction) -> ConfidenceFeatures:
        assert self.ood_detector
        is_yes_or_no = parse_yes_no(prediction.answer) is not None
        return ConfidenceFeatures(
            prediction.probability, is_yes_or_no, self.ood_detector.compute_familiarity(model_question)
        )

    def _prepare_view(self, view: Image, kind: ImageMetadata) -> PreparedView:
        return self.preparer.prepare_view(view, kind, self._is_chest_radiograph)

    def _is_chest_radiograph(self, image: Image) -> bool:
        return self.ood_detector is not None and self.classify_image(image) is ImageClass.CHEST_RADIOGRAPH

    def _predict_canonical(self, image: Image, question: ParsedQuestion) -> tuple[str, BaselinePrediction]:
        text = ModelQuestion.from_parsed(question).text
        return text, self.answerer.predict_baseline(image, text, self.settings.max_answer_tokens)

    def _build_policy_input(self, prepared: PreparedView, kind: ImageMetadata, question: ParsedQuestion) -> PolicyInput:
        """Return the inputs of `IMAGE_RULES`, with an estimate of the image's class that needs no language model."""
        capabilities = self.calibration.capabilities if self.calibration else None
        policy_input = PolicyInput(kind, ImageClass.OTHER, capabilities, question, prepared.input_check)
        if kind.modality and self.scope.modalities and kind.modality not in self.scope.modalities:
            return replace(policy_input, scope_fault=f"the model is not for the modality {kind.modality}")
        if kind.body_part.upper() in self.scope.excluded_body_parts:
            return replace(policy_input, scope_fault=f"the model is not for the body part {kind.body_part}")
        if prepared.image.getcolors(maxcolors=1):
            return replace(policy_input, is_blank=True)
        if self.ood_detector is None:
            return policy_input
        embedding = self.answerer.embed_image(prepared.image)
        image_class = ImageClass.CHEST_RADIOGRAPH if self.ood_detector.is_radiograph(embedding) else ImageClass.OTHER
        return replace(
            policy_input, image_class=image_class, is_familiar=self.ood_detector.is_in_distribution(embedding)
        )

    def _run_inference(
        self,
        prepared: PreparedView,
        policy_input: PolicyInput,
        question: str,
        settings: EpisodeSettings,
        on_epoch: Callable[[Epoch], None] | None,
    ) -> InferenceResult:
        image, model_question = prepared.image, self.build_model_question(question, settings)
        report_epoch = (lambda epoch: on_epoch(prepared.restore_epoch(epoch))) if on_epoch else None
        unadapted = final = self.answerer.predict_baseline(image, model_question.text, settings.max_answer_tokens)
        episode = run_episode(self.grounder, self.answerer, image, model_question.text, settings, report_epoch)
        if episode.answer.text != unadapted.answer:
            probability = self.answerer.compute_answer_probability(image, model_question.text, episode.answer)
            final = unadapted.model_copy(update={"answer": episode.answer.text, "probability": probability})
        final = model_question.restore_prediction(final)

        score, position = _Score(), None
        if self.calibration:
            policy_input = replace(policy_input, image_class=self.classify_image(image))
            if policy_input.question.intent is Intent.ORGAN_LOCATION:
                # The box is what was measured, and the model's text names the image's sides, not the patient's.
                position = describe_position(episode.box) if episode.box else ""
                score = self._score_organ_location(self.calibration, policy_input, image)
            else:
                score = self._score_answer(self.calibration, policy_input, model_question.text, final)
        answer = final.answer if position is None else position
        decision = apply_policy(replace(policy_input, answer=answer, uncertainty=score.uncertainty))
        confidence = score.confidence
        if confidence is not None and decision.reason_code not in _MEASURED_REASON_CODES:
            confidence = min(confidence, _MAX_UNMEASURED_CONFIDENCE)
        result = InferenceResult(
            status=decision.status,
            reason=decision.message,
            reason_code=decision.reason_code,
            raw_answer=final.answer,
            reported_answer=position,
            confidence=confidence,
            box=episode.box,
            unadapted=model_question.restore_prediction(unadapted),
            epochs=episode.epochs,
            settings=settings,
            finding=resolve_finding_id(policy_input.question, policy_input.kind),
            probability=score.finding_probability,
            parsed_question=policy_input.question,
        )
        return prepared.restore_result(result)

    def _score_answer(
        self, calibration: Calibration, policy_input: PolicyInput, model_question: str, final: BaselinePrediction
    ) -> _Score:
        question = policy_input.question
        finding = calibration.findings.get(question.finding_id or "")
        is_plain_presence = question.intent is Intent.PRESENCE and not (question.side or question.qualifiers)
        if finding and is_plain_presence and policy_input.image_class is ImageClass.CHEST_RADIOGRAPH:
            is_present, yes_probability = indicates_finding(question, final.answer), final.yes_probability
            if is_present is None or yes_probability is None:
                return _Score(_MAX_UNMEASURED_CONFIDENCE, "the model gave no score for the finding")
            is_negated = question.polarity is Polarity.NEGATIVE
            probability = finding.compute_probability(1 - yes_probability if is_negated else yes_probability)
            return _Score.from_threshold(probability if is_present else 1 - probability, finding.threshold, probability)
        confidence = calibration.compute_confidence(self.compute_confidence_features(model_question, final))
        return _Score.from_threshold(confidence, calibration.threshold)

    def _score_organ_location(self, calibration: Calibration, policy_input: PolicyInput, image: Image) -> _Score:
        confidence, organ = calibration.estimate_accuracy(policy_input.capability), policy_input.question.subject
        if policy_input.image_class is not ImageClass.CHEST_RADIOGRAPH:
            # The question presumes that the slice shows the organ.
            text, prediction = self._predict_canonical(image, _build_presence_question(policy_input.question))
            if parse_yes_no(prediction.answer) != "yes":
                return _Score(0.0, f"the image may not show the {organ}")
            confidence *= calibration.compute_confidence(self.compute_confidence_features(text, prediction))
        return _Score.from_threshold(confidence, calibration.threshold)


def _build_presence_question(question: ParsedQuestion) -> ParsedQuestion:
    return ParsedQuestion(intent=Intent.ORGAN_PRESENCE, subject=question.subject, polarity=Polarity.POSITIVE)
