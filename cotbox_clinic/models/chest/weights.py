"""Weight files of the chest networks: safetensors with int8 matrices, and a JSON description in the metadata."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from cotbox_clinic.models.log_suppression import silence_transformers

SCALE_SUFFIX = ":scale"
MIN_QUANTIZED_ELEMENTS = 30_000


def save_weights(path: Path, state: dict[str, Tensor], description: dict[str, Any]) -> None:
    """Write `state`, with each large matrix or convolution kernel quantized to int8 per output channel."""
    stored = {}
    for name, tensor in state.items():
        tensor = tensor.detach().cpu().contiguous()
        if name.endswith(".weight") and tensor.numel() >= MIN_QUANTIZED_ELEMENTS:
            scale = tensor.abs().amax(tuple(range(1, tensor.dim())), keepdim=True).clamp(min=1e-12) / 127
            stored[name + SCALE_SUFFIX], tensor = scale, (tensor / scale).round().to(torch.int8)
        stored[name] = tensor
    save_file(stored, path, metadata={"description": json.dumps(description, sort_keys=True)})


def load_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the float32 state and the description that `save_weights` wrote."""
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["description"])
    stored = load_file(path)
    state = {
        name: tensor * stored[name + SCALE_SUFFIX] if tensor.dtype == torch.int8 else tensor
        for name, tensor in stored.items()
        if not name.endswith(SCALE_SUFFIX)
    }
    return state, description


def describe_backbone(backbone: PreTrainedModel) -> dict[str, Any]:
    """Return the configuration that `restore_backbone` takes, without the pretraining task's class names."""
    return {key: value for key, value in backbone.config.to_diff_dict().items() if key not in ("id2label", "label2id")}


def get_backbone_class(config: PreTrainedConfig) -> Any:
    """`AutoBackbone.from_pretrained` is not used, because it queries the hub even for a directory."""
    return MODEL_FOR_BACKBONE_MAPPING[type(config)]


@silence_transformers()
def restore_backbone(description: dict[str, Any], state: dict[str, Tensor]) -> PreTrainedModel:
    """Build a backbone through `from_pretrained`, which converts the weight names of older transformers releases."""
    config = AutoConfig.for_model(**description)
    backbone, report = get_backbone_class(config).from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"the backbone's weights lack {sorted(report['missing_keys'])[:3]}")
    return cast(PreTrainedModel, backbone)


def pop_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the entries whose names start with `prefix` from `state`, and return them without the prefix."""
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
