"""Conversion of stored values to 8-bit gray levels (PS3.4 N.2.1): modality transform, VOI, then polarity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue
from pydicom import Dataset, uid

from cotbox_clinic.imaging.dicom.attributes import read_first_item, read_numbers, read_text, read_values
from cotbox_clinic.imaging.dicom.element_scanner import PIXEL_DATA
from cotbox_clinic.imaging.dicom.reader import DicomFile
from cotbox_clinic.imaging.errors import DicomReadError
from cotbox_clinic.imaging.pixels.description import PixelDescription
from cotbox_clinic.imaging.pixels.luts import LookupTable, map_pixels, read_lookup_table
from cotbox_clinic.imaging.windows import Window

RenderingSteps = dict[str, JsonValue]

# Their Modality LUT recovers X-ray intensity for measurements, and their window applies to stored values (PS3.3
# C.8.7.1.1.2).
CLASSES_WITHOUT_MODALITY_TRANSFORM = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)


@dataclass(frozen=True)
class Rescale:
    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        return stored.astype(np.float64) * self.slope + self.intercept


@dataclass(frozen=True)
class VoiWindow:
    """A window, its VOI LUT Function (PS3.3 C.11.2.1.2) and its origin. The field names are stored in trails."""

    center: float
    width: float
    function: str
    source: str

    def __call__(self, inputs: NDArray[Any]) -> NDArray[np.float64]:
        """Map `inputs` to [0, 1]."""
        offsets = inputs.astype(np.float64) - self.center
        if self.function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * offsets / self.width)
        if self.function == "LINEAR_EXACT":
            return np.clip(offsets / self.width + 0.5, 0, 1)
        if self.width == 1:
            return (offsets > -0.5).astype(np.float64)
        return np.clip((offsets + 0.5) / (self.width - 1) + 0.5, 0, 1)


@dataclass(frozen=True)
class GrayscaleTransform:
    modality: Rescale | LookupTable
    voi: VoiWindow | LookupTable | None
    """None selects a window from the frame's minimum to its maximum."""
    inverted: bool
    padding: tuple[float, float] | None = None
    """The inclusive range of stored values that are not part of the image (PS3.3 C.7.5.1.1.2)."""

    def __call__(self, pixels: NDArray[Any]) -> tuple[NDArray[np.uint8], RenderingSteps]:
        # An image has far more pixels than levels, so the levels are transformed and the pixels are looked up.
        use_lookup = pixels.itemsize <= 2
        levels = np.arange(int(pixels.min()), int(pixels.max()) + 1) if use_lookup else pixels
        modality_values = self.modality(levels)
        voi = self.voi or self._compute_range_window(pixels, modality_values)
        intensities = _apply_voi(voi, modality_values)
        gray_levels = np.rint(255 * (1 - intensities if self.inverted else intensities)).astype(np.uint8)
        steps: RenderingSteps = {
            "modality": _describe_step(self.modality),
            "voi": _describe_step(voi),
            "inverted": self.inverted,
        }
        return map_pixels(gray_levels, int(levels[0]), pixels) if use_lookup else gray_levels, steps

    def _compute_range_window(self, pixels: NDArray[Any], modality_values: NDArray[Any]) -> VoiWindow:
        """Return the window from the lowest to the highest modality value of `pixels`, without padding."""
        if self.padding:
            pixels = pixels[(pixels < self.padding[0]) | (pixels > self.padding[1])]
        if isinstance(self.modality, LookupTable):
            return _build_min_max_window(self.modality(np.unique(pixels)))
        return _build_min_max_window(self.modality(pixels) if self.padding else modality_values)

    def build_voi_lut(self, steps: Mapping[str, Any]) -> list[int] | None:
        """Return a LUT from the first lookup table's inputs to 16-bit gray levels, before inversion.

        Return None if neither step is a lookup table. `steps` is the record returned by `__call__`.
        """
        voi = self.voi or VoiWindow(**steps["voi"])
        if isinstance(self.modality, LookupTable):
            modality_values = self.modality.entries
        elif isinstance(voi, LookupTable):
            modality_values = np.arange(voi.first, voi.first + len(voi.entries))
        else:
            return None
        return [round(intensity * 65535) for intensity in _apply_voi(voi, modality_values).tolist()]


def _apply_voi(voi: VoiWindow | LookupTable, modality_values: NDArray[Any]) -> NDArray[np.float64]:
    """Map `modality_values` to [0, 1]."""
    return (
        voi(modality_values) / (2**voi.bits - 1)
        if isinstance(voi, LookupTable)
        else np.nan_to_num(voi(modality_values))
    )


