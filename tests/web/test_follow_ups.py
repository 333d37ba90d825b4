import json
from types import SimpleNamespace

from pydicom import dcmread

from cotbox_clinic.audit.query.search import resolve_trail
from cotbox_clinic.reports.dicom.follow_up import read_statements
from cotbox_clinic.web.auth.accounts import Account
from cotbox_clinic.web.review.verification import issue_follow_up_report, load_review_state
from tests.audit.factories import add_verdict
from tests.reports.oracles import read_content_values
from tests.support import dicom_factories


def test_verification_after_withdrawal_compares_with_the_original_answer(engine, cli, tmp_path):
    image = dicom_factories.save_dataset(
        dicom_factories.make_radiograph(patch=(10, 20, 30, 40)), tmp_path / "image.dcm"
    )
    lines = cli("ask", image, "Is there effusion?", "Is there a mass?", "--json").out.splitlines()
    agreed, corrected = (SimpleNamespace(**json.loads(line)) for line in lines)
    add_verdict(engine, agreed, "agree")
    add_verdict(engine, corrected, "disagree", answer="no")

    def load_state():
        with engine.connect() as connection:
            return load_review_state(connection, resolve_trail(connection, agreed.trail_id))

    def issue_report(action):
        issue_follow_up_report(
            engine, agreed.trail_id, Account("vera", "Test^Verifier", True), "Test", action, load_state().version, "why"
        )
        return dcmread(load_state().latest_follow_up["private"]["report_path"])

    withdrawal, verified = issue_report("withdrawn"), issue_report("verified")
    confidence = read_statements(dcmread(agreed.report))[0].confidence
    assert confidence
    actual = [(statement.review, statement.answer, statement.confidence) for statement in read_statements(verified)]
    assert actual == [("confirmed", "yes", confidence), ("corrected", "no", None)]
    assert len(read_content_values(verified, "Algorithm Name")) == 1
    series, _models = verified.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert series.SeriesInstanceUID == withdrawal.SeriesInstanceUID
    assert series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == withdrawal.SOPInstanceUID
