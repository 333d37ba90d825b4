"""Answering questions about a study, and recording the reports and trails."""

from cotbox_clinic.pipeline.recording import answer_study, record_failure
from cotbox_clinic.pipeline.request import StudyRequest, StudyResult

__all__ = ["StudyRequest", "StudyResult", "answer_study", "record_failure"]
