"""The parser against wordings.csv, a model-written table that predates it."""

import csv
import random
import string
from pathlib import Path

import pytest

from cotbox_clinic.domain.findings import FINDINGS, find_finding_by_label
from cotbox_clinic.domain.lexicon import LEXICON, Role, find_named_findings
from cotbox_clinic.domain.questions import Intent, indicates_finding, parse_question

WORDINGS = list(csv.DictReader(Path(__file__).with_name("wordings.csv").read_text().splitlines()))


@pytest.mark.parametrize("row", WORDINGS, ids=lambda row: row["text"])
def test_wording_has_the_expected_meaning(row):
    parsed = parse_question(row["text"])
    actual = [parsed.intent, parsed.finding_id or "", parsed.polarity, parsed.side or "", " ".join(parsed.qualifiers)]
    assert actual == [row[key] for key in ("intent", "finding_id", "polarity", "side", "qualifier")]


@pytest.mark.parametrize("finding", FINDINGS.values(), ids=FINDINGS)
def test_every_cataloged_phrase_names_its_finding(finding):
    for text in (finding.question, *(f"is there {' '.join(phrase)}?" for phrase in finding.phrases)):
        parsed = parse_question(text)
        assert (parsed.intent, parsed.finding_id, parsed.polarity) == ("presence", finding.id, "positive"), text


def test_parse_question_never_corrects_to_another_finding():
    rng = random.Random(0)
    words = {phrase[0]: term.name for phrase, term in LEXICON.items() if len(phrase) == 1 and term.role is Role.FINDING}
    words |= dict.fromkeys(("hemothorax", "empyema", "pneumonitis", "chylothorax", "hydropneumothorax", "fibroma"))
    corrected_count = 0
    for word, finding_id in words.items():
        for _ in range(15):
            index, letter = rng.randrange(len(word)), rng.choice(string.ascii_lowercase)
            typed = word[:index] + rng.choice(("", letter, letter + word[index])) + word[index + 1 :]
            actual = parse_question(f"is there {typed}?").finding_id
            assert actual in (finding_id, None) or typed in words, typed
            corrected_count += actual is not None
    assert corrected_count > 300


def test_parse_question_rejects_any_unknown_word():
    rng = random.Random(0)
    for row in WORDINGS:
        words = row["text"].split()
        words.insert(rng.randrange(len(words) + 1), rng.choice(("yesterday", "fetal", "never", "5", ">")))
        assert parse_question(" ".join(words)).intent is Intent.UNKNOWN, words


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("is there effusion?", "Yes.", True),
        ("is there effusion?", "no", False),
        ("Are the lungs healthy?", "no", True),
        ("Are the lungs healthy?", "yes", False),
        ("Is the heart size normal?", "no", True),
        ("Normal or abnormal?", "abnormal", True),
        ("Normal or abnormal?", "normal", False),
        ("Where is the effusion?", "left", True),
        ("What are the findings?", "none", False),
        ("Is this a CT?", "yes", False),
        ("Isn't there an effusion?", "yes", None),
        ("Is the liver larger than normal?", "no", None),
    ],
)
def test_indicates_finding(question, answer, expected):
    assert indicates_finding(parse_question(question), answer) is expected


@pytest.mark.parametrize("text", ["effusion?", "no effusion?", "is it normal?", "normal or abnormal?"])
@pytest.mark.parametrize("is_present", [True, False])
def test_format_answer_round_trips(text, is_present):
    question = parse_question(text)
    assert indicates_finding(question, question.format_answer(is_present)) is is_present


def test_labels_and_free_text_resolve_to_catalog_ids():
    labels = ("Effusion", "Pleural_Thickening", "Lung Opacity")
    assert [find_finding_by_label(each).id for each in labels] == [
        "pleural_effusion",
        "pleural_thickening",
        "lung_opacity",
    ]
    assert find_finding_by_label("No Finding") is None
    assert [each.id for each in find_named_findings("brain edema, nodules and PTX")] == ["nodule", "pneumothorax"]


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("Does the image show fluid accumulation in the pleural space?", "effusion?"),
        ("Does the heart appear to be enlarged?", "cardiomegaly?"),
        ("Need to rule out PTX", "pneumothorax?"),
        ("Confirm no pneumothorax", "Is there no pneumothorax?"),
        ("Is it possible to rule out effusion?", "Can effusion be excluded?"),
        ("Are you able to exclude a pneumothorax?", "Can pneumothorax be excluded?"),
        ("Is the effusion unilateral or bilateral?", "Which side is the effusion on?"),
        ("Are both lungs clear?", "Are the lungs normal?"),
        ("Impression?", "What are the findings?"),
        ("Is this a brain MRI?", "Is this an MRI of the head?"),
        ("What lung pathology is there?", "What is wrong with the lungs?"),
    ],
)
def test_further_wordings_equal_a_plain_one(text, equivalent):
    assert parse_question(text) == parse_question(equivalent)
    assert parse_question(text).is_understood


@pytest.mark.parametrize("text", ["Can we prevent pneumonia?", "evacuate the effusion?", "elimination of effusion?"])
def test_parse_question_does_not_correct_real_word_to_filler(text):
    assert parse_question(text).intent is Intent.UNKNOWN


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("To rule out pneumonia", "pneumonia?"),
        ("Kindly rule out pneumothorax", "pneumothorax?"),
        ("We have to exclude pneumothorax", "pneumothorax?"),
        ("I would like to rule out effusion", "effusion?"),
        ("Portable CXR rule out effusion", "effusion on this CXR?"),
        ("Chest x-ray: exclude effusion", "effusion on this CXR?"),
        ("Evaluate for pneumothorax, rule out", "pneumothorax?"),
        ("This film rules out effusion?", "no effusion?"),
        ("Does this film exclude effusion?", "no effusion?"),
        ("Could you please rule out pneumothorax?", "Isn't there a pneumothorax?"),
        ("Can you please exclude a pneumothorax?", "Isn't there a pneumothorax?"),
        ("Is this not an effusion?", "Isn't there an effusion?"),
        ("Does the patient not have an effusion?", "Isn't there an effusion?"),
        ("Are both lungs free of effusion?", "no effusion?"),
        ("No pneumothorax bilaterally?", "no pneumothorax?"),
        ("Are the lungs clear bilaterally?", "Are the lungs normal?"),
        ("Is there effusion on both sides?", "bilateral effusion?"),
        ("Is there an effusion on the left in this film?", "left effusion?"),
        ("Cough and fever, ?pneumonia", "pneumonia?"),
        ("SOB, r/o effusion", "effusion?"),
        ("Do the findings suggest pneumonia?", "pneumonia?"),
        ("Is there an appreciable effusion?", "effusion?"),
        ("Is the heart mildly enlarged?", "mild cardiomegaly?"),
    ],
)
def test_parse_question_reads_requests_negations_and_sides(text, equivalent):
    assert parse_question(text) == parse_question(equivalent)
    assert parse_question(text).is_understood


@pytest.mark.parametrize(
    "text",
    [
        "Is there any fluid left in the pleural space?",
        "Is there any pneumothorax left on this film?",
        "Does he have any effusion left?",
        "Is there effusion on the left side of this CXR?",
        "Is there effusion in the image's left side?",
        "Is there edema of the neck?",
        "Is there a pelvic effusion?",
        "Would an effusion be visible on this film?",
        "Can this film detect a pneumothorax?",
        "Cough and pneumonia?",
    ],
)
def test_parse_question_rejects_wording_with_another_possible_meaning(text):
    assert parse_question(text).intent is Intent.UNKNOWN
