"""Loading of the predictor that `ModelSettings` names."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from cotbox_clinic.domain.inference import EpisodeSettings, ModelIdentity, ModelSettings
from cotbox_clinic.errors import ClinicError, ModelLoadError
from cotbox_clinic.models.adapter import (
    CALIBRATION_FILENAME,
    HEADS_FILENAME,
    LORA_FILENAME,
    OOD_FILENAME,
    Adapter,
    find_adapter,
)
from cotbox_clinic.models.compact.heads import Heads
from cotbox_clinic.models.compact.roles import CompactModel
from cotbox_clinic.models.devices import select_device_and_precision
from cotbox_clinic.models.input_check import load_input_checker
from cotbox_clinic.models.log_suppression import silence_transformers
from cotbox_clinic.models.ood import OodDetector
from cotbox_clinic.models.preparation import ViewPreparer
from cotbox_clinic.models.vlm.answerer import LanguageAnswerer
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.families.smolvlm import SmolVLM
from cotbox_clinic.models.vlm.grounder import LanguageGrounder
from cotbox_clinic.models.vlm.predictor import ModelPredictor

# Import paths, so that loading one family does not import the others.
_FAMILIES = {
    "smolvlm": "vlm.families.smolvlm:SmolVLM",
    "llava": "vlm.families.llava:Llava",
    "llava-med": "vlm.families.llava:Llava",
    "hulu-med": "vlm.families.hulu:HuluMed",
    "qwen2.5-vl": "vlm.families.qwen:QwenVL",
    "qwen3-vl": "vlm.families.qwen:QwenVL",
    "medgemma": "vlm.backbone:VlmBackbone",
    "stock": "vlm.backbone:VlmBackbone",
}


@dataclass(frozen=True)
class LoadedModel:
    backbone: VlmBackbone
    compact: CompactModel | None
    identity: ModelIdentity


def load_predictor(model_settings: ModelSettings) -> ModelPredictor:
    """Load the models, downloading them if necessary. Raises ModelLoadError if that fails or they do not fit."""
    adapter = find_adapter(model_settings.name)
    grounder_adapter = find_adapter(model_settings.grounder) if model_settings.grounder else adapter
    if (grounder_adapter.directory.resolve(), grounder_adapter.manifest) == (
        adapter.directory.resolve(),
        adapter.manifest,
    ):
        answer_model = grounding_model = load_adapter_weights(adapter, model_settings)
        identity = answer_model.identity
    else:
        # Both must fit before either is downloaded.
        device, precision = select_device_and_precision(
            f"{adapter.name} with {grounder_adapter.name}",
            adapter.get_parameter_count() + grounder_adapter.get_parameter_count(),
            model_settings,
            [adapter.checkpoint, grounder_adapter.checkpoint],
        )
        shared_settings = model_settings.model_copy(update={"device": device, "precision": precision})
        answer_model, grounding_model = (
            load_adapter_weights(adapter, shared_settings),
            load_adapter_weights(grounder_adapter, shared_settings),
        )
        identity = answer_model.identity.model_copy(update={"grounder": grounding_model.identity})
    settings = adapter.manifest.episode if model_settings.recipe == "default" else EpisodeSettings()
    if model_settings.epochs is not None:
        settings = settings.model_copy(update={"epochs": model_settings.epochs, "patience": None})
    calibration, ood_detector = adapter.load_calibration(), None
    if calibration:
        with _translate_load_errors(adapter, adapter.directory):
            ood_detector = OodDetector.from_file(adapter.directory / OOD_FILENAME)
        settings = settings.model_copy(update={"canonical_wording": True})
    return ModelPredictor(
        identity,
        settings,
        grounding_model.compact or LanguageGrounder(grounding_model.backbone),
        LanguageAnswerer(
            answer_model.backbone, answer_model.compact.create_answer_prior if answer_model.compact else None
        ),
        adapter.manifest.scope,
        calibration,
        ood_detector,
        _load_preparer(adapter),
    )


@silence_transformers()
def _load_preparer(adapter: Adapter) -> ViewPreparer:
    if (path := adapter.find_input_check()) is None:
        return ViewPreparer()
    with _translate_load_errors(adapter, path.parent):
        return ViewPreparer(load_input_checker(path).check_image)


@silence_transformers()
def load_adapter_weights(adapter: Adapter, model_settings: ModelSettings) -> LoadedModel:
    device, precision = select_device_and_precision(
        adapter.name, adapter.get_parameter_count(), model_settings, [adapter.checkpoint]
    )
    adapter.check_trust(model_settings.trust_remote_code)
    adapter.check_family()
    backbone_class: type[VlmBackbone] = pkgutil.resolve_name(f"{__package__}.{_FAMILIES[adapter.manifest.family]}")
    with _translate_load_errors(adapter, adapter.checkpoint.download_files()):
        backbone = backbone_class.from_checkpoint(
            adapter.manifest, adapter.checkpoint, torch.device(device), getattr(torch, precision)
        )
        backbone.check_template()
    with _translate_load_errors(adapter, adapter.directory):
        if lora := adapter.find_file(LORA_FILENAME):
            _merge_lora(backbone.model, load_file(lora))
        heads = adapter.find_file(HEADS_FILENAME)
        compact = CompactModel(backbone, Heads.from_file(heads)) if heads and isinstance(backbone, SmolVLM) else None
    identity = ModelIdentity(
        name=adapter.name,
        source=adapter.source,
        weights=str(adapter.checkpoint),
        revision=adapter.checkpoint.get_version(),
        adapter_sha256=adapter.compute_sha256(),
        precision=precision,
        device=device,
        calibrated=adapter.find_file(CALIBRATION_FILENAME) is not None,
    )
    return LoadedModel(backbone, compact, identity)


@contextmanager
def _translate_load_errors(adapter: Adapter, directory: Path) -> Iterator[None]:
    try:
        yield
    except ClinicError:
        raise
    except Exception as error:  # Damaged or foreign files raise errors of every class, in four libraries.
        cause = " ".join(str(error).split())[:300]
        raise ModelLoadError(
            f"Cannot load {adapter.name}: {type(error).__name__}: {cause}\n"
            f"Check that the files in {directory} are complete and belong to a {adapter.manifest.family} model."
        ) from error


def _merge_lora(model: torch.nn.Module, lora: dict[str, torch.Tensor]) -> None:
    for name in {key.rpartition(".")[0] for key in lora}:
        weight = model.get_parameter(f"{name}.weight")
        weight.addmm_(lora[f"{name}.B"].to(weight), lora[f"{name}.A"].to(weight))
