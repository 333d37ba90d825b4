"""A truncated or inconsistent image is never rendered, and a decoder failure affects only one frame."""

import random

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from cotbox_clinic.imaging.errors import DicomReadError, UnreadableFileError
from cotbox_clinic.imaging.pixels.decoder_client import DECODER_SCRIPT, DecoderClient
from cotbox_clinic.imaging.rendering import render_frame, render_full_size
from tests.imaging.encoding import compute_differences, convert_with_dcmtk, encapsulate_frames
from tests.support import dicom_factories

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 80), np.uint8)
STREAMS = {
    uid.JPEGBaseline8Bit: imagecodecs.jpeg8_encode(PIXELS),
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(PIXELS, lossless=True),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode(PIXELS),
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(PIXELS, codecformat="j2k"),
    uid.RLELossless: np.array([1, 64, *[0] * 14], "<u4").tobytes() + imagecodecs.packbits_encode(PIXELS),
}
CONVERSIONS = ["dcmconv +te", "dcmconv +ti -e", "dcmconv +td", "dcmcjpeg +eb", "dcmcjpeg +ep", "dcmcjpls", "dcmcrle"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.dcm"


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_truncated_file_is_rejected_unless_pixels_are_complete(path, conversion):
    intact_path = convert_with_dcmtk(dicom_factories.save_dataset(dicom_factories.make_image(PIXELS), path), conversion)
    content, expected = intact_path.read_bytes(), render_full_size(intact_path)
    for size in [*range(0, len(content), 37), *range(len(content) - 20, len(content))]:
        path.write_bytes(content[:size])
        try:
            rendered = render_full_size(path)
        except UnreadableFileError as error:
            assert error.path == path
        else:
            assert size >= len(content) - 10 and compute_differences(rendered, expected).max() == 0


@pytest.mark.parametrize("has_end_marker", [False, True], ids=["without end marker", "with end marker"])
@pytest.mark.parametrize("syntax", STREAMS, ids=lambda syntax: syntax.keyword)
def test_truncated_codestream_is_rejected(path, syntax, has_end_marker):
    stream = bytes(STREAMS[syntax])
    assert render_full_size(
        dicom_factories.save_dataset(encapsulate_frames(dicom_factories.make_image(PIXELS), syntax, stream), path)
    ).size == (80, 64)
    for fraction in (0.01, 0.3, 0.5, 0.9, 0.97):
        truncated = stream[: int(len(stream) * fraction)] + b"\xff\xd9" * has_end_marker
        with pytest.raises(UnreadableFileError, match=r"truncated|damaged"):
            render_full_size(
                dicom_factories.save_dataset(
                    encapsulate_frames(dicom_factories.make_image(PIXELS), syntax, truncated), path
                )
            )


@pytest.mark.parametrize("rows", [32, 65, 6000])
@pytest.mark.parametrize("syntax", [*STREAMS, None])
def test_header_with_wrong_size_is_rejected(path, syntax, rows):
    dataset = dicom_factories.make_image(PIXELS, Rows=rows)
    with pytest.raises(UnreadableFileError, match="where the header"):
        render_full_size(
            dicom_factories.save_dataset(
                encapsulate_frames(dataset, syntax, STREAMS[syntax]) if syntax else dataset, path
            )
        )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"Rows": None}, "Rows, Columns"),
        ({"NumberOfFrames": 2}, "where the header calls for 10,240"),
        ({"NumberOfFrames": -1}, "Number of Frames"),
        ({"PhotometricInterpretation": "RGB"}, "RGB with 1 samples"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "without a palette"),
        ({"BitsAllocated": 7}, "7 bits allocated"),
        ({"PixelData": None}, "no pixel data"),
    ],
)
def test_inconsistent_header_is_rejected_with_reason(path, changes, reason):
    with pytest.raises(UnreadableFileError, match=rf"image\.dcm: .*{reason}"):
        render_full_size(dicom_factories.save_dataset(dicom_factories.make_image(PIXELS, **changes), path))


def test_video_is_rejected_with_transfer_syntax_name(path):
    with pytest.raises(UnreadableFileError, match="MPEG2"):
        render_full_size(
            dicom_factories.save_dataset(
                encapsulate_frames(dicom_factories.make_image(PIXELS), uid.MPEG2MPML, b"film"), path
            )
        )


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_corrupted_file_renders_or_fails_without_patient_identifiers(path, conversion):
    content = convert_with_dcmtk(
        dicom_factories.save_dataset(dicom_factories.make_image(PIXELS[:16, :16].copy()), path), conversion
    ).read_bytes()
    generator, rejected_count = random.Random(conversion), 0
    for _ in range(150):
        damaged = bytearray(content)
        for _ in range(3):
            damaged[generator.randrange(128, len(content))] = generator.choice([0, 1, 255, generator.randrange(256)])
        path.write_bytes(damaged)
        try:
            assert render_frame(path).image.mode == "RGB"
        except UnreadableFileError as error:
            assert "Patient" not in error.reason and "P001" not in error.reason
            rejected_count += 1
    assert 0 < rejected_count < 150


@pytest.mark.parametrize(
    ("fault", "timeout_seconds", "reason"), [("os.abort()", 60, "crashed"), ("time.sleep(600)", 1, "did not finish")]
)
def test_decoder_restarts_after_crash_or_timeout(tmp_path, fault, timeout_seconds, reason):
    faulty_script = tmp_path / "decoder.py"
    codec = f"import time\nCODECS['faulty'] = lambda: {fault}\n"
    faulty_script.write_text(DECODER_SCRIPT.read_text().replace("if __name__", f"{codec}if __name__"))
    decoder = DecoderClient(timeout_seconds, faulty_script)
    with pytest.raises(DicomReadError, match=reason):
        decoder.run_codec("faulty")
    decoder._timeout_seconds = 60  # Starting again may take longer than a second on a busy machine.
    assert (decoder.run_codec("decode_jpeg_ls", STREAMS[uid.JPEGLSLossless]) == PIXELS).all()
