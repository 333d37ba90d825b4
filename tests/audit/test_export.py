import csv
import io
import json

import jsonschema
import pytest
from PIL import Image

from cotbox_clinic.audit.export.tabular import ExportedTrail
from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.training.data.datasets import read_dataset
from tests.audit.factories import SPECIAL_STRINGS, add_trail, add_verdict, make_rendered_image

SPLITS = ("train", "validate", "test")


def parse_csv(text, **dialect):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline=""), **dialect))


def test_csv_has_a_row_for_each_trail_with_its_verdict(engine, cli, tmp_path):
    trail = add_trail(engine, patient="007", name="Müller^Zoë", asked_at="2026-03-14T10:00:00+02:00")
    add_trail(engine, status="failed", answer=None, image=None, model=None, examination=None, report=None, box=None)
    add_verdict(engine, trail, "disagree", answer="no, clear", box=(1, 2, 3, 4))
    assert cli("audit", "export", "--out", tmp_path / "all.csv").status == 0
    assert (tmp_path / "all.csv").stat().st_mode & 0o077 == 0
    text = (tmp_path / "all.csv").read_bytes().decode()
    first, second = parse_csv(text)
    assert text.startswith("\ufeff")
    expected = {
        "asked_at_utc": "2026-03-14 08:00:00",
        "patient_id": "'007",
        "patient_name": "Müller^Zoë",
        "box": "200 150 400 300",
        "verdict": "disagree",
        "corrected_answer": "no, clear",
        "corrected_box": "1 2 3 4",
    }
    assert first.items() >= expected.items()
    assert (second["status"], second["box"], second["verdict"]) == ("failed", "", "")


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_csv_escapes_formulas_for_either_delimiter(engine, cli, delimiter):
    texts = (*SPECIAL_STRINGS, "+1", "-1", "@SUM(1)", "\t=1", " =1", "a;=1", 'a;"=1"', "\uff1d1")
    for text in texts:
        add_verdict(
            engine, add_trail(engine, patient=text, name=text, question=text, sender=text), "disagree", answer=text
        )
    output = cli("audit", "export").out
    rows = list(csv.reader(io.StringIO(output, newline=""), delimiter=delimiter))
    assert len(rows) == 1 + len(texts)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@\uff1d"))]
    assert not set(output) & set("\x1b\x9b\0")
    assert [row["question"] for row in parse_csv(output)[:3]] == [
        SPECIAL_STRINGS[0],
        f"'{SPECIAL_STRINGS[1]}",
        SPECIAL_STRINGS[2].replace("; --", ";' --"),
    ]


@pytest.mark.parametrize("options", [(), ("--no-identifiers",)])
def test_jsonl_matches_the_schema(engine, cli, options):
    add_verdict(engine, add_trail(engine, question=SPECIAL_STRINGS[4]), "disagree", answer="no", box=(1, 2, 3, 4))
    add_trail(engine, modality="US")
    add_trail(engine, patient="gone", report=None)
    assert cli("audit", "purge", "--patient", "gone", "--yes").status == 0
    lines = [json.loads(line) for line in cli("audit", "export", "--json", *options).out.splitlines()]
    for line in lines:
        jsonschema.validate(line, ExportedTrail.model_json_schema())
    assert [(line["corrected_answer"], line["purged"]) for line in lines] == [
        ("no", False),
        (None, False),
        (None, True),
    ]
    assert lines[0]["question"] == SPECIAL_STRINGS[4]


@pytest.mark.parametrize("export_format", ["csv", "jsonl"])
def test_export_without_identifiers_has_stable_pseudonyms(engine, cli, export_format):
    trails = [add_trail(engine, patient=patient, name="Secret^Name") for patient in ("ID-ONE", "ID-TWO", "ID-ONE")]
    output, repeated_output = (
        cli("audit", "export", "--format", export_format, "--no-identifiers").out for _ in range(2)
    )
    for trail in trails:
        private = (*trail.subject.model_dump().values(), trail.report.sop_instance_uid, trail.report.path)
        assert not [text for text in private if text and text in output]
    one, two, one_again = (
        row["patient"]
        for row in (parse_csv(output) if export_format == "csv" else map(json.loads, output.splitlines()))
    )
    assert one == one_again != two
    assert repeated_output == output


@pytest.mark.parametrize(("patient", "count"), [("P1", 2), ("nobody", 0)])
def test_export_to_file_prints_the_trail_count(engine, cli, tmp_path, patient, count):
    add_trail(engine)
    add_trail(engine)
    result = cli("audit", "export", "--patient", patient, "--out", file := tmp_path / "p.jsonl")
    assert result == (0, "", f"Wrote {count} trail(s) to {file}.\n")
    assert len(file.read_text().splitlines()) == count


