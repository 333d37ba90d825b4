"""`eval` and `tune`: evaluating a model, and training an adapter."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cotbox_clinic.cli import input_check, options
from cotbox_clinic.cli.output import escape_control_characters, print_line, print_message
from cotbox_clinic.errors import UsageError

app = typer.Typer()
app.add_typer(input_check.app, name="input-check")

_DATASET_NAMES = "slake, vqa-rad, pathvqa, nih-chest, chest-lungs or site"


@app.command("eval")
@options.add_model_options()
def run_evaluation(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help=_DATASET_NAMES)],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The data set, in its published layout.")],
    split: Annotated[Literal["train", "validate", "test"], typer.Option()] = "test",
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="A seeded sample of the questions.")] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only the questions that contain this.")] = "",
    ablation: Annotated[bool, typer.Option("--ablation", help="Add the other rows of the paper's Table 3.")] = False,
    as_json: options.Json = False,
    *,
    model_overrides: options.ModelOverrides,
    config_file: options.ConfigFile = None,
) -> None:
    """Measure a model on a data set. An interrupted run resumes where it stopped."""
    from cotbox_clinic.config import load_config
    from cotbox_clinic.training.evaluation.evaluate import EvaluationJob, evaluate_model

    config = load_config(config_file, model=model_overrides)
    job = EvaluationJob(dataset, directory, split, match, limit, ablation)
    metrics = evaluate_model(job, config.model, config.home / "eval", print_message)
    print(json.dumps(metrics) if as_json else "\n".join(_format_metrics(metrics)))


@app.command("tune")
@options.add_model_options("name", "device", "precision")
def run_tuning(
    data: Annotated[list[str], typer.Option(metavar="SET=DIR", help=f"Once for each of {_DATASET_NAMES}.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The new adapter's directory.")],
    work_directory: Annotated[
        Path | None,
        typer.Option("--work", metavar="DIR", help="For features and checkpoints. Default: $COTBOX_HOME/tune."),
    ] = None,
    calibrate_only: Annotated[
        bool, typer.Option("--calibrate-only", help="Keep the model's weights, and only calibrate it.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**32)] = 0,
    epoch_scale: Annotated[
        float, typer.Option("--effort", metavar="X", min=0, max=100, help="Scales every stage's epochs.")
    ] = 1.0,
    *,
    model_overrides: options.ModelOverrides,
    config_file: options.ConfigFile = None,
) -> None:
    """Train and calibrate an adapter. An interrupted run resumes where it stopped."""
    pairs = [each.partition("=") for each in data]
    if not all(directory for _, _, directory in pairs):
        raise UsageError("Write each --data as SET=DIR, such as slake=data/slake.")

    from cotbox_clinic.config import load_config
    from cotbox_clinic.training.compact.heads import StageEpochs
    from cotbox_clinic.training.tuning import TuningJob, tune_adapter

    config = load_config(config_file, model=model_overrides)
    epochs = StageEpochs(**{stage: max(1, round(count * epoch_scale)) for stage, count in vars(StageEpochs()).items()})
    datasets = [(name, Path(directory).expanduser().resolve()) for name, _, directory in pairs]
    work_directory = work_directory or config.home / "tune"
    job = TuningJob(
        datasets, config.model, output_directory, work_directory, seed, epochs, calibrate_only, print_message
    )
    tune_adapter(job)
    print_line(f"Wrote the adapter. Use it with --model {output_directory}. {work_directory} can be deleted.")


def _format_metrics(metrics: dict[str, Any]) -> Iterator[str]:
    yield escape_control_characters(
        f"{metrics['model']['name']} on {metrics['dataset']}, {metrics['split']} split; 95% intervals"
    )
    rows = {"": metrics, **metrics["ablation"]}
    yield _format_row("", "questions", "score", "unadapted", "gain", "image-blind")
    for title, row in rows.items():
        if title:
            yield title.replace("_", " ")
        for name, count in row["questions"].items():
            score, gain = (
                f"{value:.1f} ({low:.1f} to {high:.1f})"
                for value, (low, high) in (
                    (row[name], row["intervals"][name]),
                    (row["gain"][name], row["gain_intervals"][name]),
                )
            )
            yield _format_row(
                name.replace("_", " "), count, score, row["unadapted"][name], gain, row["image_blind"].get(name)
            )
    yield ""
    yield _format_row("with abstention", "questions", "given", "right")
    for title, kind in (("yes or no", "yes_no"), ("other answers", "other")):
        yield _format_row(title, *metrics[kind].values())
    if metrics["findings"]:
        yield ""
        yield _format_row("", "positives", "AUC", "sensitivity", "specificity", "given", "right")
    for name, row in metrics["findings"].items():
        auc_text = row["auc"] and "{:.2f} ({:.2f} to {:.2f})".format(row["auc"], *row["auc_interval"])
        yield _format_row(
            name,
            row["positives"],
            auc_text,
            row["sensitivity"],
            row["specificity"],
            row["given"],
            row["right_when_given"],
        )


def _format_row(title: str, *cells: object) -> str:
    texts = ("-" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"{title:<19}" + "".join(
        text.rjust(width) for text, width in zip(texts, (10, 22, 13, 22, 13, 8), strict=False)
    )
