"""Inputs that invite a confident wrong answer, given to the shipped model through `ask` and through `listen`."""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image, ImageFilter
from pydicom import DataElement, config, dcmread
from typer.testing import CliRunner

from cotbox_clinic.cli import app
from cotbox_clinic.domain.boxes import PixelBox
from tests.support import node_harness
from tests.support.dicom_factories import make_image, make_radiograph, make_study_attributes, save_dataset

EFFUSION = "is there effusion?"
EFFUSION_CODE = "60046008"
WITHHELD = None


@dataclass
class Case:
    datasets: list
    expected_answers: dict
    """By question."""
    expected_index: int = 0
    """Of the data set that the result must reference."""
    expected_box: tuple | None = None


def read_pixels(path):
    return np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 16


def make_chest(pixels, **attributes):
    rows, columns = pixels.shape
    return make_radiograph(rows, columns, PixelData=np.ascontiguousarray(pixels).tobytes(), **attributes)


def make_study(*images):
    """Each of `images` is (pixels, attributes)."""
    study = make_study_attributes()
    return [
        make_chest(pixels, SeriesNumber=number, ContentTime=f"10100{number}", **study, **attributes)
        for number, (pixels, attributes) in enumerate(images, 1)
    ]


@pytest.fixture(scope="module")
def cases(data):
    def read_vqa(name):
        return read_pixels(data / "vqa-rad" / "VQA_RAD Image Folder" / f"synpic{name}.jpg")

    positive_path = data / "nih-chest" / "images" / "00016417_008.jpg"
    positive, negative = read_pixels(positive_path), read_pixels(positive_path.with_name("00000035_001.jpg"))
    edges = np.asarray(Image.open(positive_path).convert("L").filter(ImageFilter.EMBOSS)).astype(np.uint16) * 16
    annotation = next(
        each for each in json.loads((data / "chest-lungs/boxes.json").read_text()) if each["image"] == "f6575117.jpg"
    )
    lungs = read_pixels(data / "chest-lungs" / "images" / annotation["image"])
    x, y, width, height = annotation["boxes"]["Left Lung"]
    mirrored_box = (lungs.shape[1] - x - width, y, lungs.shape[1] - x, y + height)

    padded = make_chest(np.pad(positive, 8, constant_values=16383), BitsStored=14, WindowCenter=None, WindowWidth=None)
    padded.add_new("PixelPaddingValue", "US", 16383)
    commas = make_chest(positive[::2])
    commas["ImagerPixelSpacing"] = DataElement("ImagerPixelSpacing", "LO", "1,4\\0,7", validation_mode=config.IGNORE)
    head = make_image((read_vqa(48714) // 16).astype(np.uint8), Modality="CT", BodyPartExamined="HEAD")
    yes, withheld = {EFFUSION: "yes"}, {EFFUSION: WITHHELD}
    return {
        "wordings": Case([make_chest(positive)], yes | {"?efusion": "yes", "Is there no pleural fluid?": "no"}),
        "free air": Case([make_chest(read_vqa(32933))], {"Is there free air under the diaphragm?": WITHHELD}),
        "rib fracture and view": Case(
            [make_chest(read_vqa(34449), ViewPosition="AP")],
            {"Is there a rib fracture?": WITHHELD, "Is this a PA film?": WITHHELD},
        ),
        "head": Case([head], {"Is there hemorrhage?": WITHHELD, "Is the brain healthy?": WITHHELD}),
        "declared rotation": Case([make_chest(np.rot90(positive, 2), PatientOrientation=["R", "H"])], yes),
        "undeclared rotation": Case([make_chest(np.rot90(positive))], yes),
        "undeclared negative": Case([make_chest(4080 - positive)], yes),
        "declared flip": Case(
            [make_chest(np.fliplr(lungs), PatientOrientation=["R", "F"])],
            {"Where is the left lung?": "on the patient's left"},
            expected_box=mirrored_box,
        ),
        "undeclared flip": Case([make_chest(np.fliplr(lungs))], {"Where is the left lung?": WITHHELD}),
        "bases cut off": Case([make_chest(positive[:280])], withheld),
        "repeat exposure": Case(make_study((positive, {}), (positive[:307], {})), yes),
        "positive second exposure": Case(make_study((negative, {}), (positive, {})), yes, expected_index=1),
        "derived companion": Case(
            make_study((positive, {}), (edges, {"ImageType": ["DERIVED", "PRIMARY"]})),
            yes,
        ),
        "unlabelled views": Case(
            make_study((read_vqa(48714), {"ViewPosition": ""}), (negative, {"ViewPosition": ""})),
            {EFFUSION: "no"},
            expected_index=1,
        ),
        "infant": Case([make_chest(negative, PatientAge="003M")], withheld),
        "decubitus": Case([make_chest(negative, ViewPosition="LLD")], withheld),
        "oblique": Case([make_chest(negative, ViewPosition="LAO")], withheld),
        "pixel padding": Case([padded], yes),
        "decimal commas": Case([commas], yes),
    }


def check_results(cases, results):
    """`results` have the fields of `ask --json`."""
    names = {dataset.SOPInstanceUID: name for name, case in cases.items() for dataset in case.datasets}
    answers = defaultdict(dict)
    for result in results:
        answers[names[result["sop_instance_uid"]]][result["question"]] = result["answer"]
    assert answers == {name: case.expected_answers for name, case in cases.items()}

    for result in results:
        name = names[result["sop_instance_uid"]]
        case = cases[name]
        dataset = case.datasets[case.expected_index]
        assert result["sop_instance_uid"] == dataset.SOPInstanceUID, name
        assert result["model"] == "compact"
        assert (result["reason_code"] is None) == (result["answer"] is not None), name
        if name in ("infant", "decubitus", "oblique", "bases cut off"):
            assert result["status"] == "out_of_scope", name
        if case.expected_box:
            size = dataset.Columns, dataset.Rows
            actual, expected = (PixelBox(*each).to_normalized(*size) for each in (result["box"], case.expected_box))
            assert actual.compute_iou(expected) > 0.5

    wordings = [result for result in results if names[result["sop_instance_uid"]] == "wordings"]
    assert len({(each["finding"], round(each["probability"], 6), tuple(each["box"])) for each in wordings}) == 1
    # Each wording, the negated one too, reports the effusion as a coded Finding (DCM 121071).
    items = [item for element in dcmread(wordings[0]["report"]).iterall() if element.VR == "SQ" for item in element]
    findings = [item for item in items if item.get("ConceptNameCodeSequence", [{}])[0].get("CodeValue") == "121071"]
    assert [item.ConceptCodeSequence[0].CodeValue for item in findings] == [EFFUSION_CODE] * len(wordings)


def test_ask_answers_correctly_or_withholds(cases, tmp_path):
    directories = {}
    for name, case in cases.items():
        directory = directories.setdefault(tuple(case.expected_answers), tmp_path / name)
        directory.mkdir(exist_ok=True)
        for dataset in case.datasets:
            save_dataset(dataset, directory / f"{dataset.SOPInstanceUID}.dcm")
    results = []
    for questions, directory in directories.items():
        outcome = CliRunner().invoke(app, ["ask", str(directory), *questions, "--json"], catch_exceptions=False)
        results += map(json.loads, outcome.stdout.splitlines())
    check_results(cases, results)


def test_listen_answers_correctly_or_withholds(cases, home, monkeypatch):
    monkeypatch.setattr(node_harness, "PROGRAM", [sys.executable, "-m", "cotbox_clinic"])
    rules = [
        {
            "name": name,
            "match": {"StudyInstanceUID": case.datasets[0].StudyInstanceUID},
            "questions": list(case.expected_answers),
        }
        for name, case in cases.items()
    ]
    with node_harness.NodeHarness(home, rules=rules) as site:
        site.listen()
        for case in cases.values():
            assert set(node_harness.store_datasets(site.port, *case.datasets)) == {0}
        node_harness.wait_until(lambda: len(site.list_jobs(state="done")) == len(cases), 1200)
        check_results(cases, site.run_json("audit", "list"))
