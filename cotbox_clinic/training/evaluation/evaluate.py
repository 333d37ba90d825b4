"""Evaluates a model on one split of a data set."""

import random
from dataclasses import dataclass
from pathlib import Path

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError, InvalidInputError
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.training.data.datasets import LabeledQuestion, Split, read_dataset
from cotbox_clinic.training.evaluation.runner import list_evaluation_questions, run_trials
from cotbox_clinic.training.evaluation.summary import EvaluationMetrics, summarize_trials
from cotbox_clinic.training.trainer import ProgressCallback

# The other three rows of the paper's Table 3.
ABLATIONS: dict[str, dict[str, object]] = {
    "without_ema_teacher": {"ema_teacher": False},
    "without_evidence_consistency": {"evidence_consistency": False},
    "without_adaptation": {"epochs": 0},
}


@dataclass(frozen=True)
class EvaluationJob:
    dataset: str
    directory: Path
    split: Split
    match: str
    limit: int | None
    ablation: bool


def evaluate_model(
    job: EvaluationJob, model_settings: ModelSettings, cache_directory: Path, on_progress: ProgressCallback
) -> EvaluationMetrics:
    questions = list_evaluation_questions(read_dataset(job.dataset, job.directory, job.split))
    questions = [question for question in questions if job.match.casefold() in question.text.casefold()]
    if not questions:
        raise InvalidInputError(
            f"The {job.split} split in {job.directory} has no questions{job.match and ' that match'}."
        )
    if job.limit:
        indices = random.Random(0).sample(range(len(questions)), len(questions))[: job.limit]
        questions = [questions[index] for index in sorted(indices)]
    train: list[LabeledQuestion] = []
    try:
        train = list_evaluation_questions(read_dataset(job.dataset, job.directory, "train"))
    except ClinicError as error:
        on_progress(f"No image-blind baseline: {error}")
    predictor = load_predictor(model_settings)

    def compute_metrics(changes: dict[str, object]) -> EvaluationMetrics:
        settings = predictor.settings.model_copy(update=changes)
        trials = run_trials(predictor, questions, settings, cache_directory, on_progress)
        return summarize_trials(questions, trials, train) | {"settings": settings.model_dump()}

    return {
        "dataset": job.dataset,
        "split": job.split,
        **compute_metrics({}),
        "ablation": {name: compute_metrics(changes) for name, changes in ABLATIONS.items() if job.ablation},
        "model": predictor.identity.model_dump(),
    }
