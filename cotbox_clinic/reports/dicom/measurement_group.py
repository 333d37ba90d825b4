"""One question as a measurement group: TID 1410 with a box, TID 1501 without.

Viewers require one closed polyline per group and a Comment for the label. Cornerstone drops the box of a group that has
a NUM item, so the confidence is encoded as text.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes as standard
from pydicom.sr.coding import Code

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.text import parse_yes_no
from cotbox_clinic.reports.dicom import codes
from cotbox_clinic.reports.dicom.text import escape_invalid_characters
from cotbox_clinic.reports.dicom.uids import derive_uid
from cotbox_clinic.reports.statement import ImageReference, Presence, Region, Side, Statement, infer_presence

SIDE_SEPARATOR = "/"


class _ImageRegion(sr.ImageRegion):
    """Skips highdicom's constructor, which loads a 22 MB table and raises for a retired or private SOP class."""

    def __init__(self, region: Region, is_tile: bool, source: sr.SourceImageForRegion) -> None:
        sr.ScoordContentItem.__init__(
            self,
            name=standard.DCM.ImageRegion,
            graphic_type="POLYLINE",
            graphic_data=np.array(region.outline, float),
            pixel_origin_interpretation="FRAME" if is_tile else None,
            relationship_type="CONTAINS",
        )
        self.ContentSequence = [source]


def build_measurement_groups(statement: Statement, algorithm: sr.AlgorithmIdentification | None) -> list[Dataset]:
    """Return one group for each region of `statement`, or a single group if it has fewer than two."""
    if len(statement.regions) < 2 or statement.box is None:
        return [build_measurement_group(statement, algorithm)]
    groups = []
    for index, region in enumerate(statement.regions):
        # Viewers need a distinct Tracking Identifier and Tracking UID for each box.
        identifier = f"{statement.trail_id}{SIDE_SEPARATOR}{region.side}" if index else statement.trail_id
        group = build_measurement_group(
            replace(statement, trail_id=identifier, box=region.box, side=region.side), algorithm
        )
        group.ContentSequence.extend(build_evaluations((codes.MAIN_BOX, " ".join(map(str, statement.box.corners)))))
        groups.append(group)
    return groups


def build_measurement_group(statement: Statement, algorithm: sr.AlgorithmIdentification | None) -> Dataset:
    """Return the group with the main box of `statement`. `build_measurement_groups` also writes its side boxes."""
    question, image = statement.question, statement.image
    is_answered = statement.answer is not None
    finding = codes.FINDING_CODES.get(statement.finding or "")
    laterality = codes.LATERALITIES[statement.side] if statement.side and is_answered else None
    # Laterality is a modifier of a site, so it needs one.
    site = codes.find_site_code(statement.finding, question) or (codes.ANATOMICAL_STRUCTURE if laterality else None)
    yes_no = parse_yes_no(statement.answer or "")
    # Viewers and archives treat a Finding item as present, regardless of the other items.
    present_finding = finding if statement.is_positive else None
    common_arguments: dict[str, Any] = {
        "tracking_identifier": sr.TrackingIdentifier(derive_uid(statement.trail_id), statement.trail_id),
        "finding_sites": [sr.FindingSite(site, laterality)] if site else None,
        "algorithm_id": algorithm,
    }
    source = image.sop_class_uid, image.sop_instance_uid, None if image.frame is None else [image.frame]
    if statement.box:
        region = Region(statement.box, statement.side)
        group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
            referenced_region=_ImageRegion(region, image.is_tile, sr.SourceImageForRegion(*source)),
            geometric_purpose=codes.BOUNDED_BY,
            finding_type=present_finding or codes.REGION_OF_INTEREST,
            **common_arguments,
        )[0]
    else:
        images = [sr.SourceImageForMeasurementGroup(*source)]
        group = sr.MeasurementsAndQualitativeEvaluations(
            source_images=images, finding_type=present_finding, **common_arguments
        )[0]

    undetermined = None if is_answered else codes.UNDETERMINED
    group.ContentSequence.extend(
        build_evaluations(
            (codes.QUESTION, question),
            (codes.ASKED_ABOUT, finding),
            (codes.STATUS, codes.STATUSES[statement.status]),
            (codes.ANSWER, statement.answer),
            (codes.CODED_ANSWER, {"yes": codes.YES, "no": codes.NO}.get(yes_no or "", undetermined)),
            (codes.PRESENCE, codes.PRESENCES[statement.presence] if is_answered else None),
            (codes.REASON, statement.reason),
            (codes.CONFIDENCE, statement.confidence),
            (codes.REVIEW, statement.review),
            (codes.REVIEWER_COMMENT, statement.comment),
            (standard.DCM.Comment, statement.label),
        )
    )
    return group


