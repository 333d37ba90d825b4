"""The content that verifying a report would sign, computed by the code that writes the verified report."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cotbox_clinic.domain.trail import ReportFile
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.reports.artifacts import read_report
from cotbox_clinic.reports.dicom.follow_up import ReviewedAnswer, apply_review, read_statements
from cotbox_clinic.reports.statement import Statement
from cotbox_clinic.web.review.verification import ReportReviewState


@dataclass(frozen=True)
class ReportPreview:
    """The statements are keyed by trail id. They are empty if the model's report cannot be read; `error` says why."""

    original: dict[str, Statement] = field(default_factory=dict)
    reviewed: dict[str, Statement] = field(default_factory=dict)
    outdated: dict[str, Statement] = field(default_factory=dict)  # As verified, where a later verdict differs.
    error: str | None = None


def build_preview(report: ReportReviewState) -> ReportPreview:
    if report.trails[0]["purged"]:
        return ReportPreview()
    try:
        original = {
            statement.trail_id: statement
            for statement in read_statements(read_report(ReportFile(**report.trails[0]["report"])))
        }
    except (ClinicError, OSError) as error:
        return ReportPreview(error=str(error))

    def apply_reviews(answers: Mapping[str, ReviewedAnswer]) -> dict[str, Statement]:
        return {trail_id: apply_review(original[trail_id], answer) for trail_id, answer in answers.items()}

    reviewed, signed = apply_reviews(report.reviewed_answers), apply_reviews(report.signed_answers or {})
    return ReportPreview(
        original, reviewed, {key: statement for key, statement in signed.items() if statement != reviewed[key]}
    )
