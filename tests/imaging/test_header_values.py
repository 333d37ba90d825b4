"""Orientation, age, pixel padding, commas in numbers, and file names on media."""

import zipfile

import numpy as np
import pytest
from pydicom import DataElement, config, uid
from pydicom.fileset import FileSet

from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.imaging.metadata import read_image_metadata
from cotbox_clinic.imaging.rendering import render_frame, render_full_size
from cotbox_clinic.imaging.studies import find_studies
from tests.support import dicom_factories

OPPOSITES = dict(zip("LRAPHF", "RLPAFH", strict=True))
VECTORS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "H": (0, 0, 1), "F": (0, 0, -1)}
UPRIGHT = dicom_factories.make_gradient(24, 32, patch=(3, 5, 9, 8))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.dcm"


def generate_storage_orders(x_letter, y_letter):
    """Yield each of the 8 storage orders of UPRIGHT with the patient directions of its axes."""
    for pixels, x, y in ((UPRIGHT, x_letter, y_letter), (UPRIGHT.T, y_letter, x_letter)):
        yield pixels, x, y
        yield pixels[:, ::-1], OPPOSITES[x], y
        yield pixels[::-1], x, OPPOSITES[y]
        yield pixels[::-1, ::-1], OPPOSITES[x], OPPOSITES[y]


def render_oriented(path, pixels, **attributes):
    view = render_frame(
        dicom_factories.save_dataset(dicom_factories.make_image(np.ascontiguousarray(pixels), **attributes), path)
    )
    assert view.image.size == pixels.shape[::-1]
    return np.asarray(view.kind.orientation.transform_image(view.image))


@pytest.mark.parametrize("letters", ["LF", "LP", "PF"])
def test_every_storage_order_is_restored(path, letters):
    expected = render_oriented(path, UPRIGHT)
    for pixels, x, y in generate_storage_orders(*letters):
        tilted = np.array([VECTORS[x], VECTORS[y]]) @ np.array([[1, 0, 0], [0, 0.9, 0.436], [0, -0.436, 0.9]])
        for attributes in (
            {"Modality": "DX", "PatientOrientation": [x, y]},
            {"Modality": "CR", "PatientOrientation": [x, y], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
            {"Modality": "MR", "ImageOrientationPatient": tilted.ravel().tolist(), "PatientOrientation": ["L", "F"]},
        ):
            assert np.array_equal(render_oriented(path, pixels, **attributes), expected), attributes


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", "YN")
def test_image_rotation_is_clockwise_and_precedes_the_flip(path, degrees, flip):
    pixels = np.rot90(UPRIGHT[:, ::-1] if flip == "Y" else UPRIGHT, degrees // 90)
    oriented = render_oriented(path, pixels, ImageRotation=degrees, ImageHorizontalFlip=flip)
    assert np.array_equal(oriented, render_oriented(path, UPRIGHT))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"FieldOfViewHorizontalFlip": "YES", "FieldOfViewRotation": 180}, "identity"),
        ({"FieldOfViewHorizontalFlip": "YES", "PatientOrientation": ["R", "F"]}, "flip_left_right"),
        ({"PatientOrientation": ["RA", "HP"]}, "rotate_180"),
        ({"PatientOrientation": "R H"}, "rotate_180"),
        ({"PatientOrientation": ["R", "L"]}, "identity"),
        ({"PatientOrientation": "R"}, "identity"),
        ({"PatientOrientation": ["A", "R"], "Modality": "MG"}, "identity"),
        ({"PatientOrientation": ["R", "H"], "AnatomicalOrientationType": "QUADRUPED"}, "identity"),
    ],
)
def test_only_valid_patient_directions_declare_a_transform(attributes, expected):
    assert read_image_metadata(dicom_factories.make_radiograph(**attributes)).orientation == expected


