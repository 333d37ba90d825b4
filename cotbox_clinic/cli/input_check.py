"""`input-check`: measuring and retraining the classifier that screens chest radiographs."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from cotbox_clinic.cli import options
from cotbox_clinic.cli.output import print_line, print_message
from cotbox_clinic.errors import UsageError

app = typer.Typer(help="Measure or retrain the input check of chest radiographs.", no_args_is_help=True)

ChestDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The chest-large data set.")]


@app.command("eval")
def evaluate_check(
    directory: ChestDirectory,
    split: Annotated[Literal["train", "validate", "test"], typer.Option()] = "test",
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the shipped weights.")] = None,
    as_json: options.Json = False,
) -> None:
    """Count the outcomes on ordinary films, on rotated, flipped, negative and cut-off copies, and on Open-i."""
    from cotbox_clinic.models.adapter import find_adapter
    from cotbox_clinic.models.input_check import load_input_checker
    from cotbox_clinic.training.input_check.evaluation import evaluate_input_check
    from cotbox_clinic.training.input_check.radiographs import FULL_SIZE, list_openi_pairs, list_radiographs

    paths, pairs = list_radiographs(directory, split, FULL_SIZE), list_openi_pairs(directory)
    weights = weights or find_adapter(None).find_input_check()
    assert weights, "the default model is calibrated, so it has an input check"
    counts = evaluate_input_check(load_input_checker(weights), paths, pairs, print_message)
    if as_json:
        print(json.dumps(counts))
        return
    for name, outcomes in counts.items():
        total = sum(outcomes.values())
        print(
            f"{name}: " + ", ".join(f"{outcome} {count} ({count / total:.1%})" for outcome, count in outcomes.items())
        )


@app.command("tune")
def tune_check(
    directory: ChestDirectory,
    lungs_directory: Annotated[Path, typer.Option("--chest-lungs", metavar="DIR", help="The chest-lungs data set.")],
    slake_directory: Annotated[Path, typer.Option("--slake", metavar="DIR", help="The SLAKE data set.")],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The new weight file.")],
    encoder: Annotated[
        str, typer.Option(metavar="NAME", help="A ResNet's hub id or directory.")
    ] = "microsoft/resnet-18",
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**32)] = 0,
    effort: Annotated[float, typer.Option(metavar="X", min=0, max=100, help="Scales the step counts.")] = 1.0,
    config_file: options.ConfigFile = None,
) -> None:
    """Train the input check on the CPU. Run it again after an interruption to resume."""
    if output_path.exists():
        raise UsageError(f"{output_path} exists. Name a new file with --out.")

    from cotbox_clinic.config import load_config
    from cotbox_clinic.training.input_check.tuning import InputCheckJob, tune_input_check

    job = InputCheckJob(
        directory.resolve(), lungs_directory.resolve(), slake_directory.resolve(), encoder, seed, effort
    )
    tune_input_check(job, output_path, load_config(config_file).home / "tune", print_message)
    print_line(f"Wrote {output_path}. An adapter uses it as its input_check.safetensors.")
