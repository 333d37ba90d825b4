"""Contract tests for the private or process-wide parts of torch, transformers and peft that the models use."""

import pytest
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from peft import LoraConfig, get_peft_model
from transformers.utils import logging

from cotbox_clinic.errors import UsageError
from cotbox_clinic.models.vlm import onednn


def test_loading_restores_transformers_logging(checkpoint, load):
    def get_state():
        return logging.get_verbosity(), logging.is_progress_bar_enabled(), are_progress_bars_disabled()

    checkpoint("medgemma")
    logging.enable_progress_bar()
    logging.set_verbosity_warning()
    expected = get_state()
    load("medgemma")
    with pytest.raises(UsageError):
        load("medgemma", precision="float16")
    assert get_state() == expected
    assert logging.set_tqdm_hook(None) is None


def test_onednn_linear_matches_stock_outputs_and_gradients():
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 4, bias=False)).requires_grad_(False)
    inputs = torch.randn(3, 8, requires_grad=True)
    expected, actual = stock(inputs), onednn.use_onednn_linear(stock)(inputs)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.sum(), inputs) for outputs in (actual, expected)))
    assert type(stock[0]) is torch.nn.Linear


def test_onednn_linear_falls_back_without_the_operator(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(onednn, "_is_onednn_usable", onednn._is_onednn_usable.__wrapped__)
    stock = torch.nn.Sequential(torch.nn.Linear(8, 6))
    assert onednn.use_onednn_linear(stock) is stock


def test_peft_skips_input_cast_when_disabled():
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), LoraConfig(target_modules=["0"]))
    layer, input_dtypes = model.base_model.model[0], []
    layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: input_dtypes.append(inputs[0].dtype))
    for is_enabled in (True, False):
        layer.cast_input_dtype_enabled = is_enabled
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.ones(1, 4, dtype=torch.bfloat16))
    assert input_dtypes == [torch.float32, torch.bfloat16]
