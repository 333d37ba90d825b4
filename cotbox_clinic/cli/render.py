"""`render`: write one frame as the model receives it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cotbox_clinic.cli.context import tolerate_invalid_dicom
from cotbox_clinic.errors import UsageError
from cotbox_clinic.imaging.windows import WINDOW_HELP, parse_window

app = typer.Typer()


@app.command("render")
@tolerate_invalid_dicom()
def render_png(
    file: Annotated[Path, Argument(metavar="FILE", help="A DICOM image.")],
    output_file: Annotated[Path, Option("--out", metavar="PNG", help="The output file.")],
    frame: Annotated[int, Option(metavar="N", help="The frame, counted from 1.")] = 1,
    window: Annotated[str | None, Option("--window", metavar="WINDOW", help=WINDOW_HELP)] = None,
) -> None:
    """Write the model's input image before resizing: 8 bits, at the stored size."""
    from cotbox_clinic.imaging.rendering import render_full_size

    if output_file.suffix.lower() != ".png" and output_file.is_file():
        raise UsageError(f"--out would overwrite {output_file}, which is not a .png file; choose another name")
    image = render_full_size(file, frame, None if window is None else parse_window(window))
    output_file.parent.mkdir(parents=True, exist_ok=True)
    image.save(output_file, "PNG", compress_level=3)
