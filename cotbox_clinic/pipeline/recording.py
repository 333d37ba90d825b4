"""Running a study through the pipeline. Its trails are committed before any result is published."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection, Engine

from cotbox_clinic.audit import append_trail
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.inference import ModelIdentity, Predictor
from cotbox_clinic.domain.trail import ReportFile, Subject
from cotbox_clinic.imaging.studies import Study
from cotbox_clinic.pipeline.encoding import ReportBuilder
from cotbox_clinic.pipeline.prediction import answer_questions
from cotbox_clinic.pipeline.request import StepProgressCallback, StudyRequest, StudyResult
from cotbox_clinic.pipeline.study_loader import StudyLoader
from cotbox_clinic.pipeline.trails import build_answer_trail, build_failure_trails, read_study_subject
from cotbox_clinic.reports import artifacts
from cotbox_clinic.reports.dicom.sr import set_predecessors


def answer_study(
    study: Study,
    request: StudyRequest,
    predictor: Predictor | Callable[[], Predictor],
    engine: Engine,
    *,
    progress: StepProgressCallback = lambda stage, completed_count, total_count: None,
    find_predecessors: Callable[[Connection], Sequence[str]] | None = None,
    on_commit: Callable[[Connection, StudyResult], None] | None = None,
    on_failure: Callable[[Connection], None] | None = None,
) -> StudyResult:
    """Write one report for all questions and one trail for each. An exception is recorded in trails and re-raised.

    Args:
        predictor: A predictor, or a function that loads one. It is called only after an image has been read.
        find_predecessors: Updates `request.predecessors` in the trails' transaction, because a report may be verified
            while the model runs.
        on_commit: Runs in the trails' transaction.
        on_failure: Runs in the transaction that records a failure.
    """
    model = None
    with ExitStack() as rollback_stack:

        def discard_on_failure(file: ReportFile) -> ReportFile:
            rollback_stack.callback(artifacts.discard_report, file)
            return file

        try:
            started_at = time.perf_counter()
            with closing(StudyLoader(study, request)) as loader:
                seconds = {"render": time.perf_counter() - started_at}
                predictor = predictor() if callable(predictor) else predictor
                model = predictor.identity
                answers = answer_questions(loader, request.questions, predictor, progress)

            started_at = time.perf_counter()
            builder = ReportBuilder(request, loader, answers)
            report = discard_on_failure(artifacts.stage_report(builder.report, request.output_directory))
            states = builder.build_presentation_states() if request.presentation_state else ()
            images = builder.build_key_images() if request.key_image else ()
            state_files = tuple(discard_on_failure(artifacts.stage_companion(state, report)) for state in states)
            image_files = tuple(discard_on_failure(artifacts.stage_companion(image, report)) for image in images)
            seconds["report"] = time.perf_counter() - started_at
            trails = tuple(build_answer_trail(request, loader, *pair, report, seconds) for pair in builder.pairs)
        except Exception as error:
            record_failure(request, engine, error, read_study_subject(study), model, on_failure)
            raise

        with begin_write_transaction(engine) as connection:
            predecessors = list(find_predecessors(connection) if find_predecessors else request.predecessors)
            if predecessors != list(request.predecessors):
                artifacts.discard_report(report)
                set_predecessors(builder.report, predecessors)
                report = discard_on_failure(artifacts.stage_report(builder.report, request.output_directory))
                trails = tuple(trail.model_copy(update={"report": report}) for trail in trails)
            result = StudyResult(trails, report, state_files, image_files, builder.examined, loader.unreadable)
            for trail, answer in zip(trails, answers, strict=True):
                append_trail(connection, trail, answer.view.image)
            if on_commit:
                on_commit(connection, result)
            # The files are kept from here on, because a commit whose acknowledgment is lost may have succeeded.
            rollback_stack.pop_all()

    for file in (report, *state_files, *image_files):
        artifacts.publish_report(file)
    return replace(result, pictures=_save_overlays(builder, report)) if request.picture else result


def record_failure(
    request: StudyRequest,
    engine: Engine,
    error: Exception,
    subject: Subject,
    model: ModelIdentity | None = None,
    on_failure: Callable[[Connection], None] | None = None,
) -> None:
    """Append a failed trail for each question of `request`. `on_failure` runs in the same transaction."""
    with begin_write_transaction(engine) as connection:
        if on_failure:
            on_failure(connection)
        for trail in build_failure_trails(request, error, subject, model):
            append_trail(connection, trail, None)


def _save_overlays(builder: ReportBuilder, report: ReportFile) -> tuple[Path, ...]:
    paths = []
    for number, overlay in enumerate(builder.draw_overlays(), 1):
        paths.append(Path(f"{report.path.removesuffix('.dcm')}-{number}.png"))
        overlay.save(paths[-1], compress_level=1)
    return tuple(paths)
