"""An adapter: a directory whose adapter.toml names the weights to load and their prompt format. Imports no torch."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from cotbox_clinic.domain.calibration import Calibration
from cotbox_clinic.domain.inference import EpisodeSettings, FrozenModel
from cotbox_clinic.errors import ModelLoadError, format_validation_error
from cotbox_clinic.models.checkpoint import CONFIG_FILENAME, ModelCheckpoint
from cotbox_clinic.models.vlm.box_format import BoxFormat
from cotbox_clinic.toml_files import read_toml

DEFAULT_MODEL = "compact"
MANIFEST_FILENAME = "adapter.toml"
LORA_FILENAME = "lora.safetensors"
HEADS_FILENAME = "heads.safetensors"
CALIBRATION_FILENAME = "calibration.json"
OOD_FILENAME = "reference.safetensors"
INPUT_CHECK = "input_check.safetensors"
TEXT_PLACEHOLDER = "{text}"

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?")
_FAMILY_OF_MODEL_TYPE = {
    "gemma3": "medgemma",
    "hulumed_qwen2": "hulu-med",
    "hulumed_qwen3": "hulu-med",
    "idefics3": "smolvlm",
    "llava": "llava",
    "llava_llama": "llava",
    "llava_mistral": "llava-med",
    "qwen2_5_vl": "qwen2.5-vl",
    "qwen3_vl": "qwen3-vl",
}
_FAMILY_SETTINGS = ("template", "max_image_tokens", "prompts", "box")


class Prompts(FrozenModel):
    """The instructions to which the soft prompts are added. Each is padded with line breaks to its prompt's length."""

    answer: str = "Answer the question about this medical image with a single word or a short phrase."
    box: str = "Give the bounding box of the region that answers the question, as JSON."
    lower_case: bool = Field(False, description="The model was tuned on lower-case questions that end in '?'.")


class ModelScope(FrozenModel):
    """The header values that a model supports. An empty list or an empty header value restricts nothing."""

    modalities: tuple[str, ...] = ()
    excluded_body_parts: tuple[str, ...] = ()


