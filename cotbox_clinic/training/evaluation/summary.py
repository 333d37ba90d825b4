"""The metrics of an evaluation. All except AUC are percentages. A metric without applicable questions is null."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.training.data.datasets import LabeledQuestion
from cotbox_clinic.training.evaluation import metrics
from cotbox_clinic.training.evaluation.runner import Trial

EvaluationMetrics = dict[str, Any]
_TEXT_METRICS: dict[str, tuple[bool, Callable[[str, str], float]]] = {
    "closed_accuracy": (True, metrics.is_exact_match),
    "open_recall": (False, metrics.compute_word_recall),
    "open_f1": (False, metrics.compute_word_f1),
}


def summarize_trials(
    questions: Sequence[LabeledQuestion], trials: Sequence[Trial], train: Sequence[LabeledQuestion]
) -> EvaluationMetrics:
    results = [trial.examination for trial in trials]
    adapted = _score_rows(
        questions, [result.raw_answer or "" for result in results], [result.box for result in results]
    )
    unadapted = _score_rows(
        questions,
        [result.unadapted.answer if result.unadapted else "" for result in results],
        [result.epochs[0].box if result.epochs else result.box for result in results],
    )
    blind = _score_rows(questions, *_predict_image_blind(questions, train))
    summary: EvaluationMetrics = {
        name: _compute_mean_percent(list(values.values())) for name, values in adapted.items()
    }
    applicable = [name for name in adapted if adapted[name]]
    gains = {name: {row: adapted[name][row] - unadapted[name][row] for row in adapted[name]} for name in applicable}
    return summary | {
        "questions": {name: len(adapted[name]) for name in applicable},
        "intervals": {name: _compute_interval(questions, adapted[name]) for name in applicable},
        "unadapted": {name: _compute_mean_percent(list(unadapted[name].values())) for name in applicable},
        "gain": {name: _compute_mean_percent(list(gains[name].values())) for name in applicable},
        "gain_intervals": {name: _compute_interval(questions, gains[name]) for name in applicable},
        "image_blind": {name: _compute_mean_percent(list(blind[name].values())) for name in applicable if train},
        "changed_answers": sum(
            bool(result.unadapted and result.unadapted.answer != result.raw_answer) for result in results
        ),
        "in_scope": _compute_mean_percent([trial.in_scope for trial in trials]),
        "yes_no": _summarize_selective(
            [(q, t) for q, t in zip(questions, trials, strict=True) if q.answer in ("yes", "no")]
        ),
        "other": _summarize_selective(
            [(q, t) for q, t in zip(questions, trials, strict=True) if q.answer not in ("yes", "no", "")]
        ),
        "findings": {
            name: _summarize_finding([(q, t) for q, t in zip(questions, trials, strict=True) if q.finding == name])
            for name in sorted({question.finding for question in questions if question.finding})
        },
    }


def _score_rows(
    questions: Sequence[LabeledQuestion], answers: Sequence[str], boxes: Sequence[NormalizedBox | None]
) -> dict[str, dict[int, float]]:
    """Return, for each metric, the value of every row to which it applies."""
    measured = {
        name: {
            row: float(measure(answers[row], q.answer))
            for row, q in enumerate(questions)
            if q.answer and q.closed == closed
        }
        for name, (closed, measure) in _TEXT_METRICS.items()
    }
    overlaps = {
        row: q.box.compute_iou(box) if box else 0.0
        for row, (q, box) in enumerate(zip(questions, boxes, strict=True))
        if q.box
    }
    return measured | {"box_miou": overlaps}


def _predict_image_blind(
    questions: Sequence[LabeledQuestion], train: Sequence[LabeledQuestion]
) -> tuple[list[str], list[NormalizedBox | None]]:
    """Return the most frequent training answer to each question (or else to its type), and its median training box."""
    answers: dict[str | bool, Counter[str]] = defaultdict(Counter)
    corners = defaultdict(list)
    for question in train:
        if question.answer:
            answers[question.text.lower()][question.answer] += 1
            answers[question.closed][question.answer] += 1
        if question.box:
            corners[question.text.lower()].append(question.box.corners)
    counts = [answers[question.text.lower()] or answers[question.closed] for question in questions]
    medians = {text: NormalizedBox(*np.median(boxes, axis=0)) for text, boxes in corners.items()}
    return [max(counter, key=counter.__getitem__, default="") for counter in counts], [
        medians.get(q.text.lower()) for q in questions
    ]


def _is_correct(question: LabeledQuestion, trial: Trial) -> bool:
    return metrics.is_exact_match(trial.examination.raw_answer or "", question.answer)


def _summarize_selective(pairs: list[tuple[LabeledQuestion, Trial]]) -> EvaluationMetrics:
    return {
        "questions": len(pairs),
        "given": _compute_mean_percent([trial.is_answered for _, trial in pairs]),
        "right_when_given": _compute_mean_percent(
            [_is_correct(question, trial) for question, trial in pairs if trial.is_answered]
        ),
    }


def _summarize_finding(pairs: list[tuple[LabeledQuestion, Trial]]) -> EvaluationMetrics:
    """Coverage and selective accuracy weight the two classes equally."""
    present = np.array([question.answer == "yes" for question, _ in pairs])
    is_correct, is_answered = (
        np.array([_is_correct(*pair) for pair in pairs]),
        np.array([trial.is_answered for _, trial in pairs]),
    )
    probabilities = [
        baseline.yes_probability if (baseline := trial.examination.unadapted) else None for _, trial in pairs
    ]
    scores = np.array([0.5 if probability is None else probability for probability in probabilities])
    has_both_classes, weights = present.any() and not present.all(), metrics.compute_balanced_weights(present)
    auc_interval = (
        metrics.compute_bootstrap_interval(
            lambda rows: metrics.compute_auc(scores[rows], present[rows]), range(len(pairs))
        )
        if has_both_classes
        else ()
    )
    return {
        "positives": int(present.sum()),
        "auc": round(metrics.compute_auc(scores, present), 3) if has_both_classes else None,
        "auc_interval": [round(bound, 3) for bound in auc_interval] or None,
        "sensitivity": _compute_mean_percent(is_correct[present].tolist()),
        "specificity": _compute_mean_percent(is_correct[~present].tolist()),
        "given": _compute_mean_percent([weights[is_answered].sum() / weights.sum()]),
        "right_when_given": _compute_mean_percent(
            [weights[is_answered & is_correct].sum() / weights[is_answered].sum()] if is_answered.any() else []
        ),
    }


def _compute_mean_percent(values: Sequence[float]) -> float | None:
    return round(100 * float(np.mean(values)), 2) if values else None


def _compute_interval(questions: Sequence[LabeledQuestion], values: dict[int, float]) -> list[float]:
    array = np.array(list(values.values()))
    bounds = metrics.compute_bootstrap_interval(
        lambda rows: array[rows].mean(), [questions[row].image for row in values]
    )
    return [round(100 * bound, 2) for bound in bounds]
