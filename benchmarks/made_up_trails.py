"""Bulk-loads five years of synthetic trails with a valid hash chain."""

import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, Engine, Table, select

from cotbox_clinic.audit import tables
from cotbox_clinic.audit.chain.append import JsonObject, build_hashed_record, build_subject_row
from cotbox_clinic.audit.images import hash_stored_image
from cotbox_clinic.audit.trails import build_trail_row, split_identifiers
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.inference import (
    BaselinePrediction,
    EpisodeSettings,
    Epoch,
    ImageMetadata,
    InferenceResult,
    ModelIdentity,
)
from cotbox_clinic.domain.trail import ReportFile, Requester, SourceImage, Subject, Trail

START, SPAN = datetime(2021, 1, 1, tzinfo=UTC), timedelta(days=5 * 365)
QUESTIONS = ("Is there effusion?", "Is there pneumothorax?", "Is the heart enlarged?")
FAMILY_NAME_COUNT = 2000
BATCH_SIZE = 6000
BOX = NormalizedBox(0.125, 0.5, 0.4375, 0.8125)
SETTINGS = EpisodeSettings(patience=2)
VERSIONS = dict.fromkeys(("cotbox-clinic", "python", "highdicom", "numpy", "pillow", "pydicom", "torch"), "1.2.3")


def fill_database(engine: Engine, numbers: range, total: int) -> None:
    """Add the trails with these numbers, out of `total`. Three share a study, and about one in ten has a verdict."""
    with begin_write_transaction(engine) as connection:  # The trigger allows only increments of one.
        table = "" if engine.dialect.name == "sqlite" else " ON audit_head"
        connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS audit_head_no_rewind{table}")
    for start in range(0, len(numbers), BATCH_SIZE):
        with begin_write_transaction(engine) as connection:
            _add_trails(connection, numbers[start : start + BATCH_SIZE], total)


def make_synthetic_trail(number: int, total: int) -> Trail:
    """Each filter has a common and a rare value, since they lead to different query plans."""
    generator, study = random.Random(number), number // len(QUESTIONS)
    rare = [generator.random() < 0.001 for _ in range(6)]
    patient = study * 7919 % max(1, total // 10)
    confidence = 0.5 + 0.49 * generator.random() ** 0.3
    answer = "right lower lobe" if rare[0] else "yes" if generator.random() < 0.2 else "no"
    status = "out_of_scope" if rare[1] else "indeterminate" if confidence < 0.75 else "answered"
    before, on_crop = ("unsure" if generator.random() < probability else answer for probability in (0.03, 0.1))
    epoch = Epoch(box=BOX, crop_box=BOX, box_loss=0.5, teacher_on_image=answer, teacher_on_crop=on_crop, answer_loss=1)
    return Trail(
        trail_id=f"{generator.getrandbits(128):032x}",
        asked_at=START + SPAN * (number / total),
        requester=Requester(via="listen", who="PORTABLE" if rare[2] else f"PACS{study % 3}", address="10.0.0.5"),
        subject=Subject(
            patient_id=f"P{patient:07}",
            patient_name=f"Family{patient % FAMILY_NAME_COUNT}^Given{patient}",
            accession_number=f"A{study:08}",
            study_instance_uid=f"2.25.1{study:030}",
            sop_instance_uid=f"2.25.2{study:030}",
        ),
        question=f"Where is lesion {number % 300}?" if rare[3] else QUESTIONS[number % len(QUESTIONS)],
        status=status,
        reason=None if status == "answered" else "synthetic",
        answer=answer if status == "answered" else None,
        confidence=confidence,
        box=(250, 1000, 875, 1625),
        image=SourceImage(
            kind=ImageMetadata(modality="MG" if rare[4] else ("CR", "DX")[study % 2]),
            scanner=f"Scanner {study % 12}",
            columns=2000,
            rows=2000,
            frame=1,
            frames_examined=1,
            frames_in_series=1,
            rendering={"window": [2048, 4096]},
        ),
        model=ModelIdentity(
            name="trial" if rare[5] else "retired" if number < total // 10 else "compact",
            weights="made/up",
            revision="0" * 40,
            adapter_sha256="0" * 64,
            precision="float32",
            device="cpu",
            calibrated=True,
        ),
        examination=InferenceResult(
            status=status,
            reason=None,
            raw_answer=answer,
            confidence=confidence,
            box=BOX,
            unadapted=BaselinePrediction(answer=before, probability=confidence, yes_probability=None),
            epochs=(epoch,) * 3,
            settings=SETTINGS,
        ),
        report=ReportFile(sop_instance_uid=f"2.25.3{study:030}", sha256="0" * 64, path=f"/reports/{study}.dcm"),
        versions=VERSIONS,
        seconds={"render": 0.1, "examine": 1.5, "report": 0.1},
    )


def _add_trails(connection: Connection, numbers: range, total: int) -> None:
    position, previous_hash = connection.execute(select(tables.head)).one()
    rows: dict[Table, list[JsonObject]] = defaultdict(list)
    for number in numbers:
        trail = make_synthetic_trail(number, total)
        # A placeholder for each study's image: real ones would take hundreds of gigabytes.
        view = {"salt": "0" * 32, "content_key": f"{number // len(QUESTIONS):064}", "png": b"synthetic"}
        view_sha256 = hash_stored_image(**view)
        if number % len(QUESTIONS) == 0:
            rows[tables.views].append(view | {"sha256": view_sha256})
        details, identifiers = split_identifiers(trail)
        row, subject = (
            build_trail_row(trail, trail.asked_at + timedelta(seconds=2 + number % 7)),
            build_subject_row(identifiers),
        )
        verdict = "disagree" if number % 101 == 0 else "agree" if number % 11 == 0 else "none"
        position += 1
        rows[tables.trails].append(row | {"position": position, "verdict": verdict})
        rows[tables.subjects].append(subject | {"position": position})
        record = build_hashed_record(
            previous_hash, trail.asked_at, "trail", row["sender"], trail.trail_id, details, row, subject, view_sha256
        )
        rows[tables.records].append(record | {"position": position})
        if verdict != "none":
            position += 1
            verdict_details = {"verdict": verdict, "answer": None, "box": None}
            record = build_hashed_record(
                record["hash"], trail.asked_at, "verdict", "qa", trail.trail_id, verdict_details, None, None, None
            )
            rows[tables.records].append(record | {"position": position})
        previous_hash = record["hash"]
    for table, table_rows in rows.items():
        _insert_rows(connection, table, table_rows)
    connection.execute(tables.head.update().values(position=position, hash=previous_hash))


def _insert_rows(connection: Connection, table: Table, rows: list[JsonObject]) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA cache_size = -500000")
        connection.execute(table.insert(), rows)
        return
    with connection.connection.cursor().copy(f"COPY {table.name} ({', '.join(rows[0])}) FROM STDIN") as copy:
        for row in rows:
            copy.write_row(tuple(row.values()))
