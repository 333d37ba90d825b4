"""Predicting the answer to each question from a study's frames. This module writes nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Self

from cotbox_clinic.domain import series_policy
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.inference import AnswerStatus, InferenceResult, ModelIdentity, Predictor
from cotbox_clinic.domain.series_policy import Abstention, Exposure
from cotbox_clinic.domain.trail import ExaminedExposure, ScreenedFrame
from cotbox_clinic.imaging.rendering import RenderedFrame
from cotbox_clinic.pipeline.request import StepProgressCallback
from cotbox_clinic.pipeline.study_loader import StudyLoader


@dataclass(frozen=True)
class QuestionResult:
    question: str
    status: AnswerStatus
    reason: str | None
    reason_code: str | None
    position: int
    view: RenderedFrame
    model: ModelIdentity
    examination: InferenceResult | None = None
    screening: Sequence[ScreenedFrame] = ()
    exposures: Sequence[ExaminedExposure] = ()
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def text(self) -> str | None:
        return self.examination.answer if self.examination and self.status == "answered" else None

    @property
    def confidence(self) -> float | None:
        return self.examination.confidence if self.examination else None

    @property
    def box(self) -> PixelBox | None:
        box = self.examination.box if self.examination else None
        return box.to_pixels(self.view.columns, self.view.rows) if box else None

    def apply_abstention(self, abstention: Abstention | None) -> Self:
        """Return a copy that is withheld for `abstention`, or `self` if that is None."""
        if abstention is None:
            return self
        return replace(self, status="indeterminate", reason=abstention.message, reason_code=abstention.reason_code)


def answer_questions(
    loader: StudyLoader, questions: Sequence[str], predictor: Predictor, progress: StepProgressCallback
) -> list[QuestionResult]:
    """Return the result for each of `questions`. Only `select_predictor` is called on `predictor`."""
    selection = loader.selection
    if selection.out_of_scope:
        position, view = next(loader.iterate_views())
        models = (predictor.select_predictor(view.image, question, view.kind).identity for question in questions)
        return [
            QuestionResult(
                question, "out_of_scope", selection.out_of_scope, selection.reason_code, position, view, model
            )
            for question, model in zip(questions, models, strict=True)
        ]
    answer_all = _answer_series if loader.is_volume else _answer_exposures
    return answer_all(loader, questions, predictor, progress)


def _answer_exposures(
    loader: StudyLoader, questions: Sequence[str], predictor: Predictor, progress: StepProgressCallback
) -> list[QuestionResult]:
    """Examine every frame of the selection, which is a set of exposures or a single frame."""
    # The questions about one view are consecutive, so that they share the model's work on it.
    answers_by_view = [
        [_examine_view(position, view, question, predictor, progress) for question in questions]
        for position, view in loader.iterate_views()
    ]
    return [_combine_answers(loader, answers) for answers in zip(*answers_by_view, strict=True)]


def _combine_answers(loader: StudyLoader, answers: Sequence[QuestionResult]) -> QuestionResult:
    """Return the study's answer to one question, given the answer for each exposure."""
    exposures, records = [], []
    for answer in answers:
        assert answer.examination
        instance = loader.get_instance(answer.position)
        exposures.append(Exposure(answer.examination, instance.kind.view_position, instance.processing_level))
        records.append(ExaminedExposure.from_examination(answer.position, answer.model.name, answer.examination))
    index, abstention = series_policy.combine_exposures(answers[0].question, exposures, loader.count_unexamined())
    seconds = {"examine": sum(answer.seconds["examine"] for answer in answers)}
    answer = replace(answers[index], exposures=records if len(records) > 1 else (), seconds=seconds)
    return answer.apply_abstention(_check_completeness(loader, answer) or abstention)


