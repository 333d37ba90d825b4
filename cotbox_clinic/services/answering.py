"""Answering questions for every study in local files: the use case of `ask` and `Client.answer_questions`."""

import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine

from cotbox_clinic.domain.inference import Predictor
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.errors import ClinicError, InvalidInputError
from cotbox_clinic.imaging.dicom.reader import read_header
from cotbox_clinic.imaging.errors import UnreadableFileError, translate_read_errors
from cotbox_clinic.imaging.sources import is_dicomdir, iterate_files, list_dicomdir_files
from cotbox_clinic.imaging.studies import SkippedFile, Study, assign_damaged_files, find_studies
from cotbox_clinic.pipeline import StudyRequest, StudyResult, answer_study, record_failure
from cotbox_clinic.pipeline.damaged_headers import read_common_subject
from cotbox_clinic.pipeline.request import StepProgressCallback
from cotbox_clinic.pipeline.trails import format_source_path
from cotbox_clinic.services.local_user import get_current_user

MAX_FILES_LISTED_PER_REASON = 5
ProgressTracker = Callable[[], AbstractContextManager[StepProgressCallback]]


@dataclass(frozen=True)
class StudyAttempt:
    study: Study
    study_count: int
    outcome: StudyResult | ClinicError


def build_local_requester() -> Requester:
    return Requester(via="ask", who=get_current_user(), address=socket.gethostname())


def answer_studies(
    paths: Sequence[Path],
    request: StudyRequest,
    engine: Engine,
    load_predictor: Callable[[], Predictor],
    *,
    on_skipped: Callable[[list[SkippedFile]], object],
    track_progress: ProgressTracker = lambda: nullcontext(lambda step, done, total: None),
) -> Iterator[StudyAttempt]:
    """Answer each study in `paths`, and yield its outcome once its trails are committed.

    Args:
        load_predictor: Called at most once, after the first image has been read.
        on_skipped: Receives the files that no answer is based on.
        track_progress: Entered once for each study.

    Raises:
        ClinicError: No study was found, the model cannot be loaded, or the only study failed. The failure of one of
            several studies is yielded instead, and the others are still answered.
    """
    _check_writable(request.output_directory)
    predictor: Predictor | None = None
    is_loading = False

    def get_predictor() -> Predictor:
        nonlocal predictor, is_loading
        if predictor is None:
            is_loading = True
            progress("Loading the model", 0, 0)
            predictor, is_loading = load_predictor(), False
        return predictor

    try:
        studies, skipped_files = _scan_paths(paths)
    except (ClinicError, OSError) as error:
        subject = read_common_subject(file for path in paths for file in _list_files(path))
        source = "\n".join(map(format_source_path, paths))
        record_failure(request, engine, error, subject.model_copy(update={"source": source}))
        raise
    on_skipped(skipped_files)
    for study in studies:
        outcome: StudyResult | ClinicError
        try:
            with track_progress() as progress:
                outcome = answer_study(study, request, get_predictor, engine, progress=progress)
            on_skipped([SkippedFile(path, reason, damaged=True) for path, reason in outcome.unreadable.items()])
        except ClinicError as error:
            if is_loading or len(studies) == 1:
                raise
            outcome = error
        yield StudyAttempt(study, len(studies), outcome)


def describe_skipped_files(files: Iterable[SkippedFile]) -> Iterator[str]:
    """Yield a line for every damaged file, but only for the first few others: a disc's viewer has hundreds."""
    counts: Counter[str] = Counter()
    for file in files:
        counts[file.reason] += not file.damaged
        if file.damaged or counts[file.reason] <= MAX_FILES_LISTED_PER_REASON:
            yield f"Left out {file.path}: {file.reason}"
    for reason, count in counts.items():
        if count > MAX_FILES_LISTED_PER_REASON:
            yield f"Left out {count - MAX_FILES_LISTED_PER_REASON} more, for the same reason: {reason}"


def _check_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        str(directory.absolute()).encode()  # The trail stores the path as UTF-8.
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the path is not valid UTF-8"
        message = f"Cannot write reports into {directory}: {cause}. Choose another output directory."
        raise InvalidInputError(message) from None


def _scan_paths(paths: Sequence[Path]) -> tuple[list[Study], list[SkippedFile]]:
    """Return the studies to answer, and the skipped files that belong to none of them."""
    scan = find_studies(paths[0] if len(paths) == 1 else dict.fromkeys(_expand_paths(paths)))
    if not scan.studies:
        first_error = next((f" ({file.path}: {file.reason})" for file in scan.unreadable), "")
        raise InvalidInputError(f"None of the {len(paths)} sources contains a readable DICOM file{first_error}")
    # If no study has an image, the pipeline raises an error that says what the files of the first one are.
    studies = [study for study in scan.studies if study.images] or list(scan.studies[:1])
    studies = assign_damaged_files(studies, scan.unreadable)
    non_images = [file for study in scan.studies if not study.images for file in study.skipped_files]
    assigned = {file for study in studies for file in study.skipped_files}
    return studies, [file for file in (*scan.unreadable, *non_images) if file not in assigned]


def _expand_paths(paths: Iterable[Path]) -> Iterator[Path]:
    """Replace each directory and each DICOMDIR with its files. Raises UnreadableFileError if a path does not exist."""
    for path in paths:
        header = None
        with suppress(UnreadableFileError):  # `find_studies` reports a damaged file.
            header = read_header(path)
        with translate_read_errors(path):
            path.stat()
            files = list_dicomdir_files(header, path.parent) if header and is_dicomdir(header) else _list_files(path)
        yield from files


def _list_files(path: Path) -> Iterable[Path]:
    return iterate_files(path) if path.is_dir() else [path]
