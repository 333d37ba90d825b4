"""`ask`: answer questions about the studies in a file or directory."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cotbox_clinic.cli.context import open_database, suspend_garbage_collection, tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile, Json, ModelOverrides, add_model_options
from cotbox_clinic.domain.question_limits import validate_questions
from cotbox_clinic.errors import UsageError
from cotbox_clinic.imaging.windows import WINDOW_HELP, parse_window

if TYPE_CHECKING:
    from cotbox_clinic.domain.inference import Predictor

QUESTION_WORDS = ("any", "are", "can", "do", "does", "how", "is", "what", "where", "which")

app = typer.Typer()


@app.command("ask")
@add_model_options()
@tolerate_invalid_dicom()
def ask_questions(
    context: typer.Context,
    path: Annotated[Path, Argument(metavar="PATH", help="A DICOM file, a directory or a DICOMDIR.")],
    questions: Annotated[list[str], Argument(metavar="QUESTION...", help="Each in quotes.")],
    *,
    as_json: Json = False,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="For reports and pictures. Default: $COTBOX_HOME/reports.")
    ] = None,
    frame: Annotated[
        int | None, Option(metavar="N", min=1, help="Answer for this frame or slice alone, counting from 1.")
    ] = None,
    window: Annotated[str | None, Option(metavar="NAME", help=WINDOW_HELP)] = None,
    presentation_state: Annotated[
        bool, Option("--presentation-state", help="Also write the boxes as a Presentation State.")
    ] = False,
    key_image: Annotated[bool, Option("--key-image", help="Also write each picture as a DICOM image.")] = False,
    model_overrides: ModelOverrides,
    config_file: ConfigFile = None,
) -> None:
    """Answer questions about a study, and write a Structured Report and a picture with each box."""
    _check_quoting(questions)
    validate_questions(questions)
    parsed_window = None if window is None else parse_window(window)

    with suspend_garbage_collection():
        from cotbox_clinic.cli.ask_output import print_attempts, print_skipped_files, show_progress
        from cotbox_clinic.pipeline import StudyRequest
        from cotbox_clinic.services.answering import answer_studies, build_local_requester
        from cotbox_clinic.services.model_loader import load_model

    @suspend_garbage_collection()
    def load_predictor() -> "Predictor":
        return (context.obj or load_model)(config.model)

    with open_database(config_file, model=model_overrides) as (config, engine):
        request = StudyRequest(
            questions,
            build_local_requester(),
            output_directory or config.reports_dir,
            frame,
            parsed_window,
            presentation_state=presentation_state,
            key_image=key_image,
            picture=True,
        )
        attempts = answer_studies(
            [path], request, engine, load_predictor, on_skipped=print_skipped_files, track_progress=show_progress
        )
        print_attempts(attempts, as_json)


def _check_quoting(questions: list[str]) -> None:
    """Reject the extra arguments that the shell makes of `*.dcm` or of an unquoted question."""
    for question in questions:
        # Unlike pathlib, os.path does not raise for text that is too long for a file name.
        if os.path.isfile(question) or (os.sep in question and os.path.isdir(question)):  # noqa: PTH112, PTH113
            raise UsageError(f"{question} is a path, not a question. Give one file or directory, then the questions.")
    if len(questions) > 1 and questions[0].casefold() in QUESTION_WORDS:
        raise UsageError(f'"{questions[0]}" is not a whole question. Put each one in quotes: "is there effusion?".')
