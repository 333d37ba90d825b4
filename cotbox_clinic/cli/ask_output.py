"""The progress display and the text and JSON output of `ask`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cotbox_clinic.cli.output import escape_control_characters, print_json_lines, print_message
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.domain.trail import Trail
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.imaging.studies import SkippedFile
from cotbox_clinic.pipeline import StudyResult
from cotbox_clinic.pipeline.request import StepProgressCallback
from cotbox_clinic.reports.statement import MODEL_NOTICE
from cotbox_clinic.services.answering import StudyAttempt, describe_skipped_files


def print_attempts(attempts: Iterable[StudyAttempt], as_json: bool) -> None:
    """Print each study's results as it finishes. Raises ClinicError at the end if any study failed."""
    failure_count = 0
    for number, attempt in enumerate(attempts, 1):
        study, study_count = attempt.study, attempt.study_count
        heading = f"Study {number} of {study_count} (patient {study.patient_id or 'unknown'}, {study.path})"
        if isinstance(attempt.outcome, ClinicError):
            print_message(f"{heading} failed: {attempt.outcome}")
            failure_count += 1
        elif as_json:
            print_json_lines(trail.result.model_dump(mode="json") for trail in attempt.outcome.trails)
        else:
            lines = [*([heading] if study_count > 1 else []), *_format_study_result(attempt.outcome)]
            print(*map(escape_control_characters, lines), sep="\n")
        sys.stdout.flush()
    if failure_count:
        raise ClinicError(f"{failure_count} of {study_count} studies could not be answered; see above.")


def print_skipped_files(files: Iterable[SkippedFile]) -> None:
    for line in describe_skipped_files(files):
        print_message(line)


@contextmanager
def show_progress() -> Iterator[StepProgressCallback]:
    """Show a progress bar on a terminal, else a line for each step. Library output is redirected to standard error."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, redirect_stdout(sys.stderr):
        task, current_step = bar.add_task("Reading", total=None), ""

        def update_progress(step: str, completed: int, total: int) -> None:
            nonlocal current_step, task
            if step != current_step:
                current_step = step
                bar.remove_task(task)
                task = bar.add_task(escape_control_characters(step)[:60], total=total or None)
                if not console.is_terminal:
                    print_message(step)
            bar.update(task, completed=completed)

        yield update_progress


def _format_study_result(result: StudyResult) -> Iterator[str]:
    for trail, picture in zip(result.trails, result.pictures, strict=True):
        yield trail.question
        for label, value in (*_format_result_rows(trail), ("picture", picture), ("trail", trail.trail_id)):
            yield f"  {label:<12}{value}"
        yield ""
    yield f"Examined: {result.examined}"
    yield f"Report: {result.report.path}"
    yield from (f"Presentation state: {file.path}" for file in result.presentation_states)
    yield from (f"Key image: {file.path}" for file in result.key_images)
    yield MODEL_NOTICE


def _format_result_rows(trail: Trail) -> Iterator[tuple[str, object]]:
    if trail.answer is not None:
        yield "answer", trail.answer
    else:
        yield "no answer", f"{trail.status.replace('_', ' ')}: {trail.reason}"
        yield "reason code", trail.reason_code
        if trail.examination and trail.examination.raw_answer is not None:
            yield "withheld", f"{trail.examination.raw_answer} (the model's raw text, not to be relied on)"
    if trail.finding:
        yield "finding", trail.finding
    if trail.model:
        yield "model", trail.model.name
    if trail.status == "out_of_scope":
        return
    if trail.answer is not None and trail.probability is not None:
        yield "probability", f"{trail.probability:.2f} (that the finding is present)"
    qualifier = " (of the withheld text)" if trail.answer is None else ""
    yield "confidence", "uncalibrated" if trail.confidence is None else f"{trail.confidence:.2f}{qualifier}"
    yield "box", f"{list(trail.box)} (x1, y1, x2, y2 in stored pixels)" if trail.box else "none: grounding failed"
    if trail.image and trail.examination and trail.answer is not None:
        for side, box in sorted(trail.examination.side_boxes.items()):
            yield (
                f"{side} box",
                f"{list(box.to_pixels(trail.image.columns, trail.image.rows).corners)} (patient's {side})",
            )
    if trail.image and trail.image.frames_in_series > 1:
        yield "image", f"{trail.subject.source}, frame {trail.image.frame}"
    if notes := list(_describe_input_check(trail)):
        yield "input check", "; ".join(notes)


def _describe_input_check(trail: Trail) -> Iterator[str]:
    """Yield each correction that was applied before the model saw the image, and any doubt about its sides."""
    if trail.image and trail.image.kind.orientation is not Orientation.IDENTITY:
        yield f"applied {trail.image.kind.orientation} from the header"
    if not (check := trail.examination and trail.examination.input_check):
        return
    if not check.fault and check.orientation is not Orientation.IDENTITY:
        yield f"applied {check.orientation} from the pixels"
    if not check.fault and check.is_negative:
        yield "inverted a negative image"
    if not check.is_side_certain:
        yield "the image appears mirrored, so left and right are uncertain"
