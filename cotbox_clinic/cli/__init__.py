"""The command line. Commands import their dependencies when they run, so that `--help` and searches start quickly."""

import sys
from typing import TYPE_CHECKING

import typer

from cotbox_clinic.cli import ask, audit, models, node, render, review, training
from cotbox_clinic.cli.output import print_message
from cotbox_clinic.errors import ClinicError

if TYPE_CHECKING:
    from cotbox_clinic.services.model_loader import ModelLoader

app = typer.Typer(
    help="Ask questions about DICOM studies; get each answer as a Structured Report with its evidence box and trail.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_module in (ask, render, node, audit, review, models, training):
    app.add_typer(command_module.app)


def main(model_loader: "ModelLoader | None" = None) -> None:
    """Run the command in `sys.argv`. `ask` and `audit replay` load their model with `model_loader`, if given."""
    try:
        app(prog_name="cotbox-clinic", obj=model_loader)
    except (ClinicError, OSError) as error:
        for line in f"Error: {error}".splitlines():
            print_message(line)
        sys.exit(error.exit_status if isinstance(error, ClinicError) else 1)
