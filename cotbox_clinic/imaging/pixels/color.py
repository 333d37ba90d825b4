"""Conversion of stored color values to 8-bit RGB. Window attributes are ignored for color images."""

import numpy as np
from PIL import Image

from cotbox_clinic.imaging.dicom.reader import DicomFile
from cotbox_clinic.imaging.errors import DicomReadError, UnsupportedFileError
from cotbox_clinic.imaging.pixels.frames import Frame
from cotbox_clinic.imaging.pixels.luts import map_pixels, read_lookup_table


def convert_true_color(frame: Frame) -> Image.Image:
    pixels = frame.pixels
    if frame.bits != 8:
        pixels = np.rint(pixels * np.float32(255 / (2**frame.bits - 1)))
    image = Image.fromarray(pixels.astype(np.uint8, copy=False))
    # The JPEG 2000 decoder inverts ICT and RCT. On other data they are stale labels from before decompression.
    if frame.photometric in ("RGB", "YBR_ICT", "YBR_RCT"):
        return image
    return image.convert("RGB", _build_ybr_matrix(is_partial_range="PARTIAL" in frame.photometric))


def _build_ybr_matrix(is_partial_range: bool) -> tuple[float, ...]:
    """Return the inverse of PS3.3 C.7.6.3.1.2, as three flattened rows of (Y, CB, CR, constant)."""
    matrix = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
    if is_partial_range:
        matrix *= (255 / 219, 255 / 224, 255 / 224)
    constants = -matrix @ (16 if is_partial_range else 0, 128, 128)
    return tuple(np.column_stack([matrix, constants]).ravel().tolist())


def apply_palette(file: DicomFile, frame: Frame) -> Image.Image:
    pixels = frame.pixels
    if pixels.itemsize > 2:
        raise UnsupportedFileError("a palette image of more than 16 bits is not supported")
    levels = np.arange(int(pixels.min()), int(pixels.max()) + 1)
    channels, max_entry = [], 0
    for name in ("Red", "Green", "Blue"):
        table = read_lookup_table(
            file.header, file.little_endian, pixels.dtype.kind == "i", f"{name}PaletteColorLookupTable"
        )
        if table is None:
            raise DicomReadError("it is a palette image without a palette")
        channels.append(table(levels))
        max_entry = max(max_entry, int(table.entries.max()))
    # The descriptor's bit depth is often wrong, so it is inferred from the entries.
    colors = np.stack(channels, axis=1) >> (8 if max_entry > 255 else 0)
    return Image.fromarray(map_pixels(colors.astype(np.uint8), int(levels[0]), pixels))
