"""The public Python API. Import its names from `cotbox_clinic`."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache
from pathlib import Path
from typing import Literal, Self

from sqlalchemy import Engine

from cotbox_clinic.config import load_config
from cotbox_clinic.database import connect_database, translate_database_errors
from cotbox_clinic.domain.inference import AnswerStatus, ModelSettings, Precision, Predictor
from cotbox_clinic.domain.trail import Result
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.imaging.dicom.reader import tolerate_invalid_values
from cotbox_clinic.imaging.studies import SkippedFile
from cotbox_clinic.imaging.windows import parse_window
from cotbox_clinic.pipeline import StudyRequest
from cotbox_clinic.services.answering import answer_studies, build_local_requester, describe_skipped_files
from cotbox_clinic.services.model_loader import ModelLoader, load_model
from cotbox_clinic.services.search import TrailSummary, list_trail_summaries
from cotbox_clinic.services.staging import Source, stage_sources

__all__ = [
    "Client",
    "ModelLoader",
    "ModelSettings",
    "Predictor",
    "Result",
    "SkippedFilesWarning",
    "StudiesFailedError",
    "TrailSummary",
]


class StudiesFailedError(ClinicError):
    """At least one study of a call with several studies failed.

    Attributes:
        results: The results of the other studies. Their reports and trails are stored.
        errors: One error for each failed study.
    """

    def __init__(self, results: Sequence[Result], errors: Sequence[ClinicError]) -> None:
        super().__init__(results, errors)
        self.results, self.errors = list(results), list(errors)

    def __str__(self) -> str:
        return "\n".join([f"{len(self.errors)} study(ies) could not be answered:", *map(str, self.errors)])


class SkippedFilesWarning(UserWarning):
    """Some input files were damaged or were not images, so no answer is based on them."""


class Client:
    """Answers questions and searches the audit trail, with the configuration and database of the command line.

    The database is opened and the model is loaded on first use, once for each client. Threads may share a client;
    `answer_questions` calls run one at a time. A client is a context manager that calls `close` on exit.

    Args:
        config_file: The TOML configuration. Default: `$COTBOX_CONFIG`, else `config.toml` in `$COTBOX_HOME`.
        model: An adapter name, a hub ID or a directory. This and the next five parameters override the `[model]`
            table of the configuration, unless they are None.
        grounder: Another model that predicts the boxes.
        device: A torch device, such as "cpu" or "cuda:1".
        precision: The floating-point type of the weights.
        recipe: The adaptation settings: the adapter's own ("default") or those of the paper.
        epochs: The number of adaptation epochs; 0 disables adaptation.
        model_loader: Builds the `Predictor` from the resolved `ModelSettings`. Replace it to inject a fake.

    Raises:
        UsageError: A parameter is invalid.
        ClinicError: The configuration file is missing or invalid.
    """

    def __init__(
        self,
        config_file: str | os.PathLike[str] | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        grounder: str | os.PathLike[str] | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        recipe: Literal["default", "paper"] | None = None,
        epochs: int | None = None,
        model_loader: ModelLoader = load_model,
    ) -> None:
        names = {"name": _format_model_name(model), "grounder": _format_model_name(grounder)}
        overrides = {**names, "device": device, "precision": precision, "recipe": recipe, "epochs": epochs}
        self._config = config = load_config(None if config_file is None else Path(config_file), model=overrides)
        self._get_predictor = cache(lambda: model_loader(config.model))
        self._engine: Engine | None = None
        self._engine_lock, self._model_lock = threading.Lock(), threading.Lock()

    def answer_questions(
        self,
        source: Source | Iterable[Source],
        questions: str | Iterable[str],
        *,
        output_directory: str | os.PathLike[str] | None = None,
        frame: int | None = None,
        window: str | None = None,
        presentation_state: bool = False,
        key_image: bool = False,
    ) -> list[Result]:
        """Answer each question for each study, as `cotbox-clinic ask` does.

        Each study gets one Structured Report, and each answer an overlay PNG and an audit trail. A study that fails
        gets trails with the status "failed".

        Args:
            source: The path of a DICOM file, a directory or a DICOMDIR; a pydicom `Dataset` with pixel data; or
                several of these, whose images are grouped into studies like the files of one directory.
            questions: One question or up to 100. Duplicates are answered once.
            output_directory: Receives the reports and overlays. Default: `reports_dir` of the configuration.
            frame: Answer for this frame or slice alone. The first is 1.
            window: "lung", "soft-tissue", "brain" or "bone" (CT only), or "CENTER,WIDTH". Default: the file's own.
            presentation_state: Also write the boxes as a Presentation State.
            key_image: Also write each overlay as a DICOM image.

        Returns:
            One result for each study and distinct question, ordered by study and then by question. Its attributes are
            the fields of `ask --json`. `answer` is None unless `status` is "answered".

        Raises:
            UsageError: A parameter is invalid.
            InvalidInputError: `source` contains no readable image, or `output_directory` is not writable.
            ModelLoadError: The model cannot be loaded. The next call tries again.
            StudiesFailedError: `source` has several studies and at least one failed. It holds the other results.
            ClinicError: The base class of these and of database errors.
            OSError: A report cannot be written.

        Warns:
            SkippedFilesWarning: Some files of `source` were not used.
        """
        if frame is not None and frame < 1:
            raise UsageError(f"frame must be at least 1; got {frame}.")
        request = StudyRequest(
            [questions] if isinstance(questions, str) else list(questions),
            build_local_requester(),
            self._config.reports_dir if output_directory is None else Path(output_directory),
            frame,
            None if window is None else parse_window(window),
            presentation_state=presentation_state,
            key_image=key_image,
            picture=True,
        )
        skipped_files: list[SkippedFile] = []
        with (
            tolerate_invalid_values(),
            stage_sources(source, self._config.home) as paths,
            self._model_lock,
            self._open_database() as engine,
        ):
            attempts = answer_studies(paths, request, engine, self._get_predictor, on_skipped=skipped_files.extend)
            outcomes = [attempt.outcome for attempt in attempts]
        if skipped_files:
            warnings.warn("\n".join(describe_skipped_files(skipped_files)), SkippedFilesWarning, stacklevel=2)
        results = [trail.result for each in outcomes if not isinstance(each, ClinicError) for trail in each.trails]
        if errors := [each for each in outcomes if isinstance(each, ClinicError)]:
            raise StudiesFailedError(results, errors)
        return results

    def search_trails(
        self,
        *,
        patient_id: str | None = None,
        patient: str | None = None,
        accession_number: str | None = None,
        study_instance_uid: str | None = None,
        report_uid: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        on: date | str | None = None,
        modality: str | None = None,
        sender: str | None = None,
        question: str | None = None,
        answer: str | None = None,
        status: AnswerStatus | Literal["failed"] | None = None,
        model: str | None = None,
        min_confidence: float | None = None,
        max_confidence: float | None = None,
        verdict: Literal["agree", "disagree", "none"] | None = None,
        changed: bool = False,
        disagreed: bool = False,
        least_certain: bool = False,
        limit: int | None = None,
    ) -> list[TrailSummary]:
        """Return the trails that match every given filter, as `cotbox-clinic audit list --json` does.

        Args:
            patient_id: Exactly this Patient ID, including its case.
            patient: A Patient ID in any case, or a family name with or without given names.
            accession_number: The Accession Number.
            study_instance_uid: The Study Instance UID.
            report_uid: The SOP Instance UID of a report.
            since: Asked on or after this date or datetime (local time unless it has a time zone). A string may also
                be a month, a year or an age: "2026-03", "2026", "yesterday", "7d".
            until: Asked on or before this date.
            on: Asked on this day, or in this month or year.
            modality: The modality code, such as "DX".
            sender: The sender's AE title, or the account that asked.
            question: Any part of the question.
            answer: The whole answer.
            status: The status of the result.
            model: The name of the model that answered.
            min_confidence: The inclusive lower bound, from 0 to 1.
            max_confidence: The inclusive upper bound, from 0 to 1.
            verdict: The latest verdict of a reviewer; "none" selects unreviewed trails.
            changed: Only trails in which adaptation changed the answer.
            disagreed: Only trails in which the image and the crop gave different answers in some epoch.
            least_certain: Order by ascending confidence. Default: newest first.
            limit: The maximum number of trails. Default: all.

        Raises:
            UsageError: A filter is an empty string or is invalid, or `limit` is negative.
            ClinicError: The database cannot be used.
        """
        values = {
            "patient": patient,
            "accession": accession_number,
            "study": study_instance_uid,
            "report": report_uid,
            "since": since,
            "until": until,
            "on": on,
            "modality": modality,
            "sender": sender,
            "question": question,
            "answer": answer,
            "status": status,
            "model": model,
            "min_confidence": min_confidence,
            "max_confidence": max_confidence,
            "verdict": verdict,
            "changed": changed or None,
            "disagreed": disagreed or None,
        }
        filters = {name: str(value) for name, value in values.items() if value is not None}
        with self._open_database() as engine:
            order: Literal["least_certain", "newest"] = "least_certain" if least_certain else "newest"
            return list_trail_summaries(engine, filters, None if patient_id is None else str(patient_id), order, limit)

    def close(self) -> None:
        """Close the database connections and release the model. A later call opens and loads them again."""
        with self._model_lock, self._engine_lock:
            self._get_predictor.cache_clear()
            if self._engine:
                self._engine.dispose()
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @contextmanager
    def _open_database(self) -> Iterator[Engine]:
        with self._engine_lock:
            engine = self._engine = self._engine or connect_database(self._config.database_url)
        with translate_database_errors(engine):
            yield engine


def _format_model_name(name: str | os.PathLike[str] | None) -> str | None:
    """Make a path absolute, because `Path("./tuned")` drops the prefix that distinguishes it from an adapter name."""
    return str(Path(name).absolute()) if isinstance(name, os.PathLike) else name
