"""Finding and loading adapters, and the errors for invalid ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.models.adapter import find_adapter, list_shipped_adapters
from cotbox_clinic.models.compact.heads import Heads
from cotbox_clinic.models.compact.roles import CompactModel
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.models.self_test import run_self_tests
from tests.models.episodes import LARGE_STEP_SETTINGS, assert_matches_reference, create_random_image


def load_on_cpu(name, **settings):
    return load_predictor(ModelSettings(name=str(name), device="cpu", precision="float32", **settings))


def write_adapter(directory, text, encoding="utf-8"):
    directory.mkdir(exist_ok=True)
    (directory / "adapter.toml").write_text(text, encoding=encoding)
    return directory


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", list_shipped_adapters())
def test_shipped_adapter_has_listed_fields(name):
    manifest = find_adapter(name).manifest
    assert all([manifest.description, manifest.licence, manifest.billion_parameters, manifest.verified != "no"])


def test_known_hub_id_selects_untuned_adapter():
    assert find_adapter("deepcs233/VisCoT-7b-336").name == "viscot"
    assert find_adapter("HuggingFaceTB/SmolVLM-256M-Instruct").name == "smolvlm"
    assert find_adapter("deepcs233/VisCoT-7b-336@v2").checkpoint.revision == "v2"


def test_one_model_in_both_roles_loads_once(checkpoint, monkeypatch):
    directory = checkpoint("qwen3-vl")
    monkeypatch.chdir(directory.parent)
    predictor = load_on_cpu(directory, grounder="./qwen3-vl/")
    assert predictor.grounder.backbone is predictor.answerer.backbone
    assert predictor.identity.grounder is None


def test_two_checkpoints_of_one_family_are_two_models(checkpoint, tmp_path):
    other = shutil.copytree(checkpoint("qwen3-vl"), tmp_path / "other")
    predictor = load_on_cpu(checkpoint("qwen3-vl"), grounder=str(other))
    assert (predictor.identity.name, predictor.identity.grounder.name) == ("qwen3-vl", "other")


def test_compact_grounder_pairs_with_another_answerer(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "with-heads")
    torch.manual_seed(0)
    Heads(32, ["image", *"abcdefgh"], ["yes", "no"], {}).save_weights(directory / "heads.safetensors")
    predictor = load_on_cpu(checkpoint("qwen3-vl"), grounder=str(directory))
    assert isinstance(predictor.grounder, CompactModel)
    assert assert_matches_reference(predictor, create_random_image(200, 90), LARGE_STEP_SETTINGS).box_prompt.any()
    assert [check for check in run_self_tests(predictor) if not check.passed] == []


def test_adapter_inherits_omitted_family_settings(checkpoint, tmp_path):
    text = f"family = 'qwen3-vl'\r\nweights = '{checkpoint('qwen3-vl')}'\r\n[box]\r\norder = 'yxyx'\r\n"
    predictor = load_on_cpu(write_adapter(tmp_path / "mine", text, "utf-8-sig") / "adapter.toml")
    box = predictor.grounder.backbone.manifest.box
    assert (predictor.identity.name, box.order, box.units) == ("mine", "yxyx", "thousandths")


def test_stock_family_passes_self_tests(checkpoint, tmp_path):
    predictor = load_on_cpu(write_adapter(tmp_path, f"family = 'stock'\nweights = '{checkpoint('medgemma')}'"))
    assert [check for check in run_self_tests(predictor) if not check.passed] == []


def test_lora_is_merged_and_changes_adapter_hash(checkpoint, tmp_path):
    directory, layer = shutil.copytree(checkpoint("smolvlm"), tmp_path / "tuned"), "lm_head"
    before = load_on_cpu(directory)
    weight = before.answerer.backbone.model.lm_head.weight
    save_file(
        {f"{layer}.A": torch.ones(2, 32), f"{layer}.B": torch.ones(len(weight), 2)}, directory / "lora.safetensors"
    )
    after = load_on_cpu(directory)
    torch.testing.assert_close(after.answerer.backbone.model.lm_head.weight, weight + 2)
    assert after.identity.adapter_sha256 != before.identity.adapter_sha256
    assert after.identity.revision == before.identity.revision


def test_local_checkpoint_version_depends_on_weights(checkpoint):
    assert find_adapter(str(checkpoint("llava"))).checkpoint.get_version() != (
        find_adapter(str(checkpoint("medgemma"))).checkpoint.get_version()
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("family = ", "not valid TOML"),
        ("family = 'gpt'\nweights = '.'", "family: Input should be 'smolvlm'"),
        ("family = 'llava'", "weights: Field required"),
        ("family = 'llava'\nweights = '.'\n[box]\nunit = 'pixels'", "box.unit: unknown key"),
        ("family = 'llava'\nweights = '.'\nbox = 3", "box: "),
        ("family = 'llava'\nweights = '.'\ntemplate = '<image>'", "template must hold"),
        ("family = 'smolvlm'\nweights = '.'\n[box]\npadded = true", "never pads"),
        ("family = 'llava'\nweights = '.'", "config.json"),
        ("family = 'llava'\nweights = '../not/there'", "neither a directory nor a model"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(tmp_path, text, cause):
    with pytest.raises(ClinicError, match=cause):
        load_on_cpu(write_adapter(tmp_path, text))


def test_find_adapter_rejects_non_model_with_cause(tmp_path):
    with pytest.raises(ClinicError, match=r"no model 'medgema'. Name one of .*medgemma"):
        find_adapter("medgema")
    with pytest.raises(ClinicError, match="is not a model"):
        find_adapter(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ClinicError, match="of the type 'bert'"):
        find_adapter(str(tmp_path))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_truncated_file_gives_short_error(checkpoint, tmp_path, name):
    path = shutil.copytree(checkpoint("qwen3-vl"), tmp_path / "cut") / name
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ClinicError, match="Cannot") as raised:
        load_on_cpu(path.parent)
    assert len(str(raised.value).splitlines()) <= 2


@pytest.mark.parametrize("name", ["lora.safetensors", "heads.safetensors", "calibration.json"])
def test_corrupt_adapter_gives_short_error(checkpoint, tmp_path, name):
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "tuned")
    (directory / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ClinicError, match="Cannot load tuned"):
        load_on_cpu(directory)


def test_weights_of_another_family_are_refused(checkpoint, tmp_path):
    with pytest.raises(ClinicError, match="Set family = 'qwen3-vl'"):
        load_on_cpu(write_adapter(tmp_path, f"family = 'qwen2.5-vl'\nweights = '{checkpoint('qwen3-vl')}'"))


@pytest.fixture
def remote_code_checkpoint(checkpoint, tmp_path, monkeypatch):
    """A checkpoint with a custom model class, whose module creates the file `ran` when it is imported."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "custom")
    (directory / "own.py").write_text(
        "from transformers import Idefics3ForConditionalGeneration\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(Idefics3ForConditionalGeneration): pass\n"
    )
    edit_json(directory / "config.json", auto_map={"AutoModelForImageTextToText": "own.Own"})
    return directory


