"""`models check` passes a correct model and fails a faulty one."""

import json

import pytest
import torch
from typer.testing import CliRunner

from cotbox_clinic.cli import app
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.self_test import run_self_tests
from cotbox_clinic.models.vlm.backbone import VlmBackbone
from cotbox_clinic.models.vlm.families.qwen import QwenVL


def run_check_command(directory, *arguments):
    return CliRunner().invoke(
        app, ["models", "check", str(directory), "--epochs", "1", "--precision", "float32", *arguments]
    )


def test_check_passes_answerer_and_grounder(checkpoint):
    result = run_check_command(checkpoint("medgemma"), "--grounder", str(checkpoint("qwen3-vl")), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["grounder"]["name"]) == (0, True, "qwen3-vl")
    assert len(report["checks"]) == 6
    assert report["seconds_per_question"] > 0


def test_check_fails_on_wrong_position_ids(checkpoint, monkeypatch):
    monkeypatch.setattr(QwenVL, "get_next_position", VlmBackbone.get_next_position)
    result = run_check_command(checkpoint("qwen2.5-vl"))
    assert isinstance(result.exception, ClinicError)
    assert "FAILED  answer tokens" in result.stdout


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_self_tests_fail_on_gradient_overflow(load, name):
    predictor = load(name)
    norm = predictor.answerer.backbone.model.get_decoder().norm
    norm.register_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * torch.inf,))
    assert [check_result.name for check_result in run_self_tests(predictor) if not check_result.passed] == [
        "answer gradient",
        "box gradient",
    ]
