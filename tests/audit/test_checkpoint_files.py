import re

import pytest

from cotbox_clinic.audit.chain.checkpoints import read_checkpoints
from cotbox_clinic.errors import ClinicError

LINE = '{"position": 7, "hash": "ab", "taken_at": "2026-01-02T03:04:05Z"}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINE.replace("7", "7.0"), "position must be a non-negative integer, and is 7.0"),
        (LINE.replace("7", '"7"'), 'position must be a non-negative integer, and is "7"'),
        (LINE.replace('"ab"', "null"), "hash must be a string, and is null"),
        (f"[{LINE}]", "one JSON object with the keys position, hash and taken_at"),
        ("# January", "invalid JSON at column 1"),
    ],
)
def test_invalid_line_is_refused_with_its_cause(tmp_path, line, cause):
    (path := tmp_path / "checkpoints.jsonl").write_text(f"{LINE}\n\n{line}\n")
    with pytest.raises(ClinicError, match=f"line 3, .*{re.escape(cause)}"):
        read_checkpoints(path)
