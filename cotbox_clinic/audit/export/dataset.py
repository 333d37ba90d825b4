"""Export of reviewed trails as a dataset for `eval site` and `tune`, split by patient."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection

from cotbox_clinic.audit.chain.append import JsonObject, to_json
from cotbox_clinic.audit.export.pseudonyms import compute_pseudonym
from cotbox_clinic.audit.images import load_image_png
from cotbox_clinic.audit.normalization import normalize_phrase
from cotbox_clinic.audit.query.filters import Filters
from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.audit.verdicts import find_latest_verdict
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.errors import ConflictError, NotFoundError

SPLIT_BUCKETS = ("train",) * 14 + ("validate",) * 3 + ("test",) * 3


def check_site_dataset(connection: Connection, filters: Filters, directory: Path) -> None:
    """Raise ClinicError if `directory` is not empty or no trail has a label. Call it before logging the export."""
    if directory.is_file() or (directory.exists() and any(directory.iterdir())):
        raise ConflictError(f"{directory} is not empty. Name a new directory, so that no purged image remains.")
    if not any(_iter_labeled_trails(connection, filters)):
        raise NotFoundError("No trail that matches has an answer which a reviewer agreed with or corrected.")


def write_site_dataset(connection: Connection, filters: Filters, key: bytes, directory: Path) -> dict[str, int]:
    """Return the number of questions in each split. A patient is in the same split in every export."""
    examples: dict[tuple[str, str, str], tuple[str, JsonObject]] = {}
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / "images").mkdir(exist_ok=True)
    for trail, answer, reviewer_box, png in _iter_labeled_trails(connection, filters):
        patient = compute_pseudonym(key, trail["subject"]) or "0"
        image = f"images/{hashlib.sha256(key + png).hexdigest()[:24]}.png"
        (directory / image).write_bytes(png)
        # Only a reviewer's box is a label: the model's own box would inflate its score.
        box = reviewer_box and reviewer_box.to_normalized(trail["image"]["columns"], trail["image"]["rows"]).corners
        example = {"image": image, "patient": patient, "question": trail["question"], "answer": answer, "box": box}
        example_key = patient, image, normalize_phrase(trail["question"])
        if example_key not in examples or examples[example_key][0] < trail["asked_at"]:
            examples[example_key] = trail["asked_at"], example
    counts = {}
    for split in dict.fromkeys(SPLIT_BUCKETS):
        lines = [
            line
            for _, line in examples.values()
            if SPLIT_BUCKETS[int(line["patient"], 16) % len(SPLIT_BUCKETS)] == split
        ]
        (directory / f"{split}.jsonl").write_text("".join(to_json(line) + "\n" for line in lines))
        counts[split] = len(lines)
    return counts


def _iter_labeled_trails(
    connection: Connection, filters: Filters
) -> Iterator[tuple[JsonObject, str, PixelBox | None, bytes]]:
    for verdict_filter in [filters["verdict"]] if filters.get("verdict") else ["agree", "disagree"]:
        for trail in search_trails(connection, {**filters, "verdict": verdict_filter}, "oldest"):
            verdict = find_latest_verdict(connection, trail)
            # Strip punctuation, so that "Yes." counts as a yes/no answer.
            answer = ((verdict and verdict.get_final_answer(trail)) or "").rstrip(".! ")
            # A derived answer such as "pleural effusion present" was not typed by the reviewer, and is no label.
            if verdict and verdict.presence and (verdict.answer or "").endswith(verdict.presence):
                continue
            if verdict and answer and (png := load_image_png(connection, trail["trail_id"])):
                yield trail, answer, verdict.box, png
