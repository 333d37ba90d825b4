"""Options that several commands share. A default of None or False leaves the value to the configuration."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Command = Callable[..., None]
ModelOverrides = dict[str, str | int | None]

DEFAULT_LIMIT = 50
ConfigFile = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="Default: $COTBOX_CONFIG, else config.toml in $COTBOX_HOME."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line, and nothing else.")]
Limit = Annotated[
    int | None, Option(min=0, max=10**9, metavar="N", help=f"0 for all. Default: {DEFAULT_LIMIT}, or all with --json.")
]
TrailId = Annotated[str, Argument(metavar="ID", help="A trail ID or a unique prefix.")]
# By key of the configuration's [model] table.
MODEL_OPTIONS = {
    "name": Annotated[str | None, Option("--model", metavar="NAME", help="An adapter name, a hub ID or a directory.")],
    "grounder": Annotated[str | None, Option("--grounder", metavar="NAME", help="Another model to predict the boxes.")],
    "device": Annotated[str | None, Option("--device", metavar="DEVICE", help="cpu, cuda, cuda:1, mps, ...")],
    "precision": Annotated[str | None, Option("--precision", metavar="TYPE", help="float32, bfloat16 or float16.")],
    "recipe": Annotated[str | None, Option("--recipe", metavar="NAME", help="Adaptation settings: default or paper.")],
    "epochs": Annotated[int | None, Option("--epochs", metavar="N", help="Adaptation epochs; 0 disables adaptation.")],
}


def resolve_limit(limit: int | None, as_json: bool) -> int | None:
    """Return the maximum row count for a `Limit` option, or None for all rows."""
    return DEFAULT_LIMIT if limit is None and not as_json else limit or None


def add_model_options(*keys: str) -> Callable[[Command], Command]:
    """Expand the command's parameter `model_overrides` into the MODEL_OPTIONS of `keys`, by default all of them."""
    return add_option_group("model_overrides", {key: MODEL_OPTIONS[key] for key in keys or MODEL_OPTIONS})


def add_option_group(
    group_name: str, annotations: Mapping[str, object], convert: Callable[[dict[str, Any]], object] = dict
) -> Callable[[Command], Command]:
    """Replace the command's parameter `group_name` with one option for each of `annotations`.

    The command receives `convert(values)`, where `values` has the keys of `annotations` and None for unset options.
    """

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {key: arguments.pop(f"{group_name}_{key}") for key in annotations}
            command(**arguments, **{group_name: convert(values)})

        kind = inspect.Parameter.KEYWORD_ONLY
        group = [
            inspect.Parameter(f"{group_name}_{key}", kind, default=None, annotation=annotation)
            for key, annotation in annotations.items()
        ]
        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += group if parameter.name == group_name else [parameter.replace(kind=kind)]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command