def build_evaluations(*entries: tuple[Code, Code | str | None]) -> list[sr.ContentItem]:
    """Return a CODE or TEXT item for each entry with a value. DICOM forbids empty items."""
    return [
        sr.CodeContentItem(name, value, "CONTAINS")
        if isinstance(value, Code)
        else sr.TextContentItem(name, escape_invalid_characters(value), "CONTAINS")
        for name, value in entries
        if isinstance(value, Code) or (value and value.strip())
    ]


def find_children(parent: Dataset, name: Code) -> list[Dataset]:
    return [child for child in parent.ContentSequence if child.ConceptNameCodeSequence[0].CodeValue == name.value]


def read_text_values(parent: Dataset, name: Code) -> list[str]:
    return [child.TextValue for child in find_children(parent, name)]


def read_trail_id(group: Dataset) -> str:
    return read_text_values(group, standard.DCM.TrackingIdentifier)[0].partition(SIDE_SEPARATOR)[0]


def read_measurement_groups(groups: Iterable[Dataset], series_uids: Mapping[str, str]) -> list[Statement]:
    """Return one statement for each trail in `groups`. This is the inverse of `build_measurement_groups`."""
    statements: dict[str, Statement] = {}
    for group in groups:
        statement = read_statement(group, series_uids)
        if first := statements.get(statement.trail_id):
            side_boxes = {each.side: each.box for each in (first, statement) if each.side and each.box}
            main_box = PixelBox(*map(int, read_text_values(group, codes.MAIN_BOX)[0].split()))
            statement = replace(first, box=main_box, side="bilateral", side_boxes=side_boxes)
        statements[statement.trail_id] = statement
    return list(statements.values())


def _read_code_values(parent: Dataset, name: Code) -> list[str]:
    return [child.ConceptCodeSequence[0].CodeValue for child in find_children(parent, name)]


def _read_side(group: Dataset) -> Side | None:
    sites = [site for site in find_children(group, codes.FINDING_SITE) if "ContentSequence" in site]
    code_values = [value for site in sites for value in _read_code_values(site, codes.LATERALITY)]
    return next((side for side, code in codes.LATERALITIES.items() if code.value in code_values), None)


def _read_presence(group: Dataset) -> Presence | None:
    if code_values := _read_code_values(group, codes.PRESENCE):
        return next(presence for presence, code in codes.PRESENCES.items() if code.value in code_values)
    # A report of release 0.1.0 has no presence item.
    answers = read_text_values(group, codes.ANSWER)
    return infer_presence(read_text_values(group, codes.QUESTION)[0], answers[0]) if answers else None


def read_statement(group: Dataset, series_uids: Mapping[str, str]) -> Statement:
    """Decode a group written by `build_measurement_group`. `series_uids` is keyed by SOP Instance UID."""

    def read_first_text(name: Code) -> str | None:
        return next(iter(read_text_values(group, name)), None)

    box, parent = None, group
    for parent in find_children(group, standard.DCM.ImageRegion):
        x1, y1, _, _, x2, y2 = map(round, parent.GraphicData[:6])
        box = PixelBox(x1, y1, x2, y2)
    (image,) = (child.ReferencedSOPSequence[0] for child in parent.ContentSequence if child.ValueType == "IMAGE")
    asked_about = _read_code_values(group, codes.ASKED_ABOUT)
    return Statement(
        trail_id=read_trail_id(group),
        question=read_text_values(group, codes.QUESTION)[0],
        status=find_children(group, codes.STATUS)[0].ConceptCodeSequence[0].CodeValue,
        answer=read_first_text(codes.ANSWER),
        reason=read_first_text(codes.REASON),
        confidence=read_first_text(codes.CONFIDENCE),
        box=box,
        image=ImageReference(
            image.ReferencedSOPClassUID,
            image.ReferencedSOPInstanceUID,
            series_uids[image.ReferencedSOPInstanceUID],
            image.get("ReferencedFrameNumber"),
        ),
        finding=codes.find_finding_id(asked_about[0]) if asked_about else None,
        review=read_first_text(codes.REVIEW),
        presence=_read_presence(group),
        side=_read_side(group),
        comment=read_first_text(codes.REVIEWER_COMMENT),
    )
