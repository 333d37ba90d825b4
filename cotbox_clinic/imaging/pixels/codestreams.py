"""Decoding one compressed frame, with checks for truncation and for agreement with the DICOM header."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import uid

from cotbox_clinic.imaging.errors import DicomReadError, UnsupportedFileError
from cotbox_clinic.imaging.pixels.decoder_client import get_shared_decoder
from cotbox_clinic.imaging.pixels.description import PixelDescription

START_OF_IMAGE, END_OF_IMAGE, START_OF_J2K = b"\xff\xd8", b"\xff\xd9", b"\xff\x4f\xff\x51"
STARTS_OF_JPEG_XL = b"\xff\x0a", b"\0\0\0\x0cJXL "
START_OF_SCAN, JFIF, ADOBE, JPEG_LS, LOSSLESS, PROGRESSIVE = 0xDA, 0xE0, 0xEE, 0xF7, 0xC3, (0xC2, 0xCA)
FRAME_MARKERS = (0xC0, 0xC1, 0xC9, *PROGRESSIVE, LOSSLESS, JPEG_LS)
CODING_STYLE, START_OF_TILE = 0x52, 0x90
TRUNCATED_MESSAGE = "the compressed frame is truncated"
FILLER_BYTES = b"\x5a\x3c" * 64


class DecodedFrame(NamedTuple):
    pixels: NDArray[Any]
    photometric: str
    bits: int


def decode_frame(data: bytes, syntax: str, description: PixelDescription, min_side: int | None) -> DecodedFrame:
    """Decode `data`. A JPEG-family codec is detected from the codestream, because `syntax` may be wrong."""
    if syntax == uid.RLELossless:
        return _decode_run_length(data, description)
    if data.startswith(START_OF_IMAGE):
        return _decode_jpeg(data, description)
    if data.startswith(STARTS_OF_JPEG_XL):
        return _decode_jpeg_xl(data, description)
    if (start := data.find(START_OF_J2K)) >= 0:  # Skips a JP2 wrapper, which is invalid but occurs.
        return _decode_jpeg_2000(data[start:], description, min_side)
    raise DicomReadError("the compressed frame is damaged: it has no JPEG header")


def _read_marker_segments(data: bytes, last_marker: int) -> tuple[dict[int, bytes], int]:
    """Return the first segment of each marker up to `last_marker`, and the offset after that segment."""
    segments: dict[int, bytes] = {}
    offset = 2
    while last_marker not in segments:
        offset = data.find(b"\xff", offset)
        if not 0 <= offset <= len(data) - 4:
            raise DicomReadError(TRUNCATED_MESSAGE)
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker == 0xFF:
            offset += 1
            continue
        segments.setdefault(marker, data[offset + 4 : offset + 2 + length])
        offset += 2 + length
    return segments, offset


def _check_shape(description: PixelDescription, columns: int, rows: int, sample_count: int) -> None:
    if (columns, rows, sample_count) != (description.columns, description.rows, description.sample_count):
        raise DicomReadError(
            f"the compressed frame is {columns} x {rows} x {sample_count} "
            f"where the header says {description.columns} x {description.rows} x {description.sample_count}"
        )


def _decode_run_length(data: bytes, description: PixelDescription) -> DecodedFrame:
    planes = get_shared_decoder().run_codec("decode_run_length", data, description.rows * description.columns)
    if description.bits_allocated % 8 or len(planes) != description.sample_count * description.bits_allocated // 8:
        raise DicomReadError(f"the compressed frame has {len(planes)} segments, which does not fit the header")
    sample_bytes = description.bits_allocated // 8
    # (samples x bytes, pixels) -> (pixels, samples x bytes), each sample's high byte first
    pixels = np.ascontiguousarray(planes.T).view(f">u{sample_bytes}").astype(f"u{sample_bytes}", copy=False)
    shape = (description.rows, description.columns, 3)[: 2 if description.sample_count == 1 else 3]
    return DecodedFrame(pixels.reshape(shape), description.photometric, description.bits_stored)


def _decode_jpeg(data: bytes, description: PixelDescription) -> DecodedFrame:
    segments, scan_offset = _read_marker_segments(data, START_OF_SCAN)
    process = next((marker for marker in FRAME_MARKERS if marker in segments), None)
    if process is None:
        raise DicomReadError(
            "the compressed frame is damaged, or uses a hierarchical JPEG process, which is not supported"
        )
    precision, rows, columns, sample_count = struct.unpack_from(">BHHB", segments[process])
    _check_shape(description, columns, rows, sample_count)
    end = data.rfind(END_OF_IMAGE, scan_offset)
    if end < 0:
        raise DicomReadError(TRUNCATED_MESSAGE)
    data = data[: end + 2]
    if process == JPEG_LS:
        return DecodedFrame(
            get_shared_decoder().run_codec("decode_jpeg_ls", data),
            description.photometric,
            min(precision, description.bits_stored),
        )

    pixels = get_shared_decoder().run_codec("decode_jpeg", data, sample_count)
    # If the scan data ends before the end marker, libjpeg silently fills the rest with mid-gray. Inserting bytes before
    # that marker changes the decoded pixels only if the frame is truncated.
    may_be_truncated = process in PROGRESSIVE or np.any(pixels[-1, -1] == 1 << (precision - 1))
    if may_be_truncated:
        extended = data[:end].rstrip(b"\xff") + FILLER_BYTES + END_OF_IMAGE  # A marker may have fill bytes before it.
        if not np.array_equal(pixels, get_shared_decoder().run_codec("decode_jpeg", extended, sample_count)):
            raise DicomReadError(TRUNCATED_MESSAGE)
    if process == LOSSLESS:
        return DecodedFrame(pixels, description.photometric, description.bits_stored)
    if sample_count == 3:
        return DecodedFrame(pixels, _detect_lossy_color_space(segments, process, description.photometric), precision)
    # Lossy values can exceed Bits Stored, and masking would wrap the brightest ones to black.
    return DecodedFrame(pixels, description.photometric, description.bits_stored if description.signed else precision)


def _detect_lossy_color_space(segments: dict[int, bytes], process: int, declared: str) -> str:
    """Prefer the codestream's color space to `declared`, which often describes the pixels before compression."""
    components = segments[process][6:]
    component_ids, sampling = components[0::3], components[1::3]
    adobe = segments.get(ADOBE, b"")
    adobe_transform = adobe[11] if adobe.startswith(b"Adobe") and len(adobe) > 11 else None
    if component_ids.upper() == b"RGB":
        return "RGB"
    if segments.get(JFIF, b"").startswith(b"JFIF") or adobe_transform or len(set(sampling)) > 1:
        return "YBR_FULL"
    return "RGB" if adobe_transform == 0 or declared == "RGB" else "YBR_FULL"


