"""Finding the studies in a directory or DICOMDIR, and selecting their frames."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.fileset import FileSet

from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.imaging.selection import select_frames
from cotbox_clinic.imaging.studies import find_studies
from tests.support import dicom_factories

LATERAL = {"ViewPosition": "LL"}
UNLABELED = {"ViewPosition": None}


def select_study_frames(source, frame=None):
    (study,) = find_studies(source).studies
    return select_frames(study, frame)


def get_frame_paths(selection):
    return [frame.path for frame in selection.frames]


def test_find_studies_separates_patients_with_same_study_uid(tmp_path):
    study = dicom_factories.make_study_attributes()
    for name, patient in (("a", "1"), ("deep/er/b", "2"), ("c", "1")):
        dicom_factories.save_dataset(dicom_factories.make_radiograph(PatientID=patient, **study), tmp_path / name)
    assert [(each.patient_id, len(each.images)) for each in find_studies(tmp_path).studies] == [("1", 2), ("2", 1)]


@pytest.mark.parametrize(
    ("expected", "other"),
    [
        ({}, LATERAL),
        ({"ViewPosition": "AP"}, {"ViewPosition": "RLD"}),
        *(({}, {"ViewPosition": view}) for view in ("LLD", "LAO", "OBLIQUE", "DECUBITUS", "SWIMMERS")),
        ({"ImageType": ["DERIVED", "PRIMARY"]}, {"ImageType": ["DERIVED", "PRIMARY", "ENERGY_SUBTRACT"]}),
        ({}, {"DerivationDescription": "Dual energy, soft-tissue image"}),
        (
            {"SOPInstanceUID": "1.2.3", "ImageType": ["DERIVED", "PRIMARY"]},
            {"SourceImageSequence": [dicom_factories.make_item(ReferencedSOPInstanceUID="1.2.3")]},
        ),
        (
            {"SourceImageSequence": [dicom_factories.make_item(ReferencedSOPInstanceUID="1.2.3")]},
            {"SOPInstanceUID": "1.2.3", "PresentationIntentType": "FOR PROCESSING"},
        ),
        ({}, {"SeriesDescription": "Bone suppression"}),
        ({}, {"PresentationIntentType": "FOR PROCESSING"}),
        ({}, {"BodyPartExamined": "KNEE"}),
        ({**UNLABELED, "SeriesDescription": "Thorax pa"}, {**UNLABELED, "SeriesDescription": "Thorax seitlich"}),
        ({**UNLABELED, "PatientOrientation": ["L", "F"]}, {**UNLABELED, "PatientOrientation": ["A", "F"]}),
        (UNLABELED, LATERAL),
        (
            {"BodyPartExamined": None, "StudyDescription": "XR CHEST 2 VIEWS"},
            {"BodyPartExamined": None, "StudyDescription": "XR CHEST 2 VIEWS", **LATERAL},
        ),
    ],
)
def test_select_frames_prefers_frontal_chest_view(tmp_path, expected, other):
    study = dicom_factories.make_study_attributes()
    dicom_factories.save_dataset(dicom_factories.make_radiograph(**study, **other), tmp_path / "1")
    path = dicom_factories.save_dataset(
        dicom_factories.make_radiograph(SeriesNumber=2, **study, **expected), tmp_path / "2"
    )
    assert get_frame_paths(select_study_frames(tmp_path)) == [path]


def test_lateral_view_is_selected_only_explicitly(tmp_path):
    path = dicom_factories.save_dataset(dicom_factories.make_radiograph(**LATERAL), tmp_path / "1")
    assert "no readable frontal view" in select_study_frames(tmp_path).out_of_scope
    assert select_study_frames(path).out_of_scope is select_study_frames(tmp_path, frame=1).out_of_scope is None


def test_ancillary_and_duplicate_files_are_skipped(tmp_path):
    study = dicom_factories.make_study_attributes()
    axial = dicom_factories.write_ct_series(tmp_path, 12, **study)
    dicom_factories.write_ct_series(tmp_path, 20, ImageType=["DERIVED", "SECONDARY"], **study)
    others = {
        "it is a localizer": dicom_factories.make_ct_slice(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study),
        "it is a dose report": dicom_factories.make_ct_slice(SeriesDescription="Dose Report", **study),
        "it is this product's own output": dicom_factories.make_radiograph(Manufacturer="cotbox-clinic", **study),
        "it is not an image: it has no pixel data (Basic Text SR)": dicom_factories.make_instance(
            PatientName="Other", **study
        ),
        "it repeats the SOP Instance UID, number and position of another file": dcmread(axial[0]),
    }
    for number, dataset in enumerate(others.values()):
        dicom_factories.save_dataset(dataset, tmp_path / f"z{number}")
    (tmp_path / "README.TXT").write_text("Double-click VIEWER.EXE")
    (tmp_path / "._slice.dcm").write_text("left by a Mac")
    (tmp_path / "loop").symlink_to(tmp_path)

    result = find_studies(tmp_path)
    assert {(each.reason, each.damaged) for each in result.studies[0].skipped_files} == {
        (reason, False) for reason in others
    }
    assert [(each.path.name, each.damaged) for each in result.unreadable] == [("README.TXT", False)]
    assert get_frame_paths(select_study_frames(tmp_path)) == axial


def test_slices_with_same_sop_instance_uid_form_a_series(tmp_path):
    slices = dicom_factories.write_ct_series(tmp_path, 5, SOPInstanceUID="1.2.3")
    assert get_frame_paths(select_study_frames(tmp_path)) == slices


@settings(max_examples=15)
@given(
    st.lists(st.integers(-500, 500), min_size=2, max_size=8, unique=True),
    st.sampled_from(
        [
            ([1, 0, 0, 0, 1, 0], (0, 0, 1)),
            ([-1, 0, 0, 0, 1, 0], (0, 0, 1)),
            ([1, 0, 0, 0, 0.866, -0.5], (0, 0, 1)),
            ([0, 1, 0, 0, 0, -1], (1, 0, 0)),
            ([1, 0, 0, 0, 0, -1], (0, 1, 0)),
        ]
    ),
)
def test_slices_are_ordered_by_position_not_by_name_or_number(tmp_path_factory, steps, geometry):
    directory, (cosines, direction) = tmp_path_factory.mktemp("series"), geometry
    shared = dicom_factories.make_study_attributes(
        SeriesInstanceUID=uid.generate_uid(), ImageOrientationPatient=cosines
    )
    path_by_step = {}
    for number, step in enumerate(steps):
        position = [step * each / 2 for each in direction]
        dataset = dicom_factories.make_ct_slice(ImagePositionPatient=position, InstanceNumber=number, **shared)
        path_by_step[step] = dicom_factories.save_dataset(dataset, directory / str(number))
    assert get_frame_paths(select_study_frames(directory)) == [path_by_step[step] for step in sorted(steps)]


def test_tilted_unevenly_spaced_series_is_ordered_by_position(data):
    directory = data / "dicom/series/ct_head_ge"
    expected = sorted(directory.iterdir(), key=lambda path: dcmread(path).ImagePositionPatient[2])
    assert get_frame_paths(select_study_frames(directory)) == expected


def test_frame_is_an_index_in_a_series_and_a_number_in_a_file(tmp_path):
    slices = dicom_factories.write_ct_series(tmp_path / "series", 6)
    assert get_frame_paths(select_study_frames(tmp_path / "series", 2)) == [slices[1]]
    enhanced = dicom_factories.save_dataset(dicom_factories.make_enhanced_ct([30, 10, 40, 20]), tmp_path / "enhanced")
    assert [frame.number for frame in select_study_frames(enhanced).frames] == [2, 4, 1, 3]
    assert [frame.number for frame in select_study_frames(enhanced, 3).frames] == [3]
    with pytest.raises(UsageError, match="count from 1 to 6"):
        select_study_frames(tmp_path / "series", 7)


def test_dicomdir_listing_agrees_with_pydicom(tmp_path):
    directory = Path(get_testdata_file("DICOMDIR")).parent
    result = find_studies(directory / "DICOMDIR")
    found_paths = {each.path for study in result.studies for each in (*study.images, *study.skipped_files)}
    file_set = FileSet(directory / "DICOMDIR")
    assert found_paths == {Path(each.path) for each in file_set}
    assert sorted(study.study_instance_uid for study in result.studies) == sorted(
        file_set.find_values("StudyInstanceUID")
    )


def test_dicomdir_resolves_lowercase_names_and_reports_missing_file(tmp_path):
    file_set, study = FileSet(), dicom_factories.make_study_attributes(SeriesInstanceUID=uid.generate_uid())
    for z in range(3):
        file_set.add(dicom_factories.make_ct_slice(z, **study))
    file_set.write(tmp_path / "disc")
    for path in sorted((tmp_path / "disc").rglob("IM*"))[:2]:
        copy = tmp_path / "mounted" / f"{path.relative_to(tmp_path / 'disc')}.;1".lower()
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    result = find_studies(Path(shutil.copy(tmp_path / "disc/DICOMDIR", tmp_path / "mounted/dicomdir")))
    assert len(result.studies[0].images) == 2
    assert [(each.path.name, each.reason) for each in result.unreadable] == [("IM000002", "No such file or directory")]


def test_directory_without_usable_image_reports_its_contents(tmp_path):
    with pytest.raises(ClinicError, match="holds no readable DICOM file"):
        find_studies(tmp_path)
    dicom_factories.save_dataset(dicom_factories.make_ct_slice(SeriesDescription="Topogram 0.6 T20s"), tmp_path / "1")
    with pytest.raises(ClinicError, match="1 left out as it is a localizer"):
        select_study_frames(tmp_path)