class Manifest(FrozenModel):
    """The contents of adapter.toml."""

    description: str = ""
    licence: str = ""
    verified: Literal["real weights", "architecture only", "no"] = "no"
    family: Literal["smolvlm", "llava", "llava-med", "hulu-med", "qwen2.5-vl", "qwen3-vl", "medgemma", "stock"]
    weights: str = Field(description="A hub id, or a directory relative to the adapter's.")
    revision: str = "main"
    billion_parameters: float | None = Field(None, gt=0, description="Unset: estimated from the weights' size.")
    remote_code: bool = Field(False, description="The checkpoint's own Python code is needed to load it.")
    template: str | None = Field(None, description="One turn: image token, then {text}. Unset: the model's own.")
    max_image_tokens: int = Field(1024, ge=16, description="For families whose token count grows with the image.")
    tile: int | None = Field(None, gt=0, description="The side of the vision tower's square input, in pixels.")
    prompts: Prompts = Prompts()
    box: BoxFormat = BoxFormat()
    scope: ModelScope = ModelScope()
    episode: EpisodeSettings = Field(EpisodeSettings(), description="The model's default recipe.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.template is not None and self.template.count(TEXT_PLACEHOLDER) != 1:
            raise ValueError(f"template must hold {TEXT_PLACEHOLDER} once")
        if self.box.padded and self.family == "smolvlm":
            raise ValueError("box.padded: SmolVLM stretches an image, and never pads it")
        return self


@dataclass(frozen=True)
class Adapter:
    name: str
    directory: Path
    manifest: Manifest

    @classmethod
    def from_directory(cls, directory: Path) -> "Adapter":
        return cls(
            directory.resolve().name,
            directory,
            _parse_manifest(read_toml(directory / MANIFEST_FILENAME), directory / MANIFEST_FILENAME),
        )

    @cached_property
    def checkpoint(self) -> ModelCheckpoint:
        return ModelCheckpoint(self.manifest.weights, self.manifest.revision, self.directory, self.manifest.remote_code)

    @property
    def source(self) -> str:
        """The name with which `find_adapter` finds this adapter from any working directory."""
        if self.directory in list_shipped_adapters().values():
            return str(self.checkpoint.local_directory or self.name)
        return str(self.directory.resolve())

    def get_parameter_count(self) -> float:
        billions = self.manifest.billion_parameters
        return billions * 1e9 if billions else self.checkpoint.estimate_parameter_count()

    def check_family(self) -> None:
        """Reject weights of a related family, which may load without an error and then misplace every box."""
        declared, detected = self.manifest.family, _detect_family(self.checkpoint)
        if detected and declared not in (detected, "stock") and {declared, detected} != {"llava", "llava-med"}:
            raise ModelLoadError(
                f"{self.checkpoint} is not a {declared} model. Set family = {detected!r} in its {MANIFEST_FILENAME}."
            )

    def check_trust(self, trusted: tuple[str, ...]) -> None:
        """Reject a model with `remote_code` unless `trusted` names its checkpoint and the code is pinned."""
        if not self.manifest.remote_code:
            return
        name = str(self.checkpoint)
        if name not in trusted:
            raise ModelLoadError(
                f"{self.name} runs Python code that comes with its weights. If you trust it, add {name!r} to "
                "trust_remote_code in the [model] table of the config file."
            )
        if not (self.checkpoint.local_directory or re.fullmatch("[0-9a-f]{40}", self.manifest.revision)):
            raise ModelLoadError(
                f"{self.name} runs code from the hub. Set revision in its {MANIFEST_FILENAME} to a full commit hash."
            )
        for path in self.checkpoint.download_files().glob("*config.json"):
            if re.search(r'"[\w.-]+/[\w.-]+--\w+\.\w+"', path.read_text(encoding="utf-8")):
                raise ModelLoadError(f"{path} loads code from another repository, whose revision cannot be pinned.")

    def find_file(self, name: str) -> Path | None:
        return path if (path := self.directory / name).is_file() else None

    def find_input_check(self) -> Path | None:
        """Return the input check of a calibrated model: the adapter's own file, or else the shipped one."""
        if not self.find_file(CALIBRATION_FILENAME):
            return None
        return self.find_file(INPUT_CHECK) or Path(str(files("cotbox_clinic.adapters"))) / INPUT_CHECK

    def load_calibration(self) -> Calibration | None:
        path = self.find_file(CALIBRATION_FILENAME)
        try:
            return Calibration.model_validate_json(path.read_bytes()) if path else None
        except (OSError, ValidationError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ModelLoadError(f"Cannot load {self.name}: {path} is not a valid calibration: {cause}") from error

    def compute_sha256(self) -> str:
        """Return the hash of every file in the directory that affects an answer."""
        digest = hashlib.sha256()
        paths = (
            *map(
                self.find_file, (MANIFEST_FILENAME, LORA_FILENAME, HEADS_FILENAME, CALIBRATION_FILENAME, OOD_FILENAME)
            ),
            self.find_input_check(),
        )
        for path in filter(None, paths):
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
        return digest.hexdigest()


def list_shipped_adapters() -> dict[str, Path]:
    root = Path(str(files("cotbox_clinic.adapters")))
    return {path.parent.name: path.parent for path in sorted(root.glob(f"*/{MANIFEST_FILENAME}"))}


def find_adapter(name: str | None) -> Adapter:
    """Return the adapter for `name`, or the default adapter if `name` is empty.

    `name` is a shipped adapter, a directory with an adapter or a checkpoint, or a hub id with an optional @revision.
    Any other value raises ModelLoadError.
    """
    shipped = list_shipped_adapters()
    name = (name or "").strip() or DEFAULT_MODEL
    directory = shipped.get(name) or Path(name).expanduser()
    if directory.name == MANIFEST_FILENAME:
        directory = directory.parent
    if (directory / MANIFEST_FILENAME).is_file():
        return Adapter.from_directory(directory)
    if (directory / CONFIG_FILENAME).is_file():
        return _create_family_adapter(directory.resolve().name, ModelCheckpoint(str(directory.resolve())))
    if directory.exists():
        raise ModelLoadError(
            f"{name} is not a model. Name a directory with {MANIFEST_FILENAME}, or {CONFIG_FILENAME} and weights."
        )
    if not (hub_id := _HUB_ID.fullmatch(name)):
        raise ModelLoadError(f"There is no model {name!r}. Name one of {', '.join(shipped)}, a hub id or a path.")
    for adapter in (Adapter.from_directory(path) for key, path in shipped.items() if key != DEFAULT_MODEL):
        if adapter.manifest.weights == hub_id["id"]:
            revised = adapter.manifest.model_copy(update={"revision": hub_id["revision"]})
            return Adapter(name, adapter.directory, revised) if hub_id["revision"] else adapter
    return _create_family_adapter(name, ModelCheckpoint(hub_id["id"], hub_id["revision"] or "main"))


def _create_family_adapter(name: str, checkpoint: ModelCheckpoint) -> Adapter:
    """Return an adapter for a checkpoint that has none, with the settings of its family."""
    if not (family := _detect_family(checkpoint)):
        model_type = checkpoint.config.get("model_type")
        raise ModelLoadError(
            f"{name} is of the type {model_type!r}. The supported types are {', '.join(_FAMILY_OF_MODEL_TYPE)}.\n"
            f'For another vision-language model, write an {MANIFEST_FILENAME} with family = "stock".'
        )
    directory = list_shipped_adapters()[family]
    values = {"family": family, "weights": checkpoint.name, "revision": checkpoint.revision}
    return Adapter(name, directory, _parse_manifest(values, directory / MANIFEST_FILENAME))


def _detect_family(checkpoint: ModelCheckpoint) -> str | None:
    match checkpoint.config:
        case {"model_type": "llava", "text_config": {"model_type": "mistral"}}:
            return "llava-med"
        case config:
            return _FAMILY_OF_MODEL_TYPE.get(str(config.get("model_type")))


def _parse_manifest(values: dict[str, Any], path: Path) -> Manifest:
    """Validate `values`. Omitted `_FAMILY_SETTINGS` are inherited from the shipped adapter named after the family."""
    settings = dict(values)
    if family_directory := list_shipped_adapters().get(str(values.get("family"))):
        for key, inherited in read_toml(family_directory / MANIFEST_FILENAME).items():
            if key in _FAMILY_SETTINGS:
                value = values.get(key, inherited)
                settings[key] = inherited | value if isinstance(value, dict) and isinstance(inherited, dict) else value
    try:
        return Manifest.model_validate(settings)
    except ValidationError as error:
        raise ModelLoadError(f"{path}: {format_validation_error(error)}") from error
