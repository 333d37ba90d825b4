import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.pixels import apply_modality_lut, apply_windowing

from cotbox_clinic.errors import UsageError
from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.rendering import render_frame, render_full_size
from cotbox_clinic.imaging.windows import NAMED_WINDOWS, Window, parse_window
from tests.imaging.encoding import compute_differences, convert_with_dcmtk, make_lookup_table, render_with_dcmtk
from tests.support import dicom_factories


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("grayscale") / "image.dcm"


def render_to_array(dataset, path, **options):
    return np.asarray(render_full_size(dicom_factories.save_dataset(dataset, path), **options))


@st.composite
def generate_grayscale_images(draw):
    """Whole pixel cells are random, including the bits outside Bits Stored."""
    allocated = draw(st.sampled_from([8, 16]))
    stored = draw(st.integers(6, allocated))
    signed, slope, intercept = draw(st.booleans()), draw(st.sampled_from([1, 2, -1])), draw(st.integers(-1024, 100))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    middle = (0 if signed else 2 ** (stored - 1)) * slope + intercept
    return dicom_factories.make_image(
        generator.integers(0, 2**allocated, (12, 14), f"u{allocated // 8}"),
        BitsStored=stored,
        HighBit=draw(st.integers(stored - 1, allocated - 1)),
        PixelRepresentation=int(signed),
        RescaleSlope=slope,
        RescaleIntercept=intercept,
        WindowCenter=[middle + draw(st.integers(-20, 20)), 0],
        WindowWidth=[draw(st.integers(2, 2**stored)), 9],
        VOILUTFunction=draw(st.sampled_from([None, "LINEAR", "SIGMOID"])),
        PhotometricInterpretation=draw(st.sampled_from(["MONOCHROME1", "MONOCHROME2"])),
        PresentationLUTShape=draw(st.sampled_from([None, "IDENTITY", "INVERSE"])),
    )


@given(generate_grayscale_images())
def test_grayscale_transform_agrees_with_dcmtk(path, dataset):
    dicom_factories.save_dataset(dataset, path)
    assert compute_differences(render_full_size(path), render_with_dcmtk(path, "+Wi", "1")).max() <= 1


@given(st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]), st.integers(0, 255), st.integers(1, 300))
def test_each_window_function_agrees_with_pydicom(path, function, center, width):
    pixels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    dataset = dicom_factories.make_image(pixels, WindowCenter=center, WindowWidth=width, VOILUTFunction=function)
    with np.errstate(over="ignore"):
        assert np.abs(render_to_array(dataset, path) - apply_windowing(pixels, dataset)).max() <= 0.501


@pytest.mark.parametrize("conversion", ["dcmconv +te", "dcmconv +ti", "dcmconv +tb"])
@pytest.mark.parametrize(("dtype", "first", "bits"), [("u2", 500, 12), ("i2", -300, 16), ("u2", 0, 8)])
@pytest.mark.parametrize(("keyword", "option"), [("VOILUTSequence", "+Wl 1"), ("ModalityLUTSequence", "+Wm")])
def test_lookup_tables_agree_with_dcmtk(path, conversion, dtype, first, bits, keyword, option):
    pixels = np.linspace(first - 200 * bool(first), first + 1300, 1024).reshape(32, 32).astype(dtype)
    table = make_lookup_table(np.linspace(0, 1, 1000) ** 2 * (2**bits - 1), first, bits)
    dicom_factories.save_dataset(dicom_factories.make_image(pixels, **{keyword: [table]}), path)
    assert (
        compute_differences(
            render_full_size(convert_with_dcmtk(path, conversion)), render_with_dcmtk(path, *option.split())
        ).max()
        <= 1
    )


def test_window_takes_precedence_over_voi_lut(path):
    table = make_lookup_table(np.linspace(4095, 0, 4096), 0, 12)
    assert (
        render_to_array(dicom_factories.make_radiograph(VOILUTSequence=[table]), path)
        == render_to_array(dicom_factories.make_radiograph(), path)
    ).all()


@pytest.mark.parametrize("window", [{"WindowWidth": 0}, {"WindowWidth": None}, {"WindowCenter": ""}])
def test_invalid_window_falls_back_to_min_max(path, window):
    rendered = render_to_array(dicom_factories.make_radiograph(**window), path)
    assert np.abs(rendered - dicom_factories.make_gradient() / 2000 * 255).max() <= 0.501


