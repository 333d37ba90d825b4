"""Rendering of each transfer syntax and pixel encoding."""

import hashlib
import threading

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import apply_color_lut, convert_color_space, pack_bits

from cotbox_clinic.errors import UsageError
from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.rendering import render_frame, render_frames, render_full_size
from tests.imaging.encoding import compute_differences, convert_with_dcmtk, encapsulate_frames, render_with_dcmtk
from tests.support import dicom_factories

LOSSLESS = [
    *(f"dcmconv {options}" for options in ("+ti", "+tb", "+td", "-F +ti", "-F +te", "-F +tb", "+g -e", "+ti -e")),
    *(f"dcmcjpeg {options}" for options in ("+e1", "+el +sv 6", "+e1 +fs 1 -ot", "+e1 +fs 1")),
    "dcmcjpls",
    "dcmcjpls +fs 1 -ot",
    "dcmcrle",
]
RGB_GRADIENT = np.stack(np.broadcast_arrays(np.arange(48)[:, None] * 5, np.arange(64) * 4, 90), axis=-1).astype(
    np.uint8
)
NOISE = np.random.default_rng(0).integers(0, 256, (3, 37, 45, 3), np.uint8)
SOURCES = {
    "signed": lambda: dicom_factories.make_image(NOISE[..., 0].astype(np.int16) * 9 - 1100, BitsStored=12),
    "bytes": lambda: dicom_factories.make_image(NOISE[..., 0].copy(), PhotometricInterpretation="MONOCHROME1"),
    "color": lambda: dicom_factories.make_image(NOISE, color=True, WindowCenter=10, WindowWidth=5),
    # One frame, as dcmcjpeg scrambles the planes of several.
    "planes": lambda: dicom_factories.make_image(
        NOISE[:1], color=True, PlanarConfiguration=1, PixelData=NOISE[0].transpose(2, 0, 1).tobytes()
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.dcm"


@pytest.mark.parametrize("conversion", LOSSLESS)
@pytest.mark.parametrize("source", SOURCES)
def test_lossless_encoding_preserves_every_frame(path, source, conversion):
    dataset = SOURCES[source]()
    converted_path, frame_count = (
        convert_with_dcmtk(dicom_factories.save_dataset(dataset, path), conversion),
        dataset.NumberOfFrames,
    )
    for frame in range(1, frame_count + 1):
        assert compute_differences(render_full_size(converted_path, frame), render_full_size(path, frame)).max() == 0
    assert (
        compute_differences(
            render_full_size(converted_path, frame_count), render_with_dcmtk(path, "+F", str(frame_count), "+Wm")
        ).max()
        <= 1
    )


@pytest.mark.parametrize("options", ["+eb", "+eb +cr", "+eb +s4", "+eb +n1", "+ee", "+es", "+ep"])
def test_lossy_jpeg_preserves_colors(path, options):
    converted_path = convert_with_dcmtk(
        dicom_factories.save_dataset(dicom_factories.make_image(RGB_GRADIENT, color=True), path), f"dcmcjpeg {options}"
    )
    assert compute_differences(render_full_size(converted_path), Image.fromarray(RGB_GRADIENT)).mean() < 2


def test_jpeg_color_space_overrides_dicom_header(path):
    dataset = encapsulate_frames(
        dicom_factories.make_image(RGB_GRADIENT, color=True),
        uid.JPEGBaseline8Bit,
        imagecodecs.jpeg8_encode(RGB_GRADIENT, 95),
    )
    assert (
        compute_differences(
            render_full_size(dicom_factories.save_dataset(dataset, path)), Image.fromarray(RGB_GRADIENT)
        ).mean()
        < 2
    )


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k")),
        (uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="jp2")),
        ("1.2.840.10008.1.2.4.110", lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True)),
    ],
)
@pytest.mark.parametrize("pixels", [RGB_GRADIENT, dicom_factories.make_gradient()])
def test_jpeg_2000_and_jpeg_xl_match_uncompressed_rendering(path, syntax, encode, pixels):
    dataset = dicom_factories.make_image(pixels, color=pixels.ndim == 3)
    expected = render_full_size(dicom_factories.save_dataset(dataset, path))
    dicom_factories.save_dataset(encapsulate_frames(dataset, uid.HTJ2KLossless, encode(pixels)), path)
    # pydicom cannot write an unknown transfer syntax, so a known UID of the same length is replaced.
    path.write_bytes(path.read_bytes().replace(uid.HTJ2KLossless.encode(), syntax.encode().ljust(23, b"\0")))
    assert compute_differences(render_full_size(path), expected).max() == 0


@pytest.mark.parametrize(("dtype", "bits", "columns"), [("u2", 12, 1601), ("i2", 16, 3203), ("u1", 8, 3101)])
def test_reduced_jpeg_2000_matches_full_resolution(path, dtype, bits, columns):
    pixels = (dicom_factories.make_gradient(200, columns) // 10 - (100 if dtype == "i2" else 0)).astype(dtype)
    dataset = dicom_factories.make_image(pixels, BitsStored=bits, WindowCenter=50, WindowWidth=400)
    full = render_frame(dicom_factories.save_dataset(dataset, path))
    stream = imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=bits)
    reduced = render_frame(
        dicom_factories.save_dataset(encapsulate_frames(dataset, uid.JPEG2000Lossless, stream), path)
    )
    assert reduced.steps["decoded_size"][0] < columns == reduced.columns
    assert compute_differences(reduced.image, full.image.resize(reduced.image.size)).max() <= 2


