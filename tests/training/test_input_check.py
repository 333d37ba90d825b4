"""Training and evaluating the input check, with a tiny random encoder."""

import csv
import json

import pytest
import torch
from PIL import Image
from transformers import ResNetConfig, ResNetModel
from typer.testing import CliRunner

from cotbox_clinic.cli import app
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.chest.weights import load_weights, save_weights
from cotbox_clinic.training.input_check.copies import randomize_orientation
from tests.training.factories import write_slake_dataset


@pytest.fixture
def chest_directory(data, tmp_path):
    """Ten public radiographs in the chest-large layout. The "lateral" of each Open-i study is a CT slice."""
    directory = tmp_path / "chest-large"
    (directory / "openi").mkdir(parents=True)
    (directory / "images").symlink_to(data / "nih-chest" / "images")
    names = [
        "00000035_001.jpg",
        "00000082_000.jpg",
        *sorted(path.name for path in (directory / "images").iterdir())[:8],
    ]
    splits = ["test"] * 2 + ["validate"] * 4 + ["train"] * 4
    with (directory / "images.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "split", "size"), *zip(names, splits, [1024] * 10, strict=True)])
    (directory / "openi" / "a.jpg").symlink_to(data / "vqa-rad" / "VQA_RAD Image Folder" / "synpic48714.jpg")
    (directory / "openi" / "b.jpg").symlink_to(directory / "images" / names[0])
    (directory / "openi.csv").write_text("image,study\na.jpg,1\nb.jpg,1\n")
    return directory


def invoke_command(*arguments):
    result = CliRunner().invoke(app, ["input-check", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_eval_counts_the_outcomes_of_the_shipped_weights(chest_directory):
    counts = json.loads(invoke_command("eval", chest_directory, "--json"))
    assert counts["ordinary"] == counts["negative"] == {"accepted": 2}
    assert counts["cut off"] == {"withheld": 2}
    assert counts["Open-i pairs"] == {"one passes": 1}


def test_tune_writes_usable_weights_and_resumes_to_the_same_file(chest_directory, data, tmp_path):
    config = ResNetConfig(layer_type="basic", depths=[1] * 4, hidden_sizes=[8] * 4, embedding_size=8)
    ResNetModel(config).save_pretrained(tmp_path / "encoder")
    write_slake_dataset(tmp_path / "slake")
    options = ["--chest-lungs", data / "chest-lungs", "--slake", tmp_path / "slake", "--encoder", tmp_path / "encoder"]
    for name in ("first", "resumed"):
        invoke_command("tune", chest_directory, *options, "--effort", 0.002, "--out", tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "resumed").read_bytes()
    counts = json.loads(invoke_command("eval", chest_directory, "--weights", tmp_path / "first", "--json"))
    assert sum(counts["rotated"].values()) == 2


def test_orientation_target_undoes_the_transform_in_pillow():
    torch.manual_seed(0)
    original = torch.arange(16.0).reshape(1, 1, 4, 4) / 16
    copies, corrections, negatives = randomize_orientation(original.expand(200, -1, -1, -1))
    assert len(corrections.unique()) == len(Orientation)
    for copy, index, is_negative in zip(copies, corrections, negatives, strict=True):
        image = Image.fromarray((1 - copy if is_negative else copy)[0].contiguous().numpy())
        assert list(Orientation)[index].transform_image(image).tobytes() == original.numpy().tobytes()


def test_quantized_weights_are_within_half_a_step(tmp_path):
    state = {"large.weight": torch.randn(200, 200, generator=torch.manual_seed(0)), "small.weight": torch.rand(3, 3)}
    save_weights(tmp_path / "weights", state, {"size": 1})
    loaded, description = load_weights(tmp_path / "weights")
    assert description == {"size": 1} and loaded["small.weight"].equal(state["small.weight"])
    errors = (loaded["large.weight"] - state["large.weight"]).abs().amax(1)
    assert (errors <= state["large.weight"].abs().amax(1) / 253).all()
    assert (tmp_path / "weights").stat().st_size < 45_000