def test_export_is_logged_and_does_not_overwrite(engine, cli, tmp_path):
    add_trail(engine)
    assert cli("audit", "export", "--patient", "P1", "--out", tmp_path / "p.jsonl").status == 0
    assert cli("audit", "export", "--out", tmp_path / "p.jsonl").status == 2
    assert cli("audit", "export", "--since", "soon", "--out", tmp_path / "q.csv").status == 2
    assert json.loads((tmp_path / "p.jsonl").read_text())["subject"]["patient_id"] == "P1"
    assert not (tmp_path / "q.csv").exists()
    with engine.connect() as connection:
        ((kind, details),) = connection.exec_driver_sql("SELECT kind, details FROM qa_events")
    assert (kind, json.loads(details)) == ("export", {"format": "jsonl", "identifiers": True, "filters": ["patient"]})


def export_dataset(cli, directory):
    result = cli("audit", "export", "--format", "dataset", "--out", directory)
    assert result.status == 0, result.err
    return {
        split: read_dataset("site", directory, split) for split in SPLITS if (directory / f"{split}.jsonl").read_text()
    }


def test_dataset_uses_verdicts_as_labels(engine, cli, tmp_path):
    add_verdict(engine, add_trail(engine, question="Agreed?"), "agree")
    add_verdict(engine, add_trail(engine, question="Withheld as unsure?"), "agree")
    add_verdict(engine, add_trail(engine, question="Asked twice?"), "agree")
    add_verdict(engine, add_trail(engine, question="Asked twice?"), "disagree", answer="No.")
    add_verdict(engine, add_trail(engine, question="Is there effusion?"), "agree", box=(80, 300, 400, 600))
    add_verdict(engine, add_trail(engine, question="Wrong, and not corrected?"), "disagree")
    add_verdict(engine, add_trail(engine, question="Purged?", patient="gone", report=None), "agree")
    add_trail(engine, question="Not reviewed?")
    assert cli("audit", "purge", "--patient", "gone", "--yes").status == 0

    (data,) = export_dataset(cli, tmp_path / "site").values()
    box = NormalizedBox(0.1, 0.5, 0.5, 1)
    assert {question.text: (question.answer, question.box) for question in data.questions} == {
        "Agreed?": ("yes", None),
        "Withheld as unsure?": ("yes", None),
        "Asked twice?": ("no", None),
        "Is there effusion?": ("yes", box),
    }
    (image,) = data.images
    assert list(data.boxes[image].values()) == [[box]]
    assert Image.open(image).convert("RGB").tobytes() == make_rendered_image().tobytes()


def test_dataset_split_is_stable_per_patient(engine, cli, tmp_path):
    def get_patient_splits(directory):
        splits = {}
        for split, data in export_dataset(cli, directory).items():
            for question in data.questions:
                splits.setdefault(question.text, set()).add(split)
        return splits

    exports = []
    for export_index in range(2):
        for number in range(60):
            add_verdict(
                engine,
                add_trail(
                    engine,
                    make_rendered_image(100 * export_index + number),
                    patient=f"P{number}",
                    question=f"P{number}?",
                ),
                "agree",
            )
        exports.append(get_patient_splits(tmp_path / f"site{export_index}"))
    assert exports[0] == exports[1]
    assert [len(splits) for splits in exports[1].values()] == [1] * 60
    assert len(set().union(*exports[1].values())) > 1


def test_dataset_requires_verdicts_and_an_empty_directory(engine, cli, tmp_path):
    add_trail(engine)
    assert "No trail that matches" in cli("audit", "export", "--format", "dataset", "--out", tmp_path / "new").err
    assert "is not empty" in cli("audit", "export", "--format", "dataset", "--out", tmp_path).err
    assert "--out" in cli("audit", "export", "--format", "dataset").err


def test_dataset_export_is_logged_only_on_success(engine, cli, tmp_path):
    def run_export(directory):
        status = cli("audit", "export", "--format", "dataset", "--out", directory).status
        with engine.connect() as connection:
            return status, connection.exec_driver_sql("SELECT count(*) FROM qa_events WHERE kind = 'export'").scalar()

    trail = add_trail(engine)
    assert run_export(tmp_path / "new") == (1, 0)
    add_verdict(engine, trail, "agree")
    assert run_export(tmp_path / "new") == (0, 1)
    assert run_export(tmp_path / "new") == (1, 1)