def test_remote_code_requires_manifest_and_config(remote_code_checkpoint, tmp_path):
    load_on_cpu(remote_code_checkpoint, trust_remote_code=(str(remote_code_checkpoint),))
    write_adapter(remote_code_checkpoint, "family = 'smolvlm'\nweights = '.'\nremote_code = true")
    with pytest.raises(ClinicError, match="to trust_remote_code"):
        load_on_cpu(remote_code_checkpoint, trust_remote_code=("another/model",))
    assert not (tmp_path / "ran").exists()

    backbone = load_on_cpu(remote_code_checkpoint, trust_remote_code=(str(remote_code_checkpoint),)).answerer.backbone
    assert (tmp_path / "ran").exists()
    assert type(backbone.model).__name__ == "Own"
    assert backbone.embed_image(create_random_image(60, 40)).isfinite().all()


def test_unpinned_remote_code_is_rejected(remote_code_checkpoint, tmp_path):
    unpinned = "family = 'stock'\nweights = 'lab/model'\nbillion_parameters = 0.1\nremote_code = true"
    with pytest.raises(ClinicError, match="full commit hash"):
        find_adapter(str(write_adapter(tmp_path / "unpinned", unpinned))).check_trust(("lab/model",))
    edit_json(
        remote_code_checkpoint / "config.json", auto_map={"AutoModelForImageTextToText": "lab/elsewhere--own.Own"}
    )
    write_adapter(remote_code_checkpoint, "family = 'smolvlm'\nweights = '.'\nremote_code = true")
    with pytest.raises(ClinicError, match="another repository"):
        find_adapter(str(remote_code_checkpoint)).check_trust((str(remote_code_checkpoint),))


@pytest.mark.parametrize(
    ("name", "image"), [("qwen3-vl", "<|image_pad|>"), ("llava", "<image>"), ("medgemma", "<start_of_image>")]
)
def test_custom_template_must_contain_image_token(checkpoint, tmp_path, name, image):
    start = f"family = '{name}'\nweights = '{checkpoint(name)}'\ntemplate = "
    backbone = load_on_cpu(write_adapter(tmp_path, f"{start}'Q:{image}{{text}} A:'")).answerer.backbone
    assert backbone.template == (f"Q:{image}", " A:")
    with pytest.raises(ClinicError, match="image token once"):
        load_on_cpu(write_adapter(tmp_path, f"{start}'Q:{{text}}{image} A:'"))
