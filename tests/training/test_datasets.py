import datetime
import pickle

import pytest

from cotbox_clinic.errors import ClinicError
from cotbox_clinic.training.data.datasets import read_dataset
from cotbox_clinic.training.evaluation.runner import list_evaluation_questions


@pytest.mark.parametrize(
    ("name", "closed_count", "open_count", "box_count"), [("slake", 416, 645, 195), ("vqa-rad", 272, 179, 0)]
)
def test_dataset_splits_have_published_sizes(data, name, closed_count, open_count, box_count):
    questions = list_evaluation_questions(read_dataset(name, data / name, "test"))
    assert sum(question.closed for question in questions) == closed_count
    assert sum(bool(question.answer) and not question.closed for question in questions) == open_count
    assert sum(question.box is not None for question in questions) == box_count


def test_nih_chest_findings_are_read(data):
    findings = read_dataset("nih-chest", data / "nih-chest", "test").findings
    assert (len(findings), sum("pleural effusion" in names for names in findings.values())) == (377, 73)


@pytest.mark.parametrize("name", ["slake", "vqa-rad", "nih-chest", "chest-lungs"])
def test_validation_images_are_disjoint_from_training(data, name):
    train, validate = (set(read_dataset(name, data / name, split).images) for split in ("train", "validate"))
    assert validate
    assert train.isdisjoint(validate)


def write_pathvqa(directory, rows):
    (directory / "qas" / "val").mkdir(parents=True)
    (directory / "qas" / "val" / "val_qa.pkl").write_bytes(pickle.dumps(rows))


def test_pathvqa_questions_are_closed_when_answered_yes_or_no(tmp_path):
    write_pathvqa(
        tmp_path,
        [
            {"image": "val_0001", "question": "Is there necrosis?", "answer": "Yes"},
            {"image": "val_0002", "question": "What is stained?", "answer": "the  portal tract"},
        ],
    )
    questions = read_dataset("pathvqa", tmp_path, "validate").questions
    assert [(question.answer, question.closed) for question in questions] == [
        ("yes", True),
        ("the portal tract", False),
    ]
    assert questions[0].image == tmp_path / "images" / "val" / "val_0001.jpg"


def test_pathvqa_rejects_pickled_class(tmp_path):
    write_pathvqa(tmp_path, [datetime.date(2020, 1, 1)])
    with pytest.raises(ClinicError, match="only plain data"):
        read_dataset("pathvqa", tmp_path, "validate")


def test_wrong_directory_error_names_missing_file(tmp_path):
    with pytest.raises(ClinicError, match=r"test\.json is missing"):
        read_dataset("slake", tmp_path, "test")
