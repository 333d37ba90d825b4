"""`models list`, `questions`, `download` and `check`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from cotbox_clinic.cli import options
from cotbox_clinic.cli.output import print_line
from cotbox_clinic.errors import ClinicError

app = typer.Typer()
models_app = typer.Typer(help="List, download and check models.", no_args_is_help=True)
app.add_typer(models_app, name="models")

_NAME_HELP = "An adapter name, a hub ID or a directory. Default: the configured model, else the default model."


@models_app.command("list")
def list_models(as_json: options.Json = False) -> None:
    """Show what each model needs, its licence, and how far it has been verified."""
    from cotbox_clinic.models.adapter import DEFAULT_MODEL, find_adapter, list_shipped_adapters
    from cotbox_clinic.models.devices import GIB, estimate_memory_bytes

    for adapter in map(find_adapter, list_shipped_adapters()):
        memory_gib = round(estimate_memory_bytes(adapter.get_parameter_count(), "bfloat16") / GIB, 1)
        manifest, is_default = adapter.manifest, adapter.name == DEFAULT_MODEL
        is_downloaded = bool(adapter.checkpoint.find_downloaded_directory())
        if as_json:
            manifest_fields = manifest.model_dump(include={"description", "family", "weights", "licence", "verified"})
            derived_fields = {"default": is_default, "memory_gib": memory_gib, "downloaded": is_downloaded}
            print(json.dumps({"name": adapter.name, **manifest_fields, **derived_fields}))
        else:
            print(f"{adapter.name}{' (default)' if is_default else ''}: {manifest.description}")
            print(f"  weights   {manifest.weights}{' (downloaded)' if is_downloaded else ''}")
            print(f"  needs     about {memory_gib} GiB in 16-bit precision")
            print(f"  licence   {manifest.licence}\n  verified  {manifest.verified}\n")


@models_app.command("questions")
def list_questions(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME_HELP)] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
) -> None:
    """Show the kinds of question that a model answers on each kind of image."""
    from cotbox_clinic.config import load_config
    from cotbox_clinic.domain.capabilities import ImageClass
    from cotbox_clinic.models.adapter import find_adapter

    adapter = find_adapter(name or load_config(config_file).model.name)
    calibration = adapter.load_calibration()
    if as_json:
        supported = calibration and [asdict(each) for each in sorted(calibration.capabilities.supported)]
        print(json.dumps({"name": adapter.name, "calibrated": calibration is not None, "capabilities": supported}))
    elif calibration is None:
        print_line(f"{adapter.name} is not calibrated: it answers any question, and none has been measured.")
    else:
        print_line(f"{adapter.name} answers these questions about adults, and withholds all others.")
        for image_class in ImageClass:
            if questions := calibration.capabilities.list_questions(image_class):
                print(f"\nOf {image_class.description}:")
                for question in questions:
                    print_line(f"  {question}")


@models_app.command("download")
def download_models(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAME_HELP)] = None,
    config_file: options.ConfigFile = None,
) -> None:
    """Download weights into $HF_HUB_CACHE. After that, the model needs no network."""
    from cotbox_clinic.config import load_config
    from cotbox_clinic.models.adapter import find_adapter

    settings = load_config(config_file).model
    for name in names or [settings.name or "", *filter(None, [settings.grounder])]:
        checkpoint = find_adapter(name).checkpoint
        for part in filter(None, (checkpoint, checkpoint.get_vision_tower())):
            print_line(f"{part.name} is in {part.download_files()}")


@models_app.command("check")
@options.add_model_options("grounder", "device", "precision", "recipe", "epochs")
def check_model(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME_HELP)] = None,
    as_json: options.Json = False,
    *,
    model_overrides: options.ModelOverrides,
    config_file: options.ConfigFile = None,
) -> None:
    """Verify on this machine that the cached path equals stock generate, gradients are finite and boxes parse."""
    from cotbox_clinic.config import load_config

    settings = load_config(config_file, model={"name": name, **model_overrides}).model

    from cotbox_clinic.models.loading import load_predictor
    from cotbox_clinic.models.self_test import SelfTestResult, measure_episode, run_self_tests

    def print_result(result: SelfTestResult) -> SelfTestResult:
        if not as_json:
            print_line(f"{'ok' if result.passed else 'FAILED':<8}{result.name:<17}{result.detail}")
        return result

    predictor = load_predictor(settings)
    model = predictor.identity
    if not as_json:
        print_line(f"{model.name} at {model.revision}, in {model.precision} on {model.device}")
    results = [print_result(result) for result in run_self_tests(predictor)]
    episode_result, seconds = measure_episode(predictor)
    results.append(print_result(episode_result))
    failed_names = [result.name for result in results if not result.passed]
    if as_json:
        summary = {"passed": not failed_names, "checks": list(map(asdict, results)), "seconds_per_question": seconds}
        print(json.dumps({**model.model_dump(mode="json"), **summary}))
    if failed_names:
        raise ClinicError(f"{model.name} failed these checks: {', '.join(failed_names)}.")
