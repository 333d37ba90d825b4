"""Validation of the questions of a request. `domain.questions` interprets them."""

from collections.abc import Iterable

from cotbox_clinic.errors import UsageError

MAX_QUESTION_CHARACTERS = 1000
MAX_QUESTIONS = 100


def validate_questions(questions: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct questions, stripped of whitespace. Raises UsageError if one is invalid or over a limit."""
    distinct = tuple(dict.fromkeys(question.strip() for question in questions))
    if not 0 < len(distinct) <= MAX_QUESTIONS:
        raise UsageError(f"{len(distinct)} questions were given; ask between 1 and {MAX_QUESTIONS} at a time.")
    for question in distinct:
        if not any(character.isalnum() for character in question):
            raise UsageError('A question is empty. Ask one in words, such as "is there effusion?".')
        if len(question) > MAX_QUESTION_CHARACTERS:
            raise UsageError(f"A question has {len(question)} characters; the limit is {MAX_QUESTION_CHARACTERS}.")
        if any("\ud800" <= character <= "\udfff" for character in question):
            raise UsageError("A question holds bytes that are not text. Save or type it as UTF-8.")
    return distinct
