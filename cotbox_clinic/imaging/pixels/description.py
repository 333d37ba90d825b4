"""The Image Pixel attributes of a file, validated against the limits and the length of the pixel data."""

from dataclasses import dataclass

from pydicom import uid

from cotbox_clinic.imaging import limits
from cotbox_clinic.imaging.dicom.attributes import read_integer, read_text
from cotbox_clinic.imaging.dicom.element_scanner import PIXEL_DATA, ElementSpan
from cotbox_clinic.imaging.dicom.reader import DicomFile
from cotbox_clinic.imaging.errors import DicomReadError, NotAnImageError, UnsupportedFileError

SAMPLES_PER_PIXEL = {
    **dict.fromkeys(["MONOCHROME1", "MONOCHROME2", "PALETTE COLOR"], 1),
    **dict.fromkeys(["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_422", "YBR_ICT", "YBR_RCT", "XYB"], 3),
}
NON_IMAGE_MODALITIES = {"SEG": "segmentation", "RTDOSE": "dose grid"}
JPEG_FAMILY = tuple(
    f"1.2.840.10008.1.2.4.{n}" for n in (*range(50, 67), 70, 80, 81, *range(90, 94), 110, 111, 112, 201, 202, 203)
)
MAX_PADDING_BYTES = 256


@dataclass(frozen=True)
class PixelDescription:
    span: ElementSpan
    rows: int
    columns: int
    frame_count: int
    photometric: str
    bits_allocated: int
    bits_stored: int
    high_bit: int
    signed: bool
    planar: bool

    @property
    def sample_count(self) -> int:
        return SAMPLES_PER_PIXEL[self.photometric]

    @property
    def is_compressed(self) -> bool:
        return self.span.items is not None

    @property
    def is_chroma_subsampled(self) -> bool:
        """Whether uncompressed pixel pairs share their chroma. The 422 label may be stale after decompression."""
        full_size = self.rows * self.columns * self.frame_count * 3 * self.bits_allocated // 8
        return self.photometric.endswith("422") and not self.is_compressed and self.span.length < full_size

    @property
    def frame_bits(self) -> int:
        return self.rows * self.columns * (2 if self.is_chroma_subsampled else self.sample_count) * self.bits_allocated


def read_pixel_description(file: DicomFile) -> PixelDescription:
    """Raises DicomReadError if `file` is not an image, is inconsistent or truncated, or exceeds a limit."""
    header = file.header
    span = _get_pixel_span(file)
    sample_count = read_integer(header, "SamplesPerPixel", 1)
    bits_allocated = read_integer(header, "BitsAllocated")
    bits_stored = min(read_integer(header, "BitsStored") or bits_allocated, bits_allocated)
    high_bit = read_integer(header, "HighBit")
    description = PixelDescription(
        span=span,
        rows=read_integer(header, "Rows"),
        columns=read_integer(header, "Columns"),
        frame_count=read_integer(header, "NumberOfFrames") or 1,
        photometric=read_text(header, "PhotometricInterpretation").upper()
        or ("RGB" if sample_count == 3 else "MONOCHROME2"),
        bits_allocated=bits_allocated,
        bits_stored=bits_stored,
        high_bit=high_bit if bits_stored <= high_bit < bits_allocated else bits_stored - 1,
        signed=read_integer(header, "PixelRepresentation") == 1,
        planar=read_integer(header, "PlanarConfiguration") == 1,
    )
    if min(description.rows, description.columns, description.frame_count, bits_allocated) < 1:
        raise DicomReadError("Rows, Columns, Bits Allocated or Number of Frames is missing or invalid")
    if description.rows * description.columns > limits.MAX_FRAME_PIXELS:
        raise UnsupportedFileError(
            f"{description.columns} x {description.rows} pixels are over the limit of {limits.MAX_FRAME_PIXELS:,}"
        )
    if description.frame_count > limits.MAX_FRAME_COUNT and not is_tiled(file):
        raise UnsupportedFileError(
            f"{description.frame_count:,} frames are over the limit of {limits.MAX_FRAME_COUNT:,}"
        )
    _check_syntax(file, description)
    if SAMPLES_PER_PIXEL.get(description.photometric) != sample_count:
        raise UnsupportedFileError(
            f"{description.photometric[:16]} with {sample_count} samples per pixel is not supported"
        )
    if bits_allocated not in (1, 8, 12, 16, 32, 64):
        raise UnsupportedFileError(f"{bits_allocated} bits allocated are not supported")
    _check_length(file, description)
    return description


def is_tiled(file: DicomFile) -> bool:
    slide = read_text(file.header, "SOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage
    return (slide or "TotalPixelMatrixRows" in file.header) and read_integer(file.header, "NumberOfFrames") > 1


def _get_pixel_span(file: DicomFile) -> ElementSpan:
    sop_class = uid.UID(
        read_text(file.header, "SOPClassUID") or read_text(file.header.file_meta, "MediaStorageSOPClassUID")
    )
    name = sop_class.name.removesuffix(" Storage") if sop_class.keyword else ""
    modality = (
        "SEG" if "Segmentation" in name else "RTDOSE" if name == "RT Dose" else read_text(file.header, "Modality")
    )
    if modality in NON_IMAGE_MODALITIES:
        raise NotAnImageError(f"it is a {NON_IMAGE_MODALITIES[modality]}, not an image to ask about")
    if file.pixel_span is not None:
        return file.pixel_span
    if "Image" in name:
        raise DicomReadError(f"it has no pixel data, though it is a {name}")
    raise NotAnImageError(f"it is not an image: it has no pixel data ({name or 'unknown kind of object'})")


def _check_syntax(file: DicomFile, description: PixelDescription) -> None:
    if description.is_compressed and file.syntax not in (
        *JPEG_FAMILY,
        uid.RLELossless,
        *uid.UncompressedTransferSyntaxes,
    ):
        name = file.syntax.name if file.syntax.is_valid else "invalid"
        raise UnsupportedFileError(f"its compressed pixel data cannot be decoded: the transfer syntax is {name}")


def _check_length(file: DicomFile, description: PixelDescription) -> None:
    span = description.span
    file.stream.seek(span.start + span.length)  # Raises if a deflated stream would exceed its limit.
    if file.size is not None and span.start + span.length > file.size:
        raise DicomReadError("the pixel data is truncated")
    expected_length = -(-description.frame_bits * description.frame_count // 8)
    length_error = DicomReadError(
        f"the pixel data has {span.length:,} bytes where the header calls for {expected_length:,}"
    )
    if span.items is not None:
        if len(span.items) - 1 < description.frame_count:  # The first item is the offset table.
            raise DicomReadError(
                f"the pixel data is truncated: it holds fewer than the {description.frame_count:,} frames declared"
            )
        if span.tag != PIXEL_DATA or span.length > 4 * expected_length + description.frame_count * 1024**2:
            raise length_error
    elif span.length < expected_length:
        raise length_error
    elif (excess := span.length - expected_length) > MAX_PADDING_BYTES:
        # An excess beyond padding means that the declared shape is wrong, which would give a sheared or partial image.
        file.stream.seek(span.start + expected_length)
        if excess >= description.frame_bits // 8 or file.stream.read(excess).strip(b"\0"):
            raise length_error