def read_grayscale_transform(
    file: DicomFile, description: PixelDescription, frame_number: int, window: Window | None
) -> GrayscaleTransform:
    """Return the transform of the 1-based `frame_number`. `window` overrides the file's VOI; a named one only on CT."""
    groups = file.read_frame_groups(frame_number)
    modality = _read_modality_transform(file, groups["PixelValueTransformationSequence"], description.signed)
    is_fractional = description.span.tag != PIXEL_DATA or (
        isinstance(modality, Rescale) and not modality.slope.is_integer()
    )
    voi: VoiWindow | LookupTable | None
    if window and (window.name is None or read_text(file.header, "Modality") == "CT"):
        voi = VoiWindow(window.center, window.width, "LINEAR", window.name or "user")
    else:
        half_range = 2 ** (description.bits_stored - 1)
        extremes = modality(np.array([-half_range, half_range - 1] if description.signed else [0, 2 * half_range - 1]))
        source = groups["FrameVOILUTSequence"]
        lut = read_first_item(source, "VOILUTSequence")
        voi = _read_window(source) or read_lookup_table(lut, file.little_endian, signed_input=extremes.min() < 0)
    # LINEAR is defined for integers: it is a threshold at width 1, and undefined below 1.
    if isinstance(voi, VoiWindow) and voi.function == "LINEAR" and (voi.width < 1 or (is_fractional and voi.width < 2)):
        voi = replace(voi, function="LINEAR_EXACT")
    # Presentation LUT Shape alone determines the polarity: INVERSE on a MONOCHROME1 image is one inversion.
    shapes = {"INVERSE": True, "IDENTITY": False}
    inverted = shapes.get(
        read_text(file.header, "PresentationLUTShape").upper(), description.photometric == "MONOCHROME1"
    )
    return GrayscaleTransform(modality, voi, inverted, None if voi else _read_padding(file, description))


def _read_padding(file: DicomFile, description: PixelDescription) -> tuple[float, float] | None:
    prefix = (
        "" if description.span.tag == PIXEL_DATA else "Float" if description.bits_allocated == 32 else "DoubleFloat"
    )
    keywords = f"{prefix}PixelPaddingValue", f"{prefix}PixelPaddingRangeLimit"
    # A float limit may be infinite. NaN is never part of the range, so it needs no exclusion.
    limits = [
        value
        for keyword in keywords
        for value in read_values(file.header, keyword)[:1]
        if isinstance(value, int | float) and not math.isnan(value)
    ]
    if not limits:
        return None
    if not prefix:
        limits = [_convert_to_stored_value(int(limit), description) for limit in limits]
    return min(limits), max(limits)


def _convert_to_stored_value(value: int, description: PixelDescription) -> int:
    """Reinterpret `value` by Pixel Representation, since files encode US where SS is required, and the reverse."""
    if not description.signed:
        return value % (1 << 16)
    for bit_count in (description.bits_stored, 16):
        if 1 << (bit_count - 1) <= value < 1 << bit_count and bit_count >= description.bits_stored:
            return value - (1 << bit_count)
    return value


def _read_modality_transform(file: DicomFile, source: Dataset, signed: bool) -> Rescale | LookupTable:
    if read_text(file.header, "SOPClassUID") in CLASSES_WITHOUT_MODALITY_TRANSFORM:
        return Rescale()
    if table := read_lookup_table(read_first_item(source, "ModalityLUTSequence"), file.little_endian, signed):
        return table
    slope, intercept = read_numbers(source, "RescaleSlope"), read_numbers(source, "RescaleIntercept")
    if (not slope and read_text(source, "RescaleSlope")) or (not intercept and read_text(source, "RescaleIntercept")):
        raise DicomReadError("Rescale Slope or Rescale Intercept is not a number")
    return Rescale(slope[0] if slope and slope[0] else 1.0, intercept[0] if intercept else 0.0)


def _read_window(source: Dataset) -> VoiWindow | None:
    for center, width in zip(read_numbers(source, "WindowCenter"), read_numbers(source, "WindowWidth"), strict=False):
        if width > 0:
            function = read_text(source, "VOILUTFunction").upper()
            return VoiWindow(center, width, function if function in ("SIGMOID", "LINEAR_EXACT") else "LINEAR", "file")
    return None


def _build_min_max_window(modality_values: NDArray[Any]) -> VoiWindow:
    finite = modality_values[np.isfinite(modality_values)]
    minimum, maximum = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    width = maximum - minimum or 1.0
    return VoiWindow(minimum + width / 2, width, "LINEAR_EXACT", "range")


def _describe_step(step: Rescale | VoiWindow | LookupTable) -> RenderingSteps:
    if isinstance(step, LookupTable):
        return {"lut": 1, "entries": len(step.entries), "first": step.first, "bits": step.bits}
    return dict(vars(step))
