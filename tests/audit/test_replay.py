import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from pydicom import dcmread

from cotbox_clinic.domain.inference import ImageMetadata, InferenceResult
from cotbox_clinic.services.replay import replay_inference
from tests.support import dicom_factories
from tests.support.fake_model import FakePredictor


@pytest.fixture
def ask_result(engine, cli, tmp_path):
    """The result of `ask`. The source file is then deleted, as the spool deletes it."""
    file = dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "in.dcm")
    result = cli("ask", file, "Is there effusion?", "--json")
    assert result.status == 0, result.err
    file.unlink()
    return json.loads(result.out)


def test_trail_records_requester_subject_report_and_epochs(ask_result, cli):
    trail = json.loads(cli("audit", "show", ask_result["trail_id"], "--json").out)
    assert trail["report"] == {
        "path": ask_result["report"],
        "sop_instance_uid": dcmread(ask_result["report"]).SOPInstanceUID,
        "sha256": hashlib.sha256(Path(ask_result["report"]).read_bytes()).hexdigest(),
    }
    pixels = dicom_factories.make_gradient(patch=(10, 20, 30, 40)).tobytes()
    assert trail["subject"]["pixel_sha256"] == hashlib.sha256(pixels).hexdigest()
    assert (trail["requester"]["via"], trail["subject"]["patient_id"], trail["box"]) == (
        "ask",
        "P001",
        [10, 20, 30, 40],
    )
    assert (len(trail["examination"]["epochs"]), trail["examination"]["unadapted"]["answer"]) == (3, "yes")
    assert trail["image"]["rendering"] and trail["versions"]["torch"] and trail["seconds"]["render"]


def test_replay_finds_no_difference_and_logs_an_event(ask_result, cli):
    result = cli("audit", "replay", ask_result["trail_id"][:10], "--json")
    outcome = json.loads(result.out)
    assert (result.status, outcome["same"], outcome["changed_since"]) == (0, True, [])
    (event,) = json.loads(cli("audit", "show", ask_result["trail_id"], "--json").out)["events"]
    assert (event["kind"], event["details"]) == ("replay", {"same": True})


def test_replay_uses_the_stored_episode_settings(ask_result, cli):
    predictor = FakePredictor()
    predictor.settings = predictor.settings.model_copy(update={"epochs": 9})
    assert cli("audit", "replay", ask_result["trail_id"], model_loader=lambda settings: predictor).status == 0


def test_replay_exits_1_and_lists_the_differences(ask_result, cli):
    result = cli("audit", "replay", ask_result["trail_id"], "--model", "uncalibrated")
    lines = [line.split() for line in result.out.splitlines()]
    assert result.status == 1
    assert ["confidence", "0.93", "None"] in lines
    assert ["model.calibrated", "True", "False"] in lines


def test_replay_rejects_a_purged_trail(ask_result, cli):
    cli("audit", "purge", "--trail", ask_result["trail_id"], "--yes")
    result = cli("audit", "replay", ask_result["trail_id"])
    assert result.status == 1
    assert "purged" in result.err


def test_replay_compares_only_the_fields_that_0_1_0_stored():
    predictor, view = FakePredictor(), Image.new("RGB", (8, 8))
    current = predictor.predict_answer(view, "unsure?", ImageMetadata()).model_copy(
        update={"reason_code": "low_confidence"}
    )
    predictor.predict_answer = lambda *arguments: current
    released_fields = {"status", "raw_answer", "confidence", "box", "unadapted", "epochs", "settings"}
    stored = current.model_dump(mode="json", include=released_fields) | {"reason": "an older wording"}

    def list_differences(**changes):
        examination, image = InferenceResult.model_validate(stored | changes), SimpleNamespace(kind=ImageMetadata())
        trail = SimpleNamespace(
            examination=examination, image=image, model=predictor.identity, question="", versions={}
        )
        return [each.what for each in replay_inference(trail, view, predictor).differences]

    assert list_differences() == []
    assert list_differences(status="answered") == ["status"]
    assert list_differences(reason_code="empty_answer") == ["reason", "reason_code"]
