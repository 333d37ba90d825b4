"""The Structured Report: a TID 1500 Measurement Report with one group for each question or box."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from highdicom import sr
from pydicom import Dataset
from pydicom.sequence import Sequence as DicomSequence
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage

from cotbox_clinic import __version__
from cotbox_clinic.domain.inference import ModelIdentity
from cotbox_clinic.imaging.dicom.authorship import PRODUCT_NAME
from cotbox_clinic.reports.dicom import codes
from cotbox_clinic.reports.dicom.measurement_group import build_evaluations, build_measurement_groups
from cotbox_clinic.reports.dicom.sop_common import build_item, create_instance
from cotbox_clinic.reports.dicom.text import escape_invalid_characters, to_long_string
from cotbox_clinic.reports.dicom.uids import derive_series_uid, derive_uid
from cotbox_clinic.reports.statement import MODEL_NOTICE, ImageReference, Statement

NOTICE = f"{MODEL_NOTICE} A box marks where the model looked, which is no proof of a finding."
LO_MAX_BYTES = 64


@dataclass(frozen=True)
class Coverage:
    """The images that were examined, and their description in the report."""

    images: Sequence[ImageReference]
    description: str


def build_structured_report(
    source: Dataset,
    uid: str,
    statements: Sequence[Statement],
    coverage: Coverage,
    models: Mapping[str, ModelIdentity],
    predecessor_uids: Sequence[str] = (),
) -> Dataset:
    """Build the report. `models` maps the trail id of each statement to the model that answered it."""
    answerers = list(dict.fromkeys(models.values()))
    equipment = dict.fromkeys(each for model in answerers for each in (model, model.grounder) if each)
    groups = [
        group
        for statement in statements
        for group in build_measurement_groups(statement, _build_algorithm_identification(models[statement.trail_id]))
    ]
    # OHIF opens the first image of the evidence, so images with a box come first.
    boxed_first = [statement.image for statement in sorted(statements, key=lambda each: each.box is None)]
    images = list(dict.fromkeys([*boxed_first, *coverage.images]))
    evaluations = build_evaluations((codes.NOTICE, NOTICE), (codes.EXAMINED, coverage.description))
    content = [
        _build_image_library(images),
        build_container(standard.DCM.ImagingMeasurements, groups),
        build_container(codes.QUALITATIVE_EVALUATIONS, evaluations),
    ]
    devices = [_build_device_attributes(model) for model in answerers]
    report = create_measurement_report(source, uid, "AI answers, not for diagnosis", devices, content)
    report.ContributingEquipmentSequence = [_build_equipment_item(model) for model in equipment]
    report.CurrentRequestedProcedureEvidenceSequence = _build_hierarchical_references(report, images)
    if predecessor_uids:
        set_predecessors(report, predecessor_uids)
    return report


def create_measurement_report(
    source: Dataset,
    uid: str,
    description: str,
    devices: Sequence[sr.DeviceObserverIdentifyingAttributes],
    content: Sequence[sr.ContentItem],
) -> Dataset:
    """Return an unverified, preliminary TID 1500 report with `devices` as its observers, followed by `content`."""
    report = create_instance(source, ComprehensiveSRStorage, "SR", uid, description)
    report.ContentDate, report.ContentTime = report.InstanceCreationDate, report.InstanceCreationTime
    report.CompletionFlag = "COMPLETE"
    report.VerificationFlag = "UNVERIFIED"
    report.PreliminaryFlag = "PRELIMINARY"
    report.ReferencedPerformedProcedureStepSequence = []
    report.PerformedProcedureCodeSequence = []
    report.CodingSchemeIdentificationSequence = [
        build_item(CodingSchemeDesignator=codes.PRIVATE_SCHEME, CodingSchemeName=f"{PRODUCT_NAME} report concepts")
    ]
    observer_type = sr.CodedConcept.from_code(standard.DCM.Device)
    root = build_container(standard.DCM.ImagingMeasurementReport, relationship=None, template_id="1500")
    root.ContentSequence = sr.ContentSequence(
        [
            *sr.LanguageOfContentItemAndDescendants(sr.CodedConcept("en", "RFC5646", "English")),
            *(item for device in devices for item in sr.ObserverContext(observer_type, device)),
            sr.CodeContentItem(standard.DCM.ProcedureReported, codes.IMAGING_PROCEDURE, "HAS CONCEPT MOD"),
            *content,
        ]
    )
    report.update(root)
    return report


def build_container(
    name: sr.CodedConcept | Code,
    content: Iterable[Dataset] = (),
    relationship: str | None = "CONTAINS",
    template_id: str | None = None,
) -> sr.ContainerContentItem:
    parent = sr.ContainerContentItem(name, False, template_id, relationship)
    parent.ContentSequence = DicomSequence(content)
    return parent


def set_predecessors(report: Dataset, uids: Sequence[str]) -> None:
    """Reference the earlier reports `uids` of the same study, newest first. Their files are not read.

    Pass every earlier report, because a PACS may have missed any of them.
    """
    predecessors = [ImageReference(ComprehensiveSRStorage, uid, derive_series_uid(uid), None) for uid in uids]
    report.PredecessorDocumentsSequence = _build_hierarchical_references(report, predecessors)


def read_predecessor_uids(report: Dataset) -> list[str]:
    """Return the UIDs written by `set_predecessors`."""
    return [
        instance.ReferencedSOPInstanceUID
        for study in report.get("PredecessorDocumentsSequence", ())
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    ]


def _build_hierarchical_references(study: Dataset, instances: Sequence[ImageReference]) -> list[Dataset]:
    series: dict[str, dict[str, Dataset]] = {}
    for each in instances:
        reference = build_item(ReferencedSOPClassUID=each.sop_class_uid, ReferencedSOPInstanceUID=each.sop_instance_uid)
        series.setdefault(each.series_instance_uid, {})[each.sop_instance_uid] = reference
    items = [
        build_item(SeriesInstanceUID=uid, ReferencedSOPSequence=list(each.values())) for uid, each in series.items()
    ]
    return [build_item(StudyInstanceUID=study.StudyInstanceUID, ReferencedSeriesSequence=items)]


def _build_image_library(images: Sequence[ImageReference]) -> sr.ContainerContentItem:
    """Omit the optional descriptors, which highdicom cannot build for a private SOP class or an invalid header."""
    entries = (
        sr.ImageContentItem(codes.SOURCE, image.sop_class_uid, image.sop_instance_uid, image.frame, None, "CONTAINS")
        for image in images
    )
    return build_container(standard.DCM.ImageLibrary, [build_container(standard.DCM.ImageLibraryGroup, entries)])


def _derive_device_uid(model: ModelIdentity) -> str:
    return derive_uid(PRODUCT_NAME, __version__, model.weights, model.revision, model.adapter_sha256)


def _build_device_attributes(model: ModelIdentity) -> sr.DeviceObserverIdentifyingAttributes:
    return sr.DeviceObserverIdentifyingAttributes(
        _derive_device_uid(model), manufacturer_name=PRODUCT_NAME, model_name=escape_invalid_characters(model.name)
    )


def _build_equipment_item(model: ModelIdentity) -> Dataset:
    """Identify `model` as the IHE AI Results profile specifies."""
    # A revision or hash over LO_MAX_BYTES continues in the next value, and is never truncated.
    versions = (__version__, model.revision, model.adapter_sha256)
    return build_item(
        PurposeOfReferenceCodeSequence=[sr.CodedConcept.from_code(standard.DCM.ProcessingEquipment)],
        Manufacturer=PRODUCT_NAME,
        ManufacturerModelName=to_long_string(model.name),
        SoftwareVersions=[
            to_long_string(part) for version in versions for part in textwrap.wrap(version, LO_MAX_BYTES)
        ],
        DeviceUID=_derive_device_uid(model),
    )


def _build_algorithm_identification(model: ModelIdentity) -> sr.AlgorithmIdentification:
    parameters = [
        escape_invalid_characters(
            f"{role} {each.name}: {each.weights} at {each.revision}, adapter {each.adapter_sha256}"
        )
        for role, each in (("model", model), ("grounder", model.grounder))
        if each
    ]
    return sr.AlgorithmIdentification(f"{PRODUCT_NAME} CoTBox-TTT", __version__, parameters)