def test_each_frame_has_its_own_rescale_and_window(path):
    dataset = dicom_factories.make_enhanced_ct([0, 1])
    dataset.SharedFunctionalGroupsSequence[0].FrameVOILUTSequence = [
        dicom_factories.make_item(WindowCenter=500, WindowWidth=800)
    ]
    per_frame = dataset.PerFrameFunctionalGroupsSequence[1]
    per_frame.FrameVOILUTSequence = [dicom_factories.make_item(WindowCenter=0, WindowWidth=300)]
    per_frame.PixelValueTransformationSequence = [dicom_factories.make_item(RescaleSlope=2, RescaleIntercept=-1000)]
    first = dicom_factories.make_radiograph(WindowCenter=500, WindowWidth=800)
    second = dicom_factories.make_radiograph(WindowCenter=0, WindowWidth=300, RescaleSlope=2, RescaleIntercept=-1000)
    assert (render_to_array(dataset, path, frame=1) == render_to_array(first, path)).all()
    assert (render_to_array(dataset, path, frame=2) == render_to_array(second, path)).all()


def test_rescale_intercept_defaults_to_zero_and_rejects_malformed_value(path):
    expected = render_to_array(dicom_factories.make_ct_slice(RescaleIntercept=0), path)
    assert (render_to_array(dicom_factories.make_ct_slice(RescaleIntercept=None), path) == expected).all()
    path.write_bytes(
        dicom_factories.save_dataset(dicom_factories.make_ct_slice(), path).read_bytes().replace(b"-1024", b"-1O24")
    )
    with pytest.raises(UnreadableFileError, match="Rescale Intercept is not a number"):
        render_full_size(path)


def test_decimal_comma_is_parsed(path):
    expected = render_to_array(dicom_factories.make_ct_slice(RescaleSlope="1.5"), path)
    path.write_bytes(path.read_bytes().replace(b"1.5 ", b"1,5 "))
    assert (np.asarray(render_full_size(path)) == expected).all()


def test_narrow_window_on_fractional_values_is_not_a_threshold(path):
    dataset = dicom_factories.make_radiograph(RescaleSlope=0.0005, RescaleIntercept=0, WindowCenter=0.5, WindowWidth=1)
    assert (
        np.abs(
            render_to_array(dataset, path) - apply_modality_lut(dicom_factories.make_gradient(), dataset) * 255
        ).max()
        <= 0.501
    )


def test_float_pixels_are_windowed_to_finite_range(path):
    pixels = np.array([[-1, 0], [3, np.nan]], np.float32)
    dataset = dicom_factories.make_image(pixels, PixelData=None, FloatPixelData=pixels.tobytes())
    assert render_to_array(dataset, path).tolist() == [[0, 64], [255, 0]]


@pytest.mark.parametrize("window", [*NAMED_WINDOWS.values(), Window(-200, 900)])
def test_requested_window_applies_to_hounsfield_units(path, window):
    dicom_factories.save_dataset(dicom_factories.make_ct_slice(), path)
    expected = render_with_dcmtk(path, "+Ww", str(window.center), str(window.width))
    assert compute_differences(render_full_size(path, window=window), expected).max() <= 1
    assert render_frame(path, window=window).steps["voi"]["source"] == (window.name or "user")


def test_named_window_applies_only_to_ct(path):
    assert (
        render_to_array(dicom_factories.make_radiograph(), path, window=parse_window("lung"))
        == render_to_array(dicom_factories.make_radiograph(), path)
    ).all()


@pytest.mark.parametrize("text", ["soft-tissue", " Soft Tissue", "soft_tissue", "40,400", "40 400", "40 / 400.0"])
def test_parse_window_accepts_common_spellings(text):
    assert (parse_window(text).center, parse_window(text).width) == (40, 400)


@pytest.mark.parametrize("text", ["", "liver", "40", "40,0", "1500,-600", "nan,4", "1,inf", "40,5,400"])
def test_parse_window_rejects_invalid_text(text):
    with pytest.raises(UsageError, match="is not a window"):
        parse_window(text)
