import re
from functools import partial
from pathlib import Path

import cotbox_clinic
from tests.audit.conftest import load_fake_model
from tests.support.dicom_factories import make_radiograph, save_dataset

PAGE = Path(__file__).parents[2] / "docs/python-api.md"


def test_python_api_examples_run_in_order(tmp_path, monkeypatch, capsys):
    save_dataset(make_radiograph(patch=(10, 20, 22, 28), PatientID="12345"), tmp_path / "study.dcm")
    save_dataset(make_radiograph(), tmp_path / "other-study.dcm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cotbox_clinic, "Client", partial(cotbox_clinic.Client, model_loader=load_fake_model))
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, namespace)
    namespace["client"].close()
    output = capsys.readouterr().out
    assert "is there effusion? yes 0.93 (10, 20, 22, 28)" in output and "missing.dcm: No such file" in output
    assert [trail.patient_id for trail in namespace["trails"]] == ["12345"] * 4
    assert len(list(tmp_path.glob("reports/SR-*.dcm"))) == 1
