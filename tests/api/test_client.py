import copy
import inspect
import io
import json
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
from pydicom import Dataset, config, dcmread, uid
from pydicom.fileset import FileSet

import cotbox_clinic
from cotbox_clinic import Client, InvalidInputError, ModelLoadError, SkippedFilesWarning, StudiesFailedError, UsageError
from tests.audit.conftest import load_fake_model
from tests.imaging.encoding import encapsulate_frames
from tests.support.dicom_factories import make_radiograph, save_dataset, write_ct_series
from tests.support.fake_model import FakePredictor

QUESTION = "is there effusion?"
PATCH = (10, 20, 22, 28)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def chest_path(tmp_path):
    return save_dataset(make_radiograph(patch=PATCH), tmp_path / "in/chest.dcm")


def omit_keys(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def list_files_containing(directory, content):
    return [path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()]


@pytest.mark.parametrize("convert", [str, Path, dcmread, lambda path: [dcmread(path)]])
def test_answer_questions_gives_the_results_and_trails_of_ask(client, cli, chest_path, convert):
    def read_trail(result):
        trail = json.loads(cli("audit", "show", result["trail_id"], "--json").out)
        trail["subject"] = omit_keys(trail["subject"], "source")
        return omit_keys(trail, "trail_id", "asked_at", "report", "seconds")

    questions = [QUESTION, "are you unsure?"]
    expected = [json.loads(line) for line in cli("ask", chest_path, *questions, "--json").out.splitlines()]
    results = client.answer_questions(convert(chest_path), questions)
    assert [(result.answer, result.box) for result in results] == [("yes", PATCH), (None, PATCH)]
    for result, expected_result in zip(results, expected, strict=True):
        actual = result.model_dump(mode="json")
        assert omit_keys(actual, "trail_id", "report") == omit_keys(expected_result, "trail_id", "report")
        assert read_trail(actual) == read_trail(expected_result)
    assert dcmread(results[0].report).Modality == "SR"
    assert cli("audit", "verify").status == 0


@pytest.mark.parametrize("variant", ["in_memory", "no_file_meta", "implicit", "deflated", "rle", "from_json"])
def test_answer_questions_accepts_a_dataset_in_any_encoding_and_does_not_modify_it(client, variant):
    dataset = make_radiograph(patch=PATCH)
    if variant == "no_file_meta":
        del dataset.file_meta
    elif variant == "from_json":
        dataset["PixelData"].VR = "OW"
        dataset = Dataset.from_json(dataset.to_json())
    elif variant == "rle":
        dataset.compress(uid.RLELossless)
    elif variant != "in_memory":
        syntax = uid.ImplicitVRLittleEndian if variant == "implicit" else uid.DeflatedExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        dataset = dcmread(io.BytesIO(buffer.getvalue()))
    original = copy.deepcopy(dataset)
    (result,) = client.answer_questions(dataset, QUESTION)
    assert (result.box, result.sop_instance_uid) == (PATCH, dataset.SOPInstanceUID)
    assert dataset.keys() == original.keys() and dataset.PixelData == original.PixelData
    assert getattr(dataset, "file_meta", None) == getattr(original, "file_meta", None)


def test_answer_questions_groups_several_sources_into_studies(client, chest_path, tmp_path):
    slices = write_ct_series(tmp_path / "ct", 6, PatientID="CT")
    file_set = FileSet()
    file_set.add(dcmread(save_dataset(make_radiograph(PatientID="DISC"), tmp_path / "disc.dcm")))
    file_set.write(tmp_path / "disc")
    sources = [*map(dcmread, slices[:3]), *slices[3:], chest_path.parent, tmp_path / "disc/DICOMDIR"]
    results = client.answer_questions(iter(sources), QUESTION)
    assert [dcmread(result.report).PatientID for result in results] == ["CT", "P001", "DISC"]
    assert client.answer_questions(slices, QUESTION)[0].sop_instance_uid == results[0].sop_instance_uid


def test_answer_questions_raises_with_the_other_results_when_one_study_fails(client):
    damaged = encapsulate_frames(make_radiograph(PatientID="P002"), uid.JPEGBaseline8Bit, b"junk")
    with pytest.raises(StudiesFailedError, match=r"dataset-0\.dcm") as raised:
        client.answer_questions([damaged, make_radiograph(patch=PATCH)], QUESTION)
    assert ([result.box for result in raised.value.results], len(raised.value.errors)) == ([PATCH], 1)
    assert [trail.status for trail in client.search_trails(patient_id="P002")] == ["failed"]


def test_answer_questions_warns_about_a_source_that_it_skips(client):
    with pytest.warns(SkippedFilesWarning, match=r"dataset-1\.dcm: .*pixel data"):
        results = client.answer_questions([make_radiograph(), make_radiograph(PixelData=None)], QUESTION)
    assert len(results) == 1


@pytest.mark.parametrize(
    ("source", "options", "error_type", "message"),
    [
        ([], {}, UsageError, "source is empty"),
        ("", {}, UsageError, "empty path"),
        (b"DICM", {}, UsageError, "got bytes"),
        (None, {}, UsageError, "got NoneType"),
        ("chest.dcm", {"frame": 0}, UsageError, "frame must be at least 1"),
        ("chest.dcm", {"window": "liver"}, UsageError, "is not a window"),
        ("chest.dcm", {"output_directory": "chest.dcm"}, InvalidInputError, "Cannot write reports"),
        ("missing.dcm", {}, InvalidInputError, "No such file"),
        (["chest.dcm", "missing.dcm"], {}, InvalidInputError, "missing.dcm: No such file"),
        ([Dataset(), Dataset()], {}, InvalidInputError, "None of the 2 sources"),
    ],
)
def test_answer_questions_rejects_bad_input(client, chest_path, monkeypatch, source, options, error_type, message):
    monkeypatch.chdir(chest_path.parent)
    with pytest.raises(error_type, match=message):
        client.answer_questions(source, QUESTION, **options)
    assert client.search_trails(status="answered") == []


def test_client_loads_its_model_once_on_first_use_and_retries_after_a_failure(chest_path):
    calls = []

    def load_on_second_call(settings):
        calls.append(settings.epochs)
        if len(calls) == 1:
            raise ModelLoadError("offline")
        return FakePredictor()

    with Client(epochs=2, model_loader=load_on_second_call) as client:
        assert (client.search_trails(), calls) == ([], [])
        with pytest.raises(ModelLoadError):
            client.answer_questions([chest_path, make_radiograph()], QUESTION)
        with ThreadPoolExecutor(3) as executor:
            batches = list(executor.map(client.answer_questions, [dcmread(chest_path) for _ in "abc"], [QUESTION] * 3))
    assert ([results[0].box for results in batches], calls) == ([PATCH] * 3, [2, 2])


@pytest.mark.parametrize("error_type", [None, KeyboardInterrupt])
def test_answer_questions_leaves_no_copy_of_a_dataset(tmp_path, monkeypatch, error_type):
    def load_model(settings):
        assert len(list_files_containing(tmp_path, dataset.PixelData)) == 1
        if error_type:
            raise error_type
        return FakePredictor()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset, validation_mode = make_radiograph(), config.settings.reading_validation_mode
    with Client(model_loader=load_model) as client, pytest.raises(error_type) if error_type else nullcontext():
        client.answer_questions(dataset, QUESTION)
    assert list_files_containing(tmp_path, dataset.PixelData) == []
    assert config.settings.reading_validation_mode == validation_mode


def test_the_dataset_of_a_killed_process_is_deleted_by_the_next_call_or_purge(client, cli, chest_path, home):
    program = (
        "import os, sys, pydicom, cotbox_clinic\n"
        "client = cotbox_clinic.Client(model_loader=lambda settings: os.kill(os.getpid(), 9))\n"
        "client.answer_questions(pydicom.dcmread(sys.argv[1]), 'is there effusion?')"
    )
    assert subprocess.run([sys.executable, "-c", program, chest_path], cwd=ROOT).returncode == -signal.SIGKILL
    (abandoned,) = list_files_containing(home, dcmread(chest_path).PixelData)
    assert cli("audit", "purge", "--patient", "P001", "--yes").status == 0
    assert not abandoned.exists()
    save_dataset(make_radiograph(), abandoned)
    client.answer_questions(chest_path, QUESTION)
    assert not abandoned.exists()


def test_a_purge_keeps_the_dataset_of_a_running_call(cli):
    def purge_and_load(settings):
        assert cli("audit", "purge", "--patient", "OTHER", "--yes").status == 0
        return FakePredictor()

    with Client(model_loader=purge_and_load) as client:
        assert len(client.answer_questions([make_radiograph(), make_radiograph()], QUESTION)) == 2


def test_search_trails_matches_audit_list(engine, cli):
    with Client(model_loader=load_fake_model) as client:
        for patient_id in ("ab1", "AB1", "Test"):  # Every family name is "Test".
            client.answer_questions(make_radiograph(PatientID=patient_id), [QUESTION, "are you unsure?"])
        cli("audit", "purge", "--patient", "AB1", "--yes", "--no-rewrite")
        client.answer_questions(make_radiograph(PatientID="AB1", AccessionNumber="A2"), QUESTION)

        def list_patient_ids(**filters):
            return [trail.patient_id for trail in client.search_trails(**filters)]

        expected = [json.loads(line) for line in cli("audit", "list", "--json").out.splitlines()]
        assert [trail.model_dump(mode="json") for trail in client.search_trails()] == expected
        assert list_patient_ids(patient_id="ab1") == ["ab1", "ab1"]
        assert list_patient_ids(patient_id="ab1", limit=1) == ["ab1"]
        assert list_patient_ids(patient_id="Test", status="answered") == ["Test"]
        assert list_patient_ids(patient="ab1") == ["AB1", "ab1", "ab1"]
        assert list_patient_ids(accession_number="A2", since=date(2020, 1, 1)) == ["AB1"]
        assert list_patient_ids(max_confidence=0.6) == ["Test", None, "ab1"]
        assert list_patient_ids(since=datetime.now(UTC) + timedelta(hours=1)) == []
        assert list_patient_ids(limit=0) == list_patient_ids(max_confidence=0) == list_patient_ids(changed=True) == []
        assert client.search_trails(least_certain=True, limit=1)[0].confidence == 0.55


@pytest.mark.parametrize("filters", [{"patient_id": " "}, {"study_instance_uid": ""}, {"limit": -1}, {"since": "soon"}])
def test_search_trails_rejects_an_invalid_filter(client, filters):
    with pytest.raises(UsageError):
        client.search_trails(**filters)


@pytest.mark.parametrize("name", ["__init__", "answer_questions", "search_trails"])
def test_client_documents_every_parameter(name):
    method = getattr(Client, name)
    docstring = Client.__doc__ if name == "__init__" else method.__doc__
    assert [each for each in inspect.signature(method).parameters if f" {each}: " not in docstring] == ["self"]


def test_package_exports_exactly_its_public_names():
    assert all(getattr(cotbox_clinic, name) for name in cotbox_clinic.__all__)
    assert not hasattr(cotbox_clinic, "load_config")
    stub = {}
    exec(Path(cotbox_clinic.__file__).with_suffix(".pyi").read_text(), stub)
    assert {name: stub[name] for name in stub["__all__"]} == {
        name: getattr(cotbox_clinic, name) for name in cotbox_clinic.__all__
    }


def test_entry_points_accept_invalid_values_under_strict_pydicom_validation(client, cli, tmp_path, monkeypatch):
    path = save_dataset(make_radiograph(patch=PATCH, SeriesInstanceUID="1.2.3.45"), tmp_path / "invalid.dcm")
    path.write_bytes(path.read_bytes().replace(b"1.2.3.45", b"Doe^Jane"))
    monkeypatch.setattr(config.settings, "reading_validation_mode", config.RAISE)
    assert [client.answer_questions(source, QUESTION)[0].box for source in (path, dcmread(path))] == [PATCH] * 2
    assert json.loads(cli("ask", path, QUESTION, "--json").out)["box"] == list(PATCH)
    with pytest.raises(ValueError, match="Invalid value for VR UI"):
        dcmread(path).get("SeriesInstanceUID")
