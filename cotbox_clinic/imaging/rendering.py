"""Rendering a frame to an 8-bit image, at full size or resized as the model's input."""

import hashlib
import math
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from pydicom import Dataset

from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.errors import UsageError
from cotbox_clinic.imaging.dicom.reader import DicomFile, open_dicom_file
from cotbox_clinic.imaging.geometry import read_pixel_aspect
from cotbox_clinic.imaging.metadata import read_image_metadata, read_scanner_name
from cotbox_clinic.imaging.pixels.color import apply_palette, convert_true_color
from cotbox_clinic.imaging.pixels.description import PixelDescription, read_pixel_description
from cotbox_clinic.imaging.pixels.frames import Frame, read_frame
from cotbox_clinic.imaging.pixels.grayscale import GrayscaleTransform, RenderingSteps, read_grayscale_transform
from cotbox_clinic.imaging.windows import Window

MAX_VIEW_SIDE = 1024
MIN_REDUCED_SIDE = 768

# Shared by the process: the garbage collector may close an abandoned generator at any time, and joining a thread then
# could deadlock.
_HASH_EXECUTOR = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class RenderedFrame:
    """`image` is neither cropped nor rotated, so its normalized coordinates equal those of the stored pixels."""

    image: Image.Image
    header: Dataset
    frame: int
    frames: int
    columns: int
    rows: int
    pixel_sha256: str
    """The hash of the stored frame, which is the codestream if it is compressed."""
    steps: RenderingSteps
    kind: ImageMetadata
    scanner: str


def render_full_size(path: Path, frame: int = 1, window: Window | None = None) -> Image.Image:
    """Return the 1-based `frame` in mode L or RGB, with one pixel per stored pixel."""
    with open_dicom_file(path) as file:
        decoded, grayscale = _decode_frame(file, read_pixel_description(file), frame, window, min_side=None)
        return _convert_to_image(file, decoded, grayscale)[0]


def render_frame(path: Path, frame: int = 1, window: Window | None = None) -> RenderedFrame:
    (view,) = render_frames(path, [frame], window)
    return view


def render_frames(
    path: Path, frames: Iterable[int], window: Window | None = None
) -> Generator[RenderedFrame, None, None]:
    """Yield each of the 1-based `frames`, parsing the header only once.

    Raises:
        UnreadableFileError: The file or a frame cannot be decoded.
        UsageError: A frame number is out of range.
    """
    with open_dicom_file(path) as file:
        description = read_pixel_description(file)
        for frame in frames:
            yield _build_rendered_frame(file, description, frame, window)


def _build_rendered_frame(
    file: DicomFile, description: PixelDescription, frame: int, window: Window | None
) -> RenderedFrame:
    decoded, grayscale = _decode_frame(file, description, frame, window, MIN_REDUCED_SIDE)
    hash_future = _HASH_EXECUTOR.submit(
        hashlib.sha256, decoded.stored
    )  # Hashing takes as long as rendering, and releases the GIL.
    image, steps = _convert_to_image(file, decoded, grayscale)
    groups = file.read_frame_groups(frame)
    aspect = read_pixel_aspect(groups)
    resized = _resize_image(image, description.columns, description.rows * aspect)
    return RenderedFrame(
        image=resized.convert("RGB"),
        header=file.header,
        frame=frame,
        frames=description.frame_count,
        columns=description.columns,
        rows=description.rows,
        steps=steps | {"decoded_size": list(image.size), "pixel_aspect": aspect, "view_size": list(resized.size)},
        kind=read_image_metadata(file.header, groups),
        scanner=read_scanner_name(file.header),
        pixel_sha256=hash_future.result().hexdigest(),
    )


def _decode_frame(
    file: DicomFile, description: PixelDescription, frame_number: int, window: Window | None, min_side: int | None
) -> tuple[Frame, GrayscaleTransform | None]:
    if not 1 <= frame_number <= description.frame_count:
        raise UsageError(f"there is no frame {frame_number}: the file has {description.frame_count}, counted from 1")
    grayscale = (
        read_grayscale_transform(file, description, frame_number, window)
        if description.photometric.startswith("MONOCHROME")
        else None
    )
    # Reduction narrows the value range, so a frame with a minimum-maximum window is decoded at full resolution.
    return read_frame(file, description, frame_number, min_side if grayscale and grayscale.voi else None), grayscale


def _convert_to_image(
    file: DicomFile, frame: Frame, grayscale: GrayscaleTransform | None
) -> tuple[Image.Image, RenderingSteps]:
    steps: RenderingSteps = {"transfer_syntax": str(file.syntax), "photometric": frame.photometric, "bits": frame.bits}
    if grayscale:
        gray_levels, grayscale_steps = grayscale(frame.pixels)
        return Image.fromarray(gray_levels), steps | grayscale_steps
    return convert_true_color(frame) if frame.pixels.ndim == 3 else apply_palette(file, frame), steps


def _resize_image(image: Image.Image, width: float, height: float) -> Image.Image:
    """Resize to the aspect ratio `width`:`height` by stretching the coarser axis, within MAX_VIEW_SIDE."""
    factor = math.ceil(max(image.size) / MAX_VIEW_SIDE)
    if (width, height) == image.size and max(image.size) >= factor * MIN_REDUCED_SIDE:
        return image.reduce(factor)  # Four times as fast as resampling, with an edge error under one pixel.
    scale = min(max(image.width / width, image.height / height), MAX_VIEW_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return image.resize(size, Image.Resampling.HAMMING, reducing_gap=1.0)
