from dataclasses import replace
from pathlib import Path

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.reports import artifacts
from cotbox_clinic.reports.dicom.sr import Coverage, build_structured_report
from cotbox_clinic.reports.dicom.uids import derive_uid
from cotbox_clinic.reports.statement import ImageReference, Statement, infer_presence
from tests.support.fake_model import FakePredictor

MODEL = FakePredictor().identity


def make_statement(source, trail_id="a" * 32, frame=1, **changes):
    image = ImageReference.from_header(source, frame)
    box = PixelBox(10, 20, 31, 45)
    statement = Statement(
        trail_id, "is there effusion?", "answered", "yes", None, "0.93", box, image, "pleural_effusion"
    )
    statement = replace(statement, **changes)
    if "presence" in changes or statement.answer is None:
        return statement
    return replace(statement, presence=infer_presence(statement.question, statement.answer))


def make_report(source, *statements, model=MODEL):
    statements = statements or [make_statement(source)]
    coverage = Coverage([statement.image for statement in statements], "The PA view.")
    models = {statement.trail_id: model for statement in statements}
    return build_structured_report(source, derive_uid(source.SOPInstanceUID), statements, coverage, models)


def save_report(dataset, directory) -> Path:
    return artifacts.publish_report(artifacts.stage_report(dataset, directory))