def test_ybr_agrees_with_pydicom(path):
    ybr = convert_color_space(RGB_GRADIENT, "RGB", "YBR_FULL")
    dicom_factories.save_dataset(
        dicom_factories.make_image(ybr, color=True, PhotometricInterpretation="YBR_FULL"), path
    )
    assert (
        compute_differences(render_full_size(path), Image.fromarray(convert_color_space(ybr, "YBR_FULL", "RGB"))).max()
        <= 1
    )


@pytest.mark.parametrize("name", ["YBR_FULL_422", "YBR_PARTIAL_422"])
def test_subsampled_chroma_agrees_with_dcmtk(path, name):
    pairs = np.clip(RGB_GRADIENT.reshape(48, 32, 6)[..., [0, 3, 1, 2]] // 2 + 64, 90, 160)
    dicom_factories.save_dataset(
        dicom_factories.make_image(RGB_GRADIENT, color=True, PhotometricInterpretation=name, PixelData=pairs.tobytes()),
        path,
    )
    assert compute_differences(render_full_size(path), render_with_dcmtk(path)).mean() <= 2


def make_palette_image(keyword_prefix, data):
    dataset = dicom_factories.make_image(NOISE[0, ..., 0].copy(), PhotometricInterpretation="PALETTE COLOR")
    for name, words in zip(("Red", "Green", "Blue"), data, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [200, 20, 16])
        dataset.add_new(f"{keyword_prefix}{name}PaletteColorLookupTableData", "OW", np.array(words, "<u2").tobytes())
    return dataset


@pytest.mark.parametrize("conversion", ["dcmconv +ti", "dcmconv +tb", "dcmcrle"])
def test_palette_agrees_with_dcmtk(path, conversion):
    dicom_factories.save_dataset(make_palette_image("", np.random.default_rng(1).integers(0, 65536, (3, 200))), path)
    assert (
        compute_differences(render_full_size(convert_with_dcmtk(path, conversion)), render_with_dcmtk(path)).max() <= 1
    )


def test_segmented_palette_agrees_with_pydicom(path):
    segments = [[0, 2, 0, top // 2, 1, 98, top, 1, 100, 5000] for top in (65535, 30000, 9000)]
    dataset = make_palette_image("Segmented", segments)
    expected = (apply_color_lut(dataset.pixel_array, dataset) >> 8).astype(np.uint8)
    assert (
        compute_differences(
            render_full_size(dicom_factories.save_dataset(dataset, path)), Image.fromarray(expected)
        ).max()
        <= 1
    )


def test_one_bit_frames_need_not_be_byte_aligned(path):
    bits = NOISE[..., 0] & 1
    dicom_factories.save_dataset(
        dicom_factories.make_image(bits, BitsAllocated=1, BitsStored=1, PixelData=pack_bits(bits)), path
    )
    assert (np.asarray(render_full_size(path, 2)) == bits[1] * 255).all()


def test_render_frame_decodes_and_hashes_only_requested_frame(path):
    valid_frame = imagecodecs.jpegls_encode(dicom_factories.make_gradient())
    valid_frame += bytes(len(valid_frame) % 2)
    dicom_factories.save_dataset(
        encapsulate_frames(dicom_factories.make_cine(3), uid.JPEGLSLossless, b"junk", valid_frame, b"junk"), path
    )
    assert render_frame(path, 2).pixel_sha256 == hashlib.sha256(valid_frame).hexdigest()
    with pytest.raises(UnreadableFileError, match="damaged"):
        render_frame(path, 3)


def test_render_frames_keeps_requested_order_in_deflated_file(path):
    converted_path = convert_with_dcmtk(
        dicom_factories.save_dataset(dicom_factories.make_cine(4, patch_on=[1]), path), "dcmconv +td"
    )
    views = list(render_frames(converted_path, [4, 2, 3]))
    assert [(view.frame, np.asarray(view.image).max() == 255) for view in views] == [(4, False), (2, True), (3, False)]
    assert views[0].pixel_sha256 == hashlib.sha256(dicom_factories.make_gradient().tobytes()).hexdigest()


def test_closing_render_frames_joins_no_thread(path, monkeypatch):
    """The garbage collector may close the generator while `threading` holds the lock that a join needs."""
    views, joined = render_frames(dicom_factories.save_dataset(dicom_factories.make_cine(3), path), [1, 2, 3]), []
    next(views)
    monkeypatch.setattr(threading.Thread, "join", lambda thread, timeout=None: joined.append(thread))
    views.close()
    assert not joined


@pytest.mark.parametrize("frame", [0, -1, 6])
def test_out_of_range_frame_number_is_rejected(path, frame):
    with pytest.raises(UsageError, match="the file has 5, counted from 1"):
        render_full_size(dicom_factories.save_dataset(dicom_factories.make_cine(5), path), frame)
