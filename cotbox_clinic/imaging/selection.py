"""Selection of a study's frames: its frontal exposures, its projection views, or its main series in spatial order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cotbox_clinic.domain.projections import find_named_view, is_non_frontal_view
from cotbox_clinic.errors import InvalidInputError, UsageError
from cotbox_clinic.imaging.dicom.reader import open_dicom_file
from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.geometry import Plane, dot_product, read_plane
from cotbox_clinic.imaging.metadata import RADIOGRAPH_MODALITIES
from cotbox_clinic.imaging.processing import ProcessingLevel
from cotbox_clinic.imaging.studies import Instance, Study

PROJECTION_MODALITIES = (*RADIOGRAPH_MODALITIES, "MG", "IO", "PX")
FUNCTIONAL_MODALITIES = ("PT", "NM")
MIN_VOLUME_FRAME_COUNT = 10


@dataclass(frozen=True, slots=True)
class FrameRef:
    path: Path
    number: int
    """The 1-based frame number in the file."""
    sop_instance_uid: str


@dataclass(frozen=True)
class FrameSelection:
    frames: tuple[FrameRef, ...]
    frames_in_series: int
    description: str
    out_of_scope: str | None = None
    reason_code: str | None = None
    """The identifier of the `out_of_scope` message."""
    is_exposure_set: bool = False
    """True if `frames` are radiographs that are each examined, False if they are screened as a series."""

    @property
    def is_multi_frame_file(self) -> bool:
        """True if `--frame` is a frame number in one file, False if it is a 1-based index into `frames`."""
        return self.frames_in_series > 1 and all(frame.path == self.frames[0].path for frame in self.frames)


def select_frames(study: Study, frame: int | None = None) -> FrameSelection:
    """Return the frames from which `study` is answered.

    `frame` selects one frame: by its number in a multi-frame file, or else by its 1-based index in the series.

    Raises:
        InvalidInputError: `study` has no usable image.
        UsageError: `frame` is out of range.
    """
    if not study.images:
        raise InvalidInputError(_describe_empty_study(study))
    images = [image for image in study.images if not image.is_low_priority] or list(study.images)
    radiographs = [image for image in images if image.kind.modality in RADIOGRAPH_MODALITIES and image.frame_count == 1]
    has_chest = any(image.kind.body_part == "CHEST" for image in radiographs)
    # A radiograph without a body part may be a chest radiograph. The predictor decides from its pixels.
    possible_chest = [image for image in radiographs if image.kind.body_part in ("CHEST", "")]
    exposures = [image for image in possible_chest if not is_non_frontal_view(image.kind.view_position)]
    if frame is None and exposures and (has_chest or len(possible_chest) == len(images)):
        return _select_exposures(exposures)
    if has_chest and not study.single_file:
        if frame is not None:
            return _select_one_frame(_select_group(radiographs, group_count=1), frame)
        image, reason = possible_chest[0], "the chest study has no readable frontal view"
        return FrameSelection(_build_frame_refs(image), 1, _describe_view(image), reason, "no_frontal_view")
    best, *others = sorted(_group_images(images), key=_rank_group)
    # There is no fallback from a damaged series to another one, which may show other anatomy.
    selection = _select_group(best, group_count=1 + len(others))
    return selection if frame is None else _select_one_frame(selection, frame)


def _describe_empty_study(study: Study) -> str:
    if damaged := next((file for file in study.skipped_files if file.damaged), None):
        return f"the study has no readable image: {damaged.path}: {damaged.reason}"
    reasons = Counter(file.reason for file in study.skipped_files).most_common(3)
    return "the study has no image to ask about: " + "; ".join(
        f"{count} left out as {reason}" for reason, count in reasons
    )


def _select_exposures(images: list[Instance]) -> FrameSelection:
    """Select `images` without the copies that were derived from another of them: PA first, then the latest."""
    conventional = [image for image in images if image.processing_level < ProcessingLevel.SUBTRACTED]
    if not conventional:
        reason = "the only frontal image is a bone, soft-tissue or subtraction image, not a conventional radiograph"
        return FrameSelection(_build_frame_refs(images[0]), 1, _describe_view(images[0]), reason, "subtraction_image")
    uids = {image.sop_instance_uid for image in conventional}
    exposures = [image for image in conventional if uids.isdisjoint(image.source_uids)] or conventional
    exposures.sort(key=_get_numbering_key)
    exposures.sort(key=lambda image: image.acquired_at, reverse=True)
    exposures.sort(key=lambda image: (image.processing_level, find_named_view(image.kind.view_position) != "PA"))
    description = (
        _describe_view(exposures[0]) if len(exposures) == 1 else f"{len(exposures)} frontal or unlabelled views"
    )
    if copy_count := len(images) - len(exposures):
        description += f", without {copy_count} derived image(s)"
    frames = tuple(_build_frame_refs(image)[0] for image in exposures)
    return FrameSelection(frames, len(frames), description, is_exposure_set=True)


def _group_images(images: list[Instance]) -> list[list[Instance]]:
    """Group `images` into multi-frame files, stacks of parallel slices, and the projection views of a modality."""
    groups: defaultdict[object, list[Instance]] = defaultdict(list)
    planes: defaultdict[str, list[Plane]] = defaultdict(list)
    for image in images:
        key: object = image.series_instance_uid
        if image.frame_count > 1:
            key = image.path
        elif image.kind.modality in PROJECTION_MODALITIES:
            key = ("views", image.kind.modality in RADIOGRAPH_MODALITIES or image.kind.modality)
        elif image.plane:
            known = planes[image.series_instance_uid]
            parallel = next((plane for plane in known if plane.is_parallel(image.plane)), None)
            if parallel is None:
                known.append(parallel := image.plane)
            key = (image.series_instance_uid, parallel)
        groups[key].append(image)
    return list(groups.values())


def _rank_group(group: list[Instance]) -> tuple[object, ...]:
    """Return a sort key under which the main series comes first."""
    first, frame_count = group[0], sum(image.frame_count for image in group)
    return (
        first.plane is not None and frame_count < MIN_VOLUME_FRAME_COUNT,  # Bolus tracking, or an unlabeled localizer.
        first.kind.modality in FUNCTIONAL_MODALITIES,
        first.is_derived,
        first.plane is not None and first.plane.axis != "axial",
        -frame_count,
        -first.pixel_count,
        first.series_number,
        first.sop_instance_uid,
    )


def _select_group(group: list[Instance], group_count: int) -> FrameSelection:
    first = group[0]
    modality = first.kind.modality or "image"
    suffix = f", the main one of {group_count} in the study" if group_count > 1 else ""
    if first.is_tiled:
        reason = "it is a tiled whole-slide image; --frame picks one tile"
        return FrameSelection(
            _build_frame_refs(first, [1]),
            first.frame_count,
            f"a slide of {first.frame_count} tiles",
            reason,
            "whole_slide_image",
        )
    if first.frame_count > 1:
        indices = _sort_by_position(_read_frame_planes(first))
        return FrameSelection(
            _build_frame_refs(first, [index + 1 for index in indices]),
            first.frame_count,
            f"a multi-frame {modality} file{suffix}",
        )
    group = sorted(group, key=_get_numbering_key)
    frames = tuple(_build_frame_refs(group[index])[0] for index in _sort_by_position([image.plane for image in group]))
    if first.kind.modality in PROJECTION_MODALITIES:
        description = _describe_view(first) if len(group) == 1 else f"the {modality} views"
    else:
        description = f"the {first.plane.axis + ' ' if first.plane else ''}{modality} series"
        description += f" {first.series_number}" if first.series_number else ""
    return FrameSelection(frames, len(frames), description + suffix)


def _get_numbering_key(image: Instance) -> tuple[int, int, str]:
    return image.series_number, image.instance_number, image.sop_instance_uid


def _read_frame_planes(image: Instance) -> list[Plane | None]:
    unknown: list[Plane | None] = [None] * image.frame_count
    if image.plane is None:
        return unknown
    try:
        with open_dicom_file(image.path) as file:
            if len(file.frame_items) < image.frame_count:
                return unknown
            return [read_plane(file.read_frame_groups(number + 1)) for number in range(image.frame_count)]
    except UnreadableFileError:
        return unknown  # The error is reported when the file is rendered.


def _sort_by_position(planes: Sequence[Plane | None]) -> list[int]:
    """Return indices sorted stably along the normal, or in input order if a plane is missing or not parallel."""
    known = [plane for plane in planes if plane]
    if len(known) < len(planes) or not all(plane.is_parallel(known[0]) for plane in known):
        return list(range(len(planes)))
    return sorted(range(len(known)), key=lambda index: round(dot_product(known[0].normal, known[index].position), 2))


def _build_frame_refs(image: Instance, frame_numbers: Sequence[int] = (1,)) -> tuple[FrameRef, ...]:
    return tuple(FrameRef(image.path, number, image.sop_instance_uid) for number in frame_numbers)


def _describe_view(image: Instance) -> str:
    view = find_named_view(image.kind.view_position)
    return f"the {view if len(view) == 2 else view.lower()} view" if view else f"the {image.kind.modality} image"


def _select_one_frame(selection: FrameSelection, frame: int) -> FrameSelection:
    frame_count, first = selection.frames_in_series, selection.frames[0]
    if not 1 <= frame <= frame_count:
        raise UsageError(
            f"there is no frame {frame}: the frames of {selection.description} count from 1 to {frame_count}"
        )
    selected = replace(first, number=frame) if selection.is_multi_frame_file else selection.frames[frame - 1]
    return FrameSelection((selected,), frame_count, selection.description)
