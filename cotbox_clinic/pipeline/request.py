"""The request and result types of the pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cotbox_clinic.domain.question_limits import validate_questions
from cotbox_clinic.domain.trail import ReportFile, Requester, Trail
from cotbox_clinic.imaging.windows import Window

# Called with the name of the stage, its completed step count and its total step count.
StepProgressCallback = Callable[[str, int, int], None]


@dataclass(frozen=True)
class StudyRequest:
    questions: Sequence[str]
    requester: Requester
    output_directory: Path
    frame: int | None = None
    window: Window | None = None
    predecessors: Sequence[str] = ()  # The UIDs of the reports that this one replaces, newest first.
    job_id: str | None = None  # Trail ids and UIDs derive from it, so that a retry cannot report twice.
    asked_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    presentation_state: bool = False
    key_image: bool = False
    picture: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "questions", validate_questions(self.questions))


@dataclass(frozen=True)
class StudyResult:
    trails: tuple[Trail, ...]
    report: ReportFile
    presentation_states: tuple[ReportFile, ...]
    key_images: tuple[ReportFile, ...]
    examined: str
    unreadable: Mapping[Path, str]  # The reason for each unreadable file.
    pictures: tuple[Path, ...] = ()  # One overlay for each trail, written after the commit.
