"""Factories for synthetic trails and verdicts."""

import uuid
from datetime import UTC, datetime

from PIL import Image

from cotbox_clinic.audit import append_trail
from cotbox_clinic.audit.query.search import resolve_trail
from cotbox_clinic.audit.verdicts import Verdict, record_verdict
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.domain.trail import ReportFile, Requester, SourceImage, Subject, Trail
from tests.support.fake_model import FakePredictor

SPECIAL_STRINGS = (
    "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>",
    "=cmd|' /C calc'!A0",
    "\"quoted\", 'single'; DROP TABLE audit_records; --",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202eescapes",
    "two\r\nlines\0and a NUL \\u0000 {{ 7 * 7 }}",
    "長い" * 450,
)


def make_rendered_image(gray_level=40):
    view = Image.new("RGB", (80, 60), (gray_level,) * 3)
    view.paste((255, 255, 255), (20, 15, 40, 30))
    return view


def make_trail(patient="P1", name="TEST^ONE", question="Is there effusion?", modality="CR", sender="PACS", **changes):
    model, kind, number = FakePredictor(), ImageMetadata(modality=modality), uuid.uuid4()
    examination = model.predict_answer(make_rendered_image(), question, kind)
    fields = {
        "trail_id": number.hex,
        "asked_at": datetime.now(UTC),
        "requester": Requester(via="listen", who=sender, address="127.0.0.1"),
        "subject": Subject(
            patient_id=patient,
            patient_name=name,
            accession_number=f"ACC-{patient}",
            study_instance_uid=f"2.25.{int.from_bytes(patient.encode()[:12])}",
            sop_instance_uid=f"2.25.{number.int // 2}",
        ),
        "question": question,
        "status": examination.status,
        "reason": examination.reason,
        "answer": examination.answer,
        "confidence": examination.confidence,
        "box": examination.box and examination.box.to_pixels(800, 600).corners,
        "image": SourceImage(
            kind=kind,
            scanner="Scanner A",
            columns=800,
            rows=600,
            frame=1,
            frames_examined=1,
            frames_in_series=1,
            rendering={"window": [40, 400]},
        ),
        "model": model.identity,
        "examination": examination,
        "report": ReportFile(sop_instance_uid=f"2.25.{number.int}", sha256="0" * 64, path=f"/reports/{number}.dcm"),
        "versions": {"cotbox-clinic": "0"},
        "seconds": {"examine": 1.5},
    }
    return Trail(**fields | changes)


def add_trail(engine, view=None, **fields):
    trail = make_trail(**fields)
    with begin_write_transaction(engine) as connection:
        append_trail(connection, trail, (view or make_rendered_image()) if trail.image else None)
    return trail


def add_verdict(engine, trail, verdict, answer=None, box=None, comment=""):
    with begin_write_transaction(engine) as connection:
        stored_trail = resolve_trail(connection, trail.trail_id)
        record_verdict(connection, stored_trail, "reviewer", Verdict(verdict, answer, box and PixelBox(*box)), comment)
