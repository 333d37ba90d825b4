"""The commands as a user runs them, with an empty model cache and a hub on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from cotbox_clinic.models.adapter import list_shipped_adapters
from tests.models.hub import COMMIT, FakeHub
from tests.support import dicom_factories as dicoms


@pytest.fixture
def hub():
    with FakeHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_cli(hub, tmp_path):
    def run_cli(*arguments, python=(), **variables):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        overrides = {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1", **variables}
        command = [sys.executable, *python, "-m", "cotbox_clinic", *map(str, arguments)]
        return subprocess.run(
            command, env=inherited | overrides, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )

    return run_cli


@pytest.fixture
def image(tmp_path):
    dicoms.save_dataset(dicoms.make_radiograph(rows=60, columns=90), tmp_path / "image.dcm")
    return tmp_path / "image.dcm"


def get_error_message(result):
    """Return the error message, which must have at most two lines."""
    assert result.returncode == 1, result.stderr
    lines = result.stderr[result.stderr.index("Error: ") :].splitlines()
    assert "Traceback" not in result.stderr
    assert len(lines) <= 2
    return "\n".join(lines)


def test_unreachable_hub_gives_short_error(run_cli, image):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run_cli("ask", image, "is there effusion?", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert "Cannot download HuggingFaceTB/SmolVLM-256M-Instruct from the model hub" in get_error_message(result)
    assert "refused" in result.stderr
    assert len(result.stderr.splitlines()) <= 4


def test_offline_mode_is_named_as_the_cause(run_cli, hub):
    assert "HF_HUB_OFFLINE" in get_error_message(run_cli("models", "download", HF_HUB_OFFLINE="1"))
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lab/typo", "neither a directory nor a model"),
        ("lab/gated", "Accept its terms"),
        ("lab/gated@v9", "no revision"),
    ],
)
def test_hub_rejection_names_cause(run_cli, hub, checkpoint, name, cause):
    hub.publish_model("lab/gated", checkpoint("medgemma"))
    hub.gated.add("lab/gated")
    assert cause in get_error_message(run_cli("models", "download", name))


def test_oversized_model_is_rejected_before_download(run_cli, hub, checkpoint):
    hub.publish_model("lab/huge", checkpoint("qwen3-vl"))
    hub.parameters["lab/huge"] = 10**13
    assert "lab/huge needs about 22352.2 GiB in bfloat16" in get_error_message(run_cli("models", "check", "lab/huge"))
    assert hub.list_downloaded_files() == {"config.json"}


def test_downloaded_models_need_no_network(run_cli, hub, checkpoint, image):
    hub.publish_model("lab/answers", checkpoint("qwen2.5-vl"))
    hub.models["lab/answers"] |= {"pytorch_model.bin": b"the same again", "onnx/model.json": b"", "own.py": b""}
    hub.publish_model("lab/boxes", checkpoint("llava-med"))
    config = json.loads(hub.models["lab/boxes"]["config.json"]) | {"mm_vision_tower": "lab/clip"}
    hub.models["lab/boxes"]["config.json"] = json.dumps(config).encode()
    hub.publish_model("lab/clip", checkpoint("llava-med") / "clip")

    assert run_cli("models", "download", "lab/answers").returncode == 0
    assert not hub.list_downloaded_files() & {"pytorch_model.bin", "onnx/model.json", "own.py"}
    assert "lab/clip is in" in run_cli("models", "download", "lab/boxes").stdout

    hub.requests.clear()
    result = run_cli(
        "ask", image, "is there effusion?", "--model", "lab/answers", "--grounder", "lab/boxes", "--epochs", 1, "--json"
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["status"] == "answered"
    assert not hub.requests


def test_interrupted_download_resumes(run_cli, hub, checkpoint, tmp_path):
    hub.publish_model("lab/shards", checkpoint("qwen3-vl"))
    files = hub.models["lab/shards"]
    files |= {
        "model-00001-of-00002.safetensors": files.pop("model.safetensors"),
        "model-00002-of-00002.safetensors": b"2",
    }
    assert COMMIT in run_cli("models", "download", "lab/shards").stdout
    last = next(tmp_path.glob("hf/hub/*/snapshots/*/model-00002-*"))
    last.unlink()
    assert run_cli("models", "download", "lab/shards").returncode == 0
    assert last.read_bytes() == b"2"


def test_models_list_needs_neither_torch_nor_hub(run_cli, hub):
    result = run_cli("models", "list", "--json", python=("-X", "importtime"))
    rows = {row["name"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert list(rows) == list(list_shipped_adapters())
    assert (rows["viscot"]["memory_gib"], rows["viscot"]["verified"]) == (16.4, "architecture only")
    assert not any(row["downloaded"] for row in rows.values())
    assert " torch\n" not in result.stderr
    assert not hub.requests
    assert "Llama 2 Community License" in run_cli("models", "list").stdout
