"""Rendering a study's selected frames. An unreadable file is recorded and skipped."""

import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby

from cotbox_clinic.domain.projections import is_non_frontal_view
from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.rendering import RenderedFrame, render_frames
from cotbox_clinic.imaging.selection import FrameRef, select_frames
from cotbox_clinic.imaging.studies import Instance, Study
from cotbox_clinic.pipeline.request import StudyRequest
from cotbox_clinic.reports.dicom.uids import repair_uids
from cotbox_clinic.reports.statement import ImageReference

MAX_SAMPLED_FRAMES = 32


def sample_positions(frame_count: int) -> list[int]:
    """Return 1-based positions: the middle frame of each of at most MAX_SAMPLED_FRAMES equal intervals."""
    sample_count = min(frame_count, MAX_SAMPLED_FRAMES)
    return [(2 * index + 1) * frame_count // (2 * sample_count) + 1 for index in range(sample_count)]


class StudyLoader:
    """The constructor renders the first readable frame, before any model is loaded, or raises UnreadableFileError.

    A position is a 1-based index into `selection.frames`.
    """

    def __init__(self, study: Study, request: StudyRequest) -> None:
        self.study = study
        self.window = request.window
        self.repaired_keywords: set[str] = set()
        self._is_frame_selected = request.frame is not None
        self._seed = uuid.uuid4().hex
        self._read_errors: list[UnreadableFileError] = []
        self.unreadable = {file.path: file.reason for file in study.skipped_files if file.damaged}
        self.references: dict[int, ImageReference] = {}
        self.selection = select_frames(study, request.frame)
        self.sampled_positions = sample_positions(len(self.selection.frames))
        self._instances = {image.path: image for image in study.images}
        # The age is the patient's, so an image that omits it takes that of the study's other images.
        ages = (image.kind.age_years for image in study.images)
        self._age_years = min((age for age in ages if age is not None), default=None)
        self._remaining_views = self._render_sample()
        if not (first := next(self._remaining_views, None)):
            raise self._read_errors[0]
        self._first_view = first

    def close(self) -> None:
        """Close the file of a partly consumed sample. `render_position` still works afterwards."""
        self._remaining_views.close()

    @property
    def is_volume(self) -> bool:
        """Whether the answer must hold for a series, as it must for one readable slice among damaged files."""
        is_only_readable_slice = (
            bool(self.unreadable)
            and not self._is_frame_selected
            and self._first_view[1].kind.modality in ("CT", "MR", "PT")
        )
        return not self.selection.is_exposure_set and (len(self.selection.frames) > 1 or is_only_readable_slice)

    def count_unexamined(self) -> int:
        """Return the number of images that are unreadable or not sampled. Call it after `iterate_views` is exhausted.

        A damaged view that a chest study is not answered from, such as a lateral one, does not count. Nothing counts
        if the request selects one frame.
        """
        if self._is_frame_selected:
            return 0
        damaged_count = sum(
            not (self.selection.is_exposure_set and file.kind and is_non_frontal_view(file.kind.view_position))
            for file in self.study.skipped_files
            if file.damaged
        )
        return damaged_count + len(self.selection.frames) - len(self.references)

    def get_instance(self, position: int) -> Instance:
        return self._instances[self.get_frame_ref(position).path]

    def iterate_views(self) -> Iterator[tuple[int, RenderedFrame]]:
        """Yield (position, rendered frame) for the sample. Call it once: frames are not retained, to bound memory."""
        return chain([self._first_view], self._remaining_views)

    def render_position(self, position: int) -> RenderedFrame:
        (view,) = [self._first_view[1]] if position == self._first_view[0] else self._render_positions([position])
        return view

    def get_frame_ref(self, position: int) -> FrameRef:
        return self.selection.frames[position - 1]

    def describe_position(self, position: int) -> str:
        """Return "frame N of M", where N is the value that `--frame` accepts."""
        number = self.get_frame_ref(position).number if self.selection.is_multi_frame_file else position
        return f"frame {number} of {self.selection.frames_in_series}"

    def _render_positions(self, positions: Sequence[int]) -> Generator[RenderedFrame, None, None]:
        """Render `positions`, which must all be in one file."""
        path = self.get_frame_ref(positions[0]).path
        with closing(
            render_frames(path, [self.get_frame_ref(position).number for position in positions], self.window)
        ) as views:
            for view in views:
                self.repaired_keywords.update(repair_uids(view.header, view.frames, self._seed, str(path)))
                yield replace(view, kind=view.kind.model_copy(update={"age_years": self._age_years}))

    def _render_sample(self) -> Generator[tuple[int, RenderedFrame], None, None]:
        """Skip the rest of a file after its first unreadable frame, so that a decoder timeout occurs only once."""
        for _, file_positions in groupby(
            self.sampled_positions, key=lambda position: self.get_frame_ref(position).path
        ):
            positions = list(file_positions)
            try:
                with closing(self._render_positions(positions)) as views:
                    for position, view in zip(positions, views, strict=True):
                        self.references[position] = ImageReference.from_header(view.header, view.frame)
                        yield position, view
            except UnreadableFileError as error:
                self._read_errors.append(error)
                self.unreadable[error.path] = error.reason