def test_each_frame_has_its_own_orientation(path):
    groups = [
        dicom_factories.make_item(PlaneOrientationSequence=[dicom_factories.make_item(ImageOrientationPatient=cosines)])
        for cosines in ([1, 0, 0, 0, 1, 0], [-1, 0, 0, 0, -1, 0])
    ]
    dicom_factories.save_dataset(
        dicom_factories.make_enhanced_ct([0, 1], PerFrameFunctionalGroupsSequence=groups), path
    )
    orientations = [render_frame(path, frame).kind.orientation for frame in (1, 2)]
    assert orientations == [Orientation.IDENTITY, Orientation.ROTATE_180]


@pytest.mark.parametrize(
    ("age", "birth_date", "expected"),
    [
        ("003M", "19700101", 0),
        ("215M", "", 17),
        ("216M", "", 18),
        ("060W", "", 1),
        ("400D", "", 1),
        ("017Y", "", 17),
        ("17", "", 17),
        ("45 yrs", "", 45),
        ("30 months", "", 2),
        ("1y 14m", "", 2),
        ("0,5 Jahre", "", 0),
        ("36 hours", "", 0),
        ("104Y", "", 90),
        ("012J", "", 12),
        ("030J", "20231203", 0),
        ("unknown", "20060102", 18),
        ("", "20060103", 17),
        ("", "2006.01.03", 17),
        ("", "03/01/2015", 8),
        ("", "20060000", 17),
        ("", "20240102", 0),
        ("", "20300101", None),
        ("", "00000000", None),
        ("", "", None),
    ],
)
def test_age_is_read_in_any_unit_or_from_the_dates(path, age, birth_date, expected):
    dataset = dicom_factories.make_radiograph(StudyDate="20240102")
    dataset.add(DataElement("PatientAge", "AS", age, validation_mode=config.IGNORE))
    dataset.add(DataElement("PatientBirthDate", "DA", birth_date, validation_mode=config.IGNORE))
    assert render_frame(dicom_factories.save_dataset(dataset, path)).kind.age_years == expected


@pytest.mark.parametrize(
    ("dtype", "border_values", "elements", "attributes"),
    [
        ("u2", [16383], [("PixelPaddingValue", "US", 16383)], {"BitsStored": 14}),
        ("u2", [65535], [("PixelPaddingValue", "SS", -1)], {}),
        ("i2", [-2000], [("PixelPaddingValue", "SS", -2000)], {"RescaleSlope": 2, "RescaleIntercept": -1024}),
        ("i2", [-2000], [("PixelPaddingValue", "US", 63536)], {"BitsStored": 14}),
        ("i2", [-8192], [("PixelPaddingValue", "US", 8192)], {"BitsStored": 14}),
        ("i2", [-3000, -2500], [("PixelPaddingValue", "SS", -3000), ("PixelPaddingRangeLimit", "SS", -2000)], {}),
        (
            "u2",
            [9000, 8000],
            [("PixelPaddingValue", "US", 9000), ("PixelPaddingRangeLimit", "US", 8000)],
            {"PhotometricInterpretation": "MONOCHROME1"},
        ),
        ("f4", [-1e9 - 0.1], [("FloatPixelPaddingValue", "FL", -1e9 - 0.1)], {}),
        ("f4", [np.nan], [("FloatPixelPaddingValue", "FL", np.nan)], {}),
        (
            "f8",
            [1e6, 2e6],
            [("DoubleFloatPixelPaddingValue", "FD", 1e6), ("DoubleFloatPixelPaddingRangeLimit", "FD", np.inf)],
            {},
        ),
    ],
)
def test_padding_is_excluded_from_the_range(path, dtype, border_values, elements, attributes):
    def render_pixels(pixels):
        dataset = dicom_factories.make_image(pixels, **attributes)
        if keyword := {"f4": "FloatPixelData", "f8": "DoubleFloatPixelData"}.get(dtype):
            dicom_factories.set_attributes(dataset, PixelData=None, **{keyword: pixels.tobytes()})
        for element in elements:
            dataset.add_new(*element)
        return np.asarray(render_full_size(dicom_factories.save_dataset(dataset, path)))

    pixels = dicom_factories.make_gradient().astype(dtype) + 500
    border = np.resize(np.array(border_values, dtype), (4, 64))
    expected = render_pixels(pixels)
    assert (expected.min(), expected.max()) == (0, 255)
    assert np.array_equal(render_pixels(np.vstack([border, pixels]))[4:], expected)


