"""Grouping files into studies by their headers. Only a small record of each file is kept in memory."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.imaging.dicom.attributes import read_integer, read_text
from cotbox_clinic.imaging.dicom.authorship import is_own_output
from cotbox_clinic.imaging.dicom.reader import DicomFile, open_dicom_file
from cotbox_clinic.imaging.errors import DicomReadError, NotAnImageError, UnreadableFileError
from cotbox_clinic.imaging.geometry import Plane, read_plane
from cotbox_clinic.imaging.metadata import (
    RADIOGRAPH_MODALITIES,
    describe_ancillary_image,
    is_low_priority_image,
    read_image_metadata,
    read_normalized_text,
)
from cotbox_clinic.imaging.pixels.description import is_tiled, read_pixel_description
from cotbox_clinic.imaging.processing import ProcessingLevel, read_processing_level, read_source_uids
from cotbox_clinic.imaging.sources import is_dicomdir, iterate_files, list_dicomdir_files


@dataclass(frozen=True, slots=True)
class SkippedFile:
    path: Path
    reason: str
    damaged: bool
    """False for an intact file that is not an image to examine."""
    kind: ImageMetadata | None = None
    """None if the header could not be read."""


@dataclass(frozen=True, slots=True)
class Instance:
    path: Path
    sop_instance_uid: str
    series_instance_uid: str
    series_number: int
    instance_number: int
    acquired_at: str
    kind: ImageMetadata
    frame_count: int
    pixel_count: int
    plane: Plane | None
    """The plane of the first frame."""
    is_tiled: bool
    is_derived: bool
    is_low_priority: bool
    processing_level: ProcessingLevel
    source_uids: tuple[str, ...]
    """The images from which a radiograph was derived. It and `processing_level` are read for radiographs only."""


@dataclass(frozen=True)
class Study:
    study_instance_uid: str
    patient_id: str
    path: Path
    images: tuple[Instance, ...]
    skipped_files: tuple[SkippedFile, ...]
    single_file: bool = False
    """True if the user specified this file, which is then examined even if selection would skip it."""
    incomplete_reason: str | None = None
    """Why instances are known to be missing, without patient identifiers. If set, negative answers are withheld."""


@dataclass(frozen=True)
class StudyScanResult:
    studies: tuple[Study, ...]
    unreadable: tuple[SkippedFile, ...]
    """The files whose study is unknown."""


def find_studies(source: Path | Iterable[Path]) -> StudyScanResult:
    """Return the studies in `source`: a file, a directory, a DICOMDIR or several files.

    Raises:
        InvalidInputError: `source` is a single path that yields no study.
    """
    if not isinstance(source, Path):
        return _group_by_study(source)
    if source.is_dir():
        result = _group_by_study(iterate_files(source))
    else:
        with open_dicom_file(source) as file:
            listed_paths = list_dicomdir_files(file.header, source.parent) if is_dicomdir(file.header) else None
            if listed_paths is None:
                image = _read_instance(file, source, read_image_metadata(file.header), single_file=True)
                uid, patient_id = read_text(file.header, "StudyInstanceUID"), read_text(file.header, "PatientID")
                return StudyScanResult((Study(uid, patient_id, source, (image,), (), single_file=True),), ())
        result = _group_by_study(listed_paths)
    if not result.studies:
        first = next((f" ({file.path}: {file.reason})" for file in result.unreadable if file.damaged), "")
        verb = "holds" if source.is_dir() else "is a DICOMDIR, not an image, and lists"
        raise InvalidInputError(f"{source} {verb} no readable DICOM file{first}")
    return result


def assign_damaged_files(studies: Sequence[Study], files: Iterable[SkippedFile]) -> list[Study]:
    """Add each damaged file of `files`, whose study is unknown, to the study that it probably belongs to.

    That is the only study under the file's nearest ancestor directory that contains any study.
    """
    indices_under: defaultdict[Path, set[int]] = defaultdict(set)
    for index, study in enumerate(studies):
        for directory in {study.path.parent, *(image.path.parent for image in study.images)}:
            for ancestor in (directory, *directory.parents):
                indices_under[ancestor].add(index)
    assigned: list[list[SkippedFile]] = [[] for _ in studies]
    for file in files:
        indices = next((indices_under[parent] for parent in file.path.parents if parent in indices_under), set())
        if file.damaged and len(indices) == 1:
            assigned[min(indices)].append(file)
    return [
        replace(study, skipped_files=(*study.skipped_files, *added))
        for study, added in zip(studies, assigned, strict=True)
    ]


@dataclass
class _StudyBuilder:
    study_instance_uid: str
    patient_id: str
    path: Path
    images: dict[object, Instance] = field(default_factory=dict)
    skipped_files: list[SkippedFile] = field(default_factory=list)
    interned_metadata: dict[ImageMetadata, ImageMetadata] = field(default_factory=dict)

    def add_file(self, file: DicomFile, path: Path) -> None:
        metadata = None
        try:
            metadata = read_image_metadata(file.header)
            image = _read_instance(file, path, self.interned_metadata.setdefault(metadata, metadata), single_file=False)
            # Some anonymizers give all images of a study one UID, so the UID alone does not identify a duplicate.
            key = image.sop_instance_uid or path, image.instance_number, image.plane, image.kind, image.acquired_at
            if self.images.setdefault(key, image) is not image:
                raise NotAnImageError("it repeats the SOP Instance UID, number and position of another file")
        except DicomReadError as error:
            self.skipped_files.append(
                SkippedFile(path, str(error), damaged=not isinstance(error, NotAnImageError), kind=metadata)
            )


def _group_by_study(paths: Iterable[Path]) -> StudyScanResult:
    builders: dict[tuple[str, ...], _StudyBuilder] = {}
    unreadable = []
    for path in paths:
        try:
            with open_dicom_file(path) as file:
                if not is_dicomdir(file.header):
                    key = _build_study_key(file.header, path)
                    builders.setdefault(key, _StudyBuilder(key[0], key[1], path)).add_file(file, path)
        except UnreadableFileError as error:
            unreadable.append(SkippedFile(path, error.reason, error.damaged))

    # A non-image object belongs to the study with its UID even if it spells the patient differently.
    with_images = {
        builder.study_instance_uid: builder
        for builder in builders.values()
        if builder.images and builder.study_instance_uid
    }
    kept = []
    for builder in builders.values():
        target = with_images.get(builder.study_instance_uid)
        if target and not builder.images and not any(file.damaged for file in builder.skipped_files):
            target.skipped_files += builder.skipped_files
        elif builder.images or builder.skipped_files:
            kept.append(builder)
    studies = (
        Study(
            builder.study_instance_uid,
            builder.patient_id,
            builder.path,
            tuple(builder.images.values()),
            tuple(builder.skipped_files),
        )
        for builder in kept
    )
    return StudyScanResult(tuple(studies), tuple(unreadable))


def _build_study_key(header: Dataset, path: Path) -> tuple[str, ...]:
    """Include the patient, because an anonymizer may give two patients one Study Instance UID."""
    study_uid = read_text(header, "StudyInstanceUID")
    fallback_key = "" if study_uid else read_text(header, "SeriesInstanceUID") or str(path)
    return study_uid, read_text(header, "PatientID"), read_normalized_text(header, "PatientName"), fallback_key


def _read_instance(file: DicomFile, path: Path, metadata: ImageMetadata, single_file: bool) -> Instance:
    header = file.header
    if is_own_output(header):
        raise NotAnImageError("it is this product's own output")
    description = read_pixel_description(file)
    if not single_file and (ancillary_type := describe_ancillary_image(header)):
        raise NotAnImageError(f"it is {ancillary_type}")
    time = read_text(header, "AcquisitionTime") or read_text(header, "ContentTime")
    is_radiograph = metadata.modality in RADIOGRAPH_MODALITIES
    return Instance(
        path=path,
        sop_instance_uid=read_text(header, "SOPInstanceUID"),
        series_instance_uid=sys.intern(read_text(header, "SeriesInstanceUID")),
        series_number=read_integer(header, "SeriesNumber"),
        instance_number=read_integer(header, "InstanceNumber"),
        acquired_at=(read_text(header, "AcquisitionDate") or read_text(header, "ContentDate")) + time,
        kind=metadata,
        frame_count=description.frame_count,
        pixel_count=description.rows * description.columns,
        plane=read_plane(file.read_frame_groups(1)),
        is_tiled=is_tiled(file),
        is_derived=read_normalized_text(header, "ImageType").startswith("DERIVED"),
        is_low_priority=is_low_priority_image(header),
        processing_level=read_processing_level(header) if is_radiograph else ProcessingLevel.ORIGINAL,
        source_uids=read_source_uids(header) if is_radiograph else (),
    )
