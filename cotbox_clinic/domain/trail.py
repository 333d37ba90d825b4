"""The audit record of one question, and the part of it that `ask --json` prints."""

from typing import Literal, Self

from pydantic import AwareDatetime, Field, JsonValue

from cotbox_clinic.domain.inference import (
    AnswerStatus,
    BaselinePrediction,
    FrozenModel,
    ImageMetadata,
    InferenceResult,
    InputCheck,
    ModelIdentity,
)


class Requester(FrozenModel):
    via: Literal["ask", "listen", "fetch"]
    who: str = Field(description="The account that asked, or the AE title that sent the study.")
    address: str


class Subject(FrozenModel):
    """The patient-identifying fields, which a purge erases. Unknown values are empty."""

    patient_id: str = ""
    patient_name: str = ""
    accession_number: str = ""
    study_date: str = ""
    study_instance_uid: str = ""
    series_instance_uid: str = ""
    sop_instance_uid: str = ""
    pixel_sha256: str = ""
    source: str = Field("", description="The file or directory that was read.")
    error: str = Field("", description="A failure's full message, and any files that could not be read.")


class ScreenedFrame(FrozenModel):
    position: int = Field(ge=1, description="Its 1-based index in the series, in geometric order.")
    glance: BaselinePrediction


class ExaminedExposure(FrozenModel):
    """The result for one of several radiographs of a study, before they are combined."""

    position: int = Field(ge=1, description="Its 1-based index among the exposures, in order of preference.")
    model: str
    status: AnswerStatus
    reason_code: str | None
    raw_answer: str | None
    probability: float | None
    input_check: InputCheck | None

    @classmethod
    def from_examination(cls, position: int, model: str, examination: InferenceResult) -> Self:
        fields = examination.model_dump(include=set(cls.model_fields))
        return cls(position=position, model=model, **fields)


class SourceImage(FrozenModel):
    kind: ImageMetadata
    scanner: str = Field(description="Manufacturer, model and station name.")
    columns: int
    rows: int
    frame: int = Field(ge=1)
    frames_examined: int
    frames_in_series: int
    rendering: dict[str, JsonValue] = Field(description="Each step from stored values to the rendered image.")
    screening: tuple[ScreenedFrame, ...] = Field((), description="Baseline predictions for a series' frames.")
    exposures: tuple[ExaminedExposure, ...] = Field((), description="Empty unless several radiographs were examined.")


class ReportFile(FrozenModel):
    sop_instance_uid: str
    sha256: str
    path: str


class Result(FrozenModel):
    trail_id: str
    question: str
    status: AnswerStatus | Literal["failed"]
    reason: str | None
    answer: str | None
    confidence: float | None
    box: tuple[int, int, int, int] | None = Field(description="x1, y1, x2, y2 in stored pixels; x is the column.")
    sop_instance_uid: str | None
    frame: int | None
    report: str | None = Field(description="The Structured Report's path.")
    finding: str | None = Field(description="The catalogue id of the finding asked about; null for other questions.")
    probability: float | None = Field(description="The calibrated probability that the finding is present.")
    reason_code: str | None = Field(description="The identifier of the rule that withheld the answer.")
    model: str | None = Field(description="The name of the adapter that answered.")


class Trail(FrozenModel):
    """One question about one study. `status` applies to the study, and `examination.status` to one frame."""

    trail_id: str
    asked_at: AwareDatetime
    requester: Requester
    subject: Subject
    question: str
    status: AnswerStatus | Literal["failed"]
    reason: str | None
    answer: str | None = None
    confidence: float | None = None
    box: tuple[int, int, int, int] | None = None
    finding: str | None = None
    probability: float | None = None
    reason_code: str | None = None
    image: SourceImage | None = None
    model: ModelIdentity | None = None
    examination: InferenceResult | None = None
    report: ReportFile | None = None
    versions: dict[str, str] = Field(description="Versions of this package and its libraries.")
    seconds: dict[str, float] = Field(description="Time spent in each stage.")

    @property
    def result(self) -> Result:
        return Result(
            trail_id=self.trail_id,
            question=self.question,
            status=self.status,
            reason=self.reason,
            answer=self.answer,
            confidence=self.confidence,
            box=self.box,
            sop_instance_uid=self.subject.sop_instance_uid or None,
            frame=self.image.frame if self.image else None,
            report=self.report.path if self.report else None,
            finding=self.finding,
            probability=self.probability,
            reason_code=self.reason_code,
            model=self.model.name if self.model else None,
        )
