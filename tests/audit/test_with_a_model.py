"""`ask`, `audit replay`, `audit export` and `eval site` on a tiny model with real adaptation."""

import json
from types import SimpleNamespace

from cotbox_clinic.database import connect_database
from tests.audit.factories import add_verdict
from tests.support import dicom_factories
from tests.support.tiny_models import save_tiny_smolvlm


def test_answer_replays_exactly_and_eval_scores_its_verdict(real_cli, home, tmp_path, monkeypatch):
    def run_json(*arguments):
        result = real_cli(*arguments, "--json")
        assert result.status == 0, result.out + result.err
        return json.loads(result.out)

    model = save_tiny_smolvlm(tmp_path / "tiny")
    dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "in.dcm")
    monkeypatch.chdir(tmp_path)
    trail_id = run_json("ask", "in.dcm", "Is there effusion?", "--model", f"./{model.name}", "--epochs", 2)["trail_id"]
    monkeypatch.chdir(home)
    assert run_json("audit", "replay", trail_id) == {
        "trail_id": trail_id,
        "same": True,
        "differences": [],
        "changed_since": [],
    }

    # An agreeing verdict makes the model's own output the label, for which a correct scorer gives 100.
    engine = connect_database(f"sqlite:///{home}/clinic.db")
    for verdict, label, expected_f1 in (("agree", None, 100), ("disagree", "unrelated", 0)):
        add_verdict(engine, SimpleNamespace(trail_id=trail_id), verdict, answer=label)
        directory = tmp_path / f"site-{expected_f1}"
        counts = run_json("audit", "export", "--format", "dataset", "--out", directory)
        split = max(counts, key=counts.get)
        metrics = run_json("eval", "site", directory, "--split", split, "--model", model, "--epochs", 2)
        assert metrics["open_f1"] == expected_f1
    engine.dispose()