def test_frame_of_only_padding_is_blank(path):
    dataset = dicom_factories.make_image(np.full((8, 8), 7, np.uint16))
    dataset.add_new("PixelPaddingValue", "US", 7)
    assert len(render_full_size(dicom_factories.save_dataset(dataset, path)).getcolors()) == 1


@pytest.mark.parametrize(
    ("keyword", "valid", "invalid"),
    [
        ("ImagerPixelSpacing", r"1.4\0.7", r"1,4\0,7"),
        ("ImagerPixelSpacing", r"1.4\0.7", "1.4,0.7"),
        ("PixelSpacing", r"1.4\0.7", "1,4,0,7"),
        ("PixelSpacing", r"1.4\0.7", "1,4;0,7"),
        ("PixelAspectRatio", r"200\100", "200,100"),
        ("WindowCenter", r"700.5\90.5", r"700,5\90,5"),
        ("WindowCenter", r"700.5\90.5", "700.5,90.5"),
        ("WindowWidth", "900.5", "900,5"),
        ("WindowWidth", r"900\80\70", "900,80,70"),
        ("RescaleSlope", "1.75", "1,75"),
        ("ImageOrientationPatient", r"-1\0\0\0\0\1", "-1,0,0,0,0,1"),
    ],
)
def test_commas_give_the_same_view_as_valid_separators(path, keyword, valid, invalid):
    default = render_frame(dicom_factories.save_dataset(dicom_factories.make_radiograph(), path))
    expected = render_frame(dicom_factories.save_dataset(dicom_factories.make_radiograph(**{keyword: valid}), path))
    assert path.read_bytes().count(valid.encode()) == 1
    path.write_bytes(path.read_bytes().replace(valid.encode(), invalid.encode()))
    view = render_frame(path)
    assert (view.steps, view.kind) == (expected.steps, expected.kind) != (default.steps, default.kind)


@pytest.mark.parametrize(
    ("name", "is_found"),
    [("IM000000.dcm", True), ("im000000.DCM;1", True), ("IM000000.ima", True), ("IM000000.jpg", False)],
)
def test_dicomdir_resolves_names_with_an_extension(tmp_path, name, is_found):
    file_set, study = FileSet(), dicom_factories.make_study_attributes(SeriesInstanceUID=uid.generate_uid())
    for z in range(2):
        file_set.add(dicom_factories.make_ct_slice(z, **study))
    file_set.write(tmp_path)
    (original,) = tmp_path.rglob("IM000000")
    renamed = original.rename(original.with_name(name))
    (study,) = find_studies(tmp_path / "DICOMDIR").studies
    assert (renamed in [image.path for image in study.images]) == is_found


def test_zip_archive_is_rejected_with_a_remedy(path, tmp_path):
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as archive:
        archive.write(dicom_factories.save_dataset(dicom_factories.make_radiograph(), path), "image.dcm")
    with pytest.raises(ClinicError, match=r"compressed archive.*Extract it"):
        find_studies(tmp_path / "study.zip")


@pytest.mark.parametrize(
    ("cosines", "plane"),
    [([1, 0, 0, 0, 1, 0], "axial"), ([1, 0, 0, 0, 0, -1], "coronal"), ([0, 1, 0, 0, 0, -1], "sagittal")],
)
def test_plane_and_sex_are_read_for_the_policy(cosines, plane):
    kind = read_image_metadata(dicom_factories.make_ct_slice(ImageOrientationPatient=cosines, PatientSex="F"))
    assert (kind.plane, kind.sex) == (plane, "female")
