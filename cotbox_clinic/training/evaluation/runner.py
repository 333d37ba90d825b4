"""Runs a data set's questions through a model. Each result is appended to a file, so that a run can be resumed."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from cotbox_clinic import __version__
from cotbox_clinic.domain.inference import EpisodeSettings, FrozenModel, ImageMetadata, InferenceResult
from cotbox_clinic.models.vlm.predictor import ModelPredictor
from cotbox_clinic.training.data.datasets import LabeledDataset, LabeledQuestion, compute_enclosing_box, open_rgb_image
from cotbox_clinic.training.data.targets import TUNED_FINDINGS
from cotbox_clinic.training.trainer import ProgressCallback, track_progress


class Trial(FrozenModel):
    image: str
    question: str
    in_scope: bool
    examination: InferenceResult
    key: str

    @property
    def is_answered(self) -> bool:
        """Whether `ask` would have given the answer."""
        return self.in_scope and self.examination.status == "answered"


def list_evaluation_questions(data: LabeledDataset) -> list[LabeledQuestion]:
    """Return the data set's questions, one for each finding of a labeled radiograph, and one for each boxed label."""
    questions = list(data.questions)
    for image, present in data.findings.items():
        questions += [
            LabeledQuestion(
                image, finding.question, "yes" if finding.name in present else "no", True, finding=finding.name
            )
            for finding in TUNED_FINDINGS
        ]
    images_with_question_boxes = {question.image for question in data.questions if question.box}
    for image, labeled in data.boxes.items():
        if image not in images_with_question_boxes:
            questions += [
                LabeledQuestion(image, f"Where is the {label}?", "", False, compute_enclosing_box(boxes))
                for label, boxes in labeled.items()
            ]
    # Sorted by image, so that consecutive questions hit the model's caches.
    return sorted(questions, key=lambda question: question.image)


def run_trials(
    predictor: ModelPredictor,
    questions: Sequence[LabeledQuestion],
    settings: EpisodeSettings,
    directory: Path,
    on_progress: ProgressCallback,
) -> list[Trial]:
    conditions = repr((__version__, predictor.identity, settings))
    path = directory / f"{hashlib.sha256(conditions.encode()).hexdigest()[:16]}.jsonl"
    directory.mkdir(parents=True, exist_ok=True)
    trials: dict[str, Trial] = {}
    open_cached_image = lru_cache(1)(open_rgb_image)
    with path.open("ab+") as file:
        file.seek(0)
        for line in file:
            with suppress(ValidationError):  # An interruption can truncate the last line.
                trial = Trial.model_validate_json(line)
                trials[trial.key] = trial
        keys = [
            hashlib.sha256(question.image.read_bytes() + question.text.encode()).hexdigest() for question in questions
        ]
        pending = {key: question for key, question in zip(keys, questions, strict=True) if key not in trials}
        on_progress(f"{len(pending)} questions to ask, {len(set(keys)) - len(pending)} already in {path}")
        for key, question in track_progress("questions", list(pending.items()), on_progress):
            view = open_cached_image(question.image)
            trials[key] = Trial(
                image=str(question.image),
                question=question.text,
                in_scope=predictor.get_out_of_scope_reason(view, ImageMetadata()) is None,
                examination=predictor.predict_ignoring_scope(view, question.text, ImageMetadata(), settings),
                key=key,
            )
            file.write(b"\n" + trials[key].model_dump_json().encode())
            file.flush()
    return [trials[key] for key in keys]