def _decode_jpeg_xl(data: bytes, description: PixelDescription) -> DecodedFrame:
    pixels = get_shared_decoder().run_codec("decode_jpeg_xl", data)
    _check_shape(description, pixels.shape[1], pixels.shape[0], pixels[0, 0].size)
    if pixels.dtype.kind != "u":
        raise UnsupportedFileError("JPEG XL is supported only with whole numbers of 2 to 16 bits")
    return DecodedFrame(
        pixels, "RGB" if description.sample_count == 3 else description.photometric, description.bits_stored
    )


def _decode_jpeg_2000(data: bytes, description: PixelDescription, min_side: int | None) -> DecodedFrame:
    segments, _ = _read_marker_segments(data, START_OF_TILE)
    size_segment, coding_style = segments[0x51], segments[CODING_STYLE]
    right, bottom, left, top = struct.unpack_from(">4L", size_segment, 2)
    sample_count, depth = struct.unpack_from(">HB", size_segment, 34)
    _check_shape(description, right - left, bottom - top, sample_count)
    if END_OF_IMAGE not in data[-256:]:
        raise DicomReadError(TRUNCATED_MESSAGE)
    precision, signed = (depth & 0x7F) + 1, depth > 0x7F
    color_transform, level_count = coding_style[4], coding_style[5]

    # Reduced resolution levels are averages, which are invalid if the sign bit was coded as a value bit.
    if min_side and sample_count == 1 and 8 <= precision <= 16 and signed == description.signed and not (left or top):
        reduction_level = max(
            (level for level in range(level_count + 1) if _can_reduce(description, level, min_side)), default=0
        )
        if reduction_level:
            pixels = get_shared_decoder().run_codec(
                "decode_reduced_jpeg_2000", data, reduction_level, precision, signed
            )
            return DecodedFrame(pixels, description.photometric, precision)
    to_rgb = sample_count == 3 and (color_transform or description.photometric in ("YBR_ICT", "YBR_RCT"))
    return DecodedFrame(
        get_shared_decoder().run_codec("decode_jpeg_2000", data),
        "RGB" if to_rgb else description.photometric,
        precision,
    )


def _can_reduce(description: PixelDescription, reduction_level: int, min_side: int) -> bool:
    # Pillow rounds the reduced size to nearest and OpenJPEG rounds up. Decoding fails unless the two agree.
    sides, factor = (description.rows, description.columns), 1 << reduction_level
    return max(sides) >= min_side * factor and all(2 * (-side % factor) <= factor for side in sides)
