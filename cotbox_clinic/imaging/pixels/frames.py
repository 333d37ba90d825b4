"""Reading the stored values of one frame, without reading the other frames."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels.decoders.base import get_decoder

from cotbox_clinic.imaging.dicom.element_scanner import PIXEL_DATA, PIXEL_KEYWORDS
from cotbox_clinic.imaging.dicom.reader import DicomFile
from cotbox_clinic.imaging.errors import DicomReadError, UnsupportedFileError
from cotbox_clinic.imaging.pixels.codestreams import DecodedFrame, decode_frame
from cotbox_clinic.imaging.pixels.description import PixelDescription


@dataclass(frozen=True)
class Frame:
    pixels: NDArray[Any]
    """(rows, columns) or (rows, columns, 3), masked and signed. Smaller than stored if a reduction was allowed."""
    photometric: str
    bits: int
    stored: bytes | memoryview
    """The codestream, or the uncompressed pixel cells in native byte order."""


def read_frame(file: DicomFile, description: PixelDescription, frame_number: int, min_side: int | None = None) -> Frame:
    """Decode the 1-based `frame_number`.

    If `min_side` is set, JPEG 2000 may be decoded at a reduced resolution whose longer side is at least `min_side`.
    """
    file.stream.seek(description.span.start)
    stored: bytes | memoryview
    if description.is_compressed:
        stored = _read_codestream(file, description, frame_number)
        decoded = decode_frame(stored, file.syntax, description, min_side)
        unused_low_bits = 0
    else:
        read_cells = _read_packed_twelve_bits if description.bits_allocated == 12 else _read_uncompressed
        decoded = DecodedFrame(
            read_cells(file, description, frame_number), description.photometric, description.bits_stored
        )
        stored = decoded.pixels.data
        unused_low_bits = description.high_bit + 1 - description.bits_stored
    pixels = decoded.pixels
    if description.span.tag == PIXEL_DATA:
        pixels = _extract_stored_values(
            pixels, decoded.bits, unused_low_bits, description.signed and description.sample_count == 1
        )
    return Frame(pixels, decoded.photometric, decoded.bits, stored)


def _read_codestream(file: DicomFile, description: PixelDescription, frame_number: int) -> bytes:
    fragments = (description.span.items or [])[1:]
    if len(fragments) == description.frame_count:
        # With one fragment per frame the offset table, which may be wrong, is not needed.
        start, end = [*fragments, description.span.start + description.span.length][frame_number - 1 : frame_number + 1]
        file.stream.seek(start + 8)
        return file.stream.read(end - start - 8)
    try:
        return get_frame(file.stream, frame_number - 1, number_of_frames=description.frame_count)
    except ValueError as error:
        raise DicomReadError(f"the pixel data is truncated or damaged: frame {frame_number} is not in it") from error


def _read_uncompressed(file: DicomFile, description: PixelDescription, frame_number: int) -> NDArray[Any]:
    decoder = get_decoder(uid.ExplicitVRLittleEndian if file.little_endian else uid.ExplicitVRBigEndian)
    options: dict[str, Any] = {
        "pixel_keyword": PIXEL_KEYWORDS[description.span.tag],
        "pixel_vr": description.span.vr or "OW",
        "rows": description.rows,
        "columns": description.columns,
        "number_of_frames": description.frame_count,
        "samples_per_pixel": description.sample_count,
        "planar_configuration": int(description.planar and not description.is_chroma_subsampled),
        "photometric_interpretation": (
            "YBR_FULL_422"
            if description.is_chroma_subsampled
            else "RGB"
            if description.sample_count == 3
            else "MONOCHROME2"
        ),
        "bits_allocated": description.bits_allocated,
        "bits_stored": description.bits_allocated,
        "pixel_representation": 0,
        "view_only": description.bits_allocated > 8 and not description.is_chroma_subsampled,
    }
    try:
        pixels, _ = decoder.as_array(file.stream, index=frame_number - 1, raw=True, **options)
    except ValueError as error:
        raise DicomReadError("the pixel data is truncated") from error
    return np.ascontiguousarray(pixels, dtype=pixels.dtype.newbyteorder("="))


def _read_packed_twelve_bits(file: DicomFile, description: PixelDescription, frame_number: int) -> NDArray[Any]:
    """ACR-NEMA packs four values into three words, low bits first."""
    pixel_count = description.rows * description.columns
    if description.sample_count > 1 or pixel_count % 4:
        raise UnsupportedFileError("12 bits allocated are supported only for grey images of whole words")
    file.stream.seek(description.span.start + (frame_number - 1) * pixel_count * 3 // 2)
    words = np.frombuffer(file.stream.read(pixel_count * 3 // 2), "<u2" if file.little_endian else ">u2")
    a, b, c = words.astype(np.uint16).reshape(-1, 3).T
    unpacked = np.stack([a, a >> 12 | b << 4, b >> 8 | c << 8, c >> 4], axis=1) & 0xFFF
    return unpacked.reshape(description.rows, description.columns)


def _extract_stored_values(cells: NDArray[Any], bits: int, unused_low_bits: int, signed: bool) -> NDArray[Any]:
    """Mask the bits outside Bits Stored, which may contain overlays, and extend the sign."""
    if bits > 8 * cells.itemsize:
        cells = cells.astype(np.uint32 if bits > 16 else np.uint16)
    cells = cells.view(f"{'i' if signed else 'u'}{cells.itemsize}")
    unused_bits = 8 * cells.itemsize - bits
    if unused_bits:
        cells = cells << (unused_bits - unused_low_bits)
        cells >>= unused_bits
    return cells
