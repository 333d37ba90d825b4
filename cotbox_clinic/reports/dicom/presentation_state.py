"""The boxes of one frame as a Presentation State, for viewers that do not draw Structured Reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from highdicom.color import CIELabColor
from PIL import ImageCms, ImageColor
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from cotbox_clinic.imaging.dicom.attributes import read_text
from cotbox_clinic.reports.dicom.sop_common import build_item, create_instance
from cotbox_clinic.reports.dicom.uids import derive_uid
from cotbox_clinic.reports.overlay import AMBER, BLUE, WHITE, get_box_color
from cotbox_clinic.reports.statement import MODEL_NOTICE, Region, Statement

LAYER_NAMES = {WHITE: "AI", BLUE: "AI_EXAMINED", AMBER: "AI_FINDING"}  # in drawing order


@dataclass(frozen=True)
class DisplaySettings:
    """The rendering of the frame for the model. A viewer applies it in place of the image's own window."""

    steps: Mapping[str, Any]  # as in the trail
    table: Sequence[int] | None  # The result of `GrayscaleTransform.build_voi_lut`.


def build_presentation_state(
    source: Dataset, report_uid: str, number: int, display: DisplaySettings, statements: Sequence[Statement]
) -> Dataset:
    is_grayscale = "voi" in display.steps
    sop_class = (
        uid.GrayscaleSoftcopyPresentationStateStorage if is_grayscale else uid.ColorSoftcopyPresentationStateStorage
    )
    instance_uid = derive_uid(report_uid, "presentation state", str(number))
    state = create_instance(source, sop_class, "PR", instance_uid, "AI boxes, not for diagnosis")
    image = statements[0].image
    state.Laterality = state.ContentCreatorName = None
    state.ContentLabel = "AI_BOXES"
    state.ContentDescription = MODEL_NOTICE
    state.PresentationCreationDate, state.PresentationCreationTime = state.SeriesDate, state.SeriesTime
    state.ReferencedSeriesSequence = [
        build_item(SeriesInstanceUID=image.series_instance_uid, ReferencedImageSequence=[image.to_item()])
    ]
    aspect = Fraction(display.steps["pixel_aspect"]).limit_denominator(10_000)
    area = build_item(
        DisplayedAreaTopLeftHandCorner=[1, 1],
        DisplayedAreaBottomRightHandCorner=[source.Columns, source.Rows],
        PresentationSizeMode="SCALE TO FIT",
        PresentationPixelAspectRatio=[aspect.numerator, aspect.denominator],
    )
    if image.is_tile:
        area.PixelOriginInterpretation = "FRAME"
    state.DisplayedAreaSelectionSequence = [area]
    state.GraphicAnnotationSequence = _build_annotations(statements)
    used_layers = {annotation.GraphicLayer for annotation in state.GraphicAnnotationSequence}
    state.GraphicLayerSequence = [
        build_item(
            GraphicLayer=name,
            GraphicLayerOrder=order,
            GraphicLayerRecommendedDisplayCIELabValue=list(CIELabColor.from_rgb(*ImageColor.getrgb(color)).value),
        )
        for order, (color, name) in enumerate(LAYER_NAMES.items(), 1)
        if name in used_layers
    ]
    if is_grayscale:
        _add_grayscale_modules(state, display, "HU" if read_text(source, "Modality") == "CT" else "US")
    else:
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        # DICOM requires the profile class "input device".
        state.ICCProfile = profile[:12] + b"scnr" + profile[16:]
    return state


def _build_annotations(statements: Sequence[Statement]) -> list[Dataset]:
    """Return the notice, then a label and a polyline for each region, on the layer of its color.

    Labels are stacked at the top, each with a line to its box, since boxes often overlap.
    """
    entries = [(statement, region) for statement in statements for region in statement.regions]
    row_height = min(0.05, 1 / (len(entries) + 1))

    def build_annotation(row: int, text: str, color: str, region: Region | None) -> Dataset:
        label = build_item(
            UnformattedTextValue=text,
            BoundingBoxAnnotationUnits="DISPLAY",
            BoundingBoxTopLeftHandCorner=[0.0, row * row_height],
            BoundingBoxBottomRightHandCorner=[1.0, (row + 1) * row_height],
            BoundingBoxTextHorizontalJustification="LEFT",
        )
        images = [statements[0].image.to_item()]
        annotation = build_item(
            ReferencedImageSequence=images, GraphicLayer=LAYER_NAMES[color], TextObjectSequence=[label]
        )
        if region:
            label.AnchorPointAnnotationUnits, label.AnchorPointVisibility = "PIXEL", "Y"
            label.AnchorPoint = list(region.outline[0])
            annotation.GraphicObjectSequence = [_build_polyline(region)]
        return annotation

    return [
        build_annotation(0, MODEL_NOTICE, WHITE, None),
        *(
            build_annotation(row, statement.label, get_box_color(statement), region)
            for row, (statement, region) in enumerate(entries, 1)
        ),
    ]


def _build_polyline(region: Region) -> Dataset:
    return build_item(
        GraphicAnnotationUnits="PIXEL",
        GraphicDimensions=2,
        NumberOfGraphicPoints=len(region.outline),
        GraphicData=[value for point in region.outline for value in point],
        GraphicType="POLYLINE",
        GraphicFilled="N",
    )


def _add_grayscale_modules(state: Dataset, display: DisplaySettings, rescale_type: str) -> None:
    modality, voi = display.steps["modality"], display.steps["voi"]
    # A Modality LUT must use the full range of 8 or 16 bits, and few do, so it is composed into the VOI LUT.
    has_modality_lut = "lut" in modality
    state.RescaleSlope = _to_decimal_string(1 if has_modality_lut else modality["slope"])
    state.RescaleIntercept = _to_decimal_string(0 if has_modality_lut else modality["intercept"])
    state.RescaleType = "US" if has_modality_lut else rescale_type
    if display.table is not None:
        window = build_item(
            VOILUTSequence=[_build_lut_item(display.table, (modality if has_modality_lut else voi)["first"])]
        )
    else:
        # Few viewers support LINEAR_EXACT. It equals LINEAR with center + 0.5 and width + 1.
        is_exact = voi["function"] == "LINEAR_EXACT"
        window = build_item(
            WindowCenter=_to_decimal_string(voi["center"] + is_exact / 2),
            WindowWidth=_to_decimal_string(voi["width"] + is_exact),
        )
        if voi["function"] == "SIGMOID":
            window.VOILUTFunction = "SIGMOID"
    state.SoftcopyVOILUTSequence = [window]
    state.PresentationLUTShape = "INVERSE" if display.steps["inverted"] else "IDENTITY"


def _build_lut_item(entries: Sequence[int], first_input: int) -> Dataset:
    table = Dataset()
    table.add_new("LUTDescriptor", "SS" if first_input < 0 else "US", [len(entries) % 65536, first_input, 16])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return table


def _to_decimal_string(value: float) -> str:
    return format_number_as_ds(float(value))
