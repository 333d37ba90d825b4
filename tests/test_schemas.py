import json

from jsonschema import Draft202012Validator

from cotbox_clinic.schemas.__main__ import generate_schemas


def test_schemas_are_valid_and_up_to_date():
    for path, text in generate_schemas().items():
        Draft202012Validator.check_schema(json.loads(text))
        assert path.read_text(encoding="utf-8") == text, "run: python -m cotbox_clinic.schemas"
