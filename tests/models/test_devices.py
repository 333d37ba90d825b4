"""Selection of device and precision, on mocked hardware."""

import json
from types import SimpleNamespace

import pytest
import torch

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.models import devices
from cotbox_clinic.models.checkpoint import ModelCheckpoint
from cotbox_clinic.models.devices import GIB, select_device_and_precision


@pytest.fixture
def mock_hardware(monkeypatch):
    def apply_mocks(memory=16, bfloat16=False, gpu_memory_gib=(), generation=9, mps=False):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory * GIB))
        monkeypatch.setattr(devices, "_CONTAINER_LIMITS", ())
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bfloat16})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpu_memory_gib))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpu_memory_gib))
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda name: (gpu_memory_gib[torch.device(name).index or 0] * GIB, 0)
        )
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: memory * GIB)

    return apply_mocks


@pytest.mark.parametrize(
    ("machine", "billions", "settings", "expected"),
    [
        ({}, 0.3, {}, ("cpu", "float32")),
        ({}, 4.3, {}, ("cpu", "bfloat16")),
        ({"bfloat16": True}, 0.3, {}, ("cpu", "bfloat16")),
        ({"mps": True}, 4.3, {}, ("mps", "bfloat16")),
        ({"gpu_memory_gib": (10, 40, 20)}, 7.1, {}, ("cuda:1", "bfloat16")),
        ({"gpu_memory_gib": (16,), "generation": 7}, 0.3, {}, ("cuda:0", "float32")),
        ({"gpu_memory_gib": (32,), "generation": 7}, 7.1, {}, ("cuda:0", "float16")),
        ({"gpu_memory_gib": (80,)}, 0.3, {"device": "CPU", "precision": "float16"}, ("cpu", "float16")),
    ],
)
def test_device_and_precision(mock_hardware, machine, billions, settings, expected):
    mock_hardware(**machine)
    assert select_device_and_precision("model", billions * 1e9, ModelSettings(**settings)) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma3"}, "bfloat16"),
        ({"model_type": "paligemma"}, "bfloat16"),
        ({"model_type": "llava", "text_config": {"model_type": "gemma2"}}, "bfloat16"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "float16"),
    ],
)
def test_gemma_gets_bfloat16_where_other_models_get_float16(mock_hardware, tmp_path, config, expected):
    mock_hardware(gpu_memory_gib=(16,), generation=7)
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoints = [ModelCheckpoint(str(tmp_path))]
    assert select_device_and_precision("model", 4.3e9, ModelSettings(), checkpoints) == ("cuda:0", expected)
    assert select_device_and_precision("model", 0.3e9, ModelSettings(), checkpoints) == ("cuda:0", "float32")


def test_oversized_model_is_rejected_with_estimate(mock_hardware):
    mock_hardware(gpu_memory_gib=(12,))
    with pytest.raises(ClinicError, match=r"model needs about 16\.4 GiB in bfloat16, and cuda:0 has 12\.0 GiB"):
        select_device_and_precision("model", 7.1e9, ModelSettings())


def test_container_memory_limit_applies(mock_hardware, monkeypatch, tmp_path):
    mock_hardware(memory=512)
    monkeypatch.setattr(devices, "_CONTAINER_LIMITS", (tmp_path / "limit",))
    (tmp_path / "limit").write_text("max\n")
    assert select_device_and_precision("model", 7.1e9, ModelSettings()) == ("cpu", "float32")
    (tmp_path / "limit").write_text(f"{4 * GIB}\n")
    with pytest.raises(ClinicError, match=r"has 4\.0 GiB"):
        select_device_and_precision("model", 7.1e9, ModelSettings())


@pytest.mark.parametrize("device", ["gpu", "cuda:1", "mps"])
def test_unavailable_device_is_rejected_with_alternatives(mock_hardware, device):
    mock_hardware(gpu_memory_gib=(24,))
    with pytest.raises(UsageError, match="finds: cpu, cuda, cuda:0"):
        select_device_and_precision("model", 1, ModelSettings(device=device))