def _answer_series(
    loader: StudyLoader, questions: Sequence[str], predictor: Predictor, progress: StepProgressCallback
) -> list[QuestionResult]:
    """Screen a sample of the frames, and examine the key frame of each question."""
    started_at = time.perf_counter()
    screenings = _screen_frames(loader, questions, predictor, progress)
    screening_seconds = time.perf_counter() - started_at
    # With no frame in scope there is no key frame, and the examination of the middle one gives the reason.
    key_positions = dict.fromkeys(questions, list(loader.references)[len(loader.references) // 2])
    for question, screening in screenings.items():
        baselines = {frame.position: frame.glance for frame in screening}
        key_positions[question] = series_policy.select_key_frame(question, baselines)
    views = {position: loader.render_position(position) for position in set(key_positions.values())}

    answers = {}
    # The questions about one view are consecutive, so that they share the model's work on it.
    for question in sorted(questions, key=key_positions.__getitem__):
        position, screening = key_positions[question], screenings.get(question, [])
        answer = _examine_view(position, views[position], question, predictor, progress)
        answer = replace(answer, screening=screening, seconds={"screen": screening_seconds, **answer.seconds})
        answers[question] = answer.apply_abstention(
            _check_completeness(loader, answer) or _check_series(loader, answer)
        )
    return [answers[question] for question in questions]


def _check_completeness(loader: StudyLoader, answer: QuestionResult) -> Abstention | None:
    if answer.text is None:
        return None
    return series_policy.check_study_completeness(answer.question, answer.text, loader.study.incomplete_reason)


def _check_series(loader: StudyLoader, answer: QuestionResult) -> Abstention | None:
    if answer.text is None:
        return None
    screened_answers = [frame.glance.answer for frame in answer.screening]
    is_fully_screened = len(screened_answers) == loader.selection.frames_in_series and not loader.unreadable
    abstention = series_policy.check_series(answer.question, answer.text, screened_answers, is_fully_screened)
    prefix = f"{loader.describe_position(answer.position)} alone has an answer, but "
    return abstention and replace(abstention, message=prefix + abstention.message)


def _screen_frames(
    loader: StudyLoader, questions: Sequence[str], predictor: Predictor, progress: StepProgressCallback
) -> dict[str, list[ScreenedFrame]]:
    screenings: dict[str, list[ScreenedFrame]] = {}
    for done_count, (position, view) in enumerate(loader.iterate_views()):
        # `predict_baseline` takes no metadata, so it cannot apply the orientation itself.
        oriented_image = view.kind.orientation.transform_image(view.image)
        is_in_scope: dict[ModelIdentity, bool] = {}
        for question in questions:
            # A worker's watchdog times each step, and a frame may have many questions.
            progress("Screening frames", done_count, len(loader.sampled_positions))
            selected = predictor.select_predictor(view.image, question, view.kind)
            if selected.identity not in is_in_scope:
                is_in_scope[selected.identity] = selected.get_out_of_scope_reason(view.image, view.kind) is None
            if is_in_scope[selected.identity]:
                screened = ScreenedFrame(position=position, glance=selected.predict_baseline(oriented_image, question))
                screenings.setdefault(question, []).append(screened)
    return screenings


def _examine_view(
    position: int, view: RenderedFrame, question: str, predictor: Predictor, progress: StepProgressCallback
) -> QuestionResult:
    selected = predictor.select_predictor(view.image, question, view.kind)
    epoch_counter = count()

    def report_progress(_epoch: object = None) -> None:
        progress(f"Adapting: {question}", next(epoch_counter), selected.settings.epochs)

    started_at = time.perf_counter()
    report_progress()
    inference = selected.predict_answer(view.image, question, view.kind, on_epoch=report_progress)
    status, seconds = inference.status, {"examine": time.perf_counter() - started_at}
    reason_code = None if status == "answered" else inference.reason_code or status
    return QuestionResult(
        question,
        status,
        inference.reason,
        reason_code,
        position,
        view,
        selected.identity,
        inference,
        seconds=seconds,
    )
