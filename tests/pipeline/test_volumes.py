"""Key frame selection and the series policy for series, multi-frame files and slides."""

import imagecodecs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid

from cotbox_clinic.pipeline.study_loader import MAX_SAMPLED_FRAMES, sample_positions
from tests.imaging.encoding import encapsulate_frames
from tests.imaging.whole_series import measure_in_subprocess
from tests.reports.oracles import find_content_items, get_validation_errors, read_content_values, read_regions
from tests.support import dicom_factories

PATCH = (10, 20, 22, 28)


@settings(max_examples=12)
@given(st.integers(2, MAX_SAMPLED_FRAMES), st.integers(0, 999), st.integers(0, 50), st.integers(0, 50))
def test_scoord_marks_patch_in_shuffled_series(answer, tmp_path_factory, slices, index, x, y):
    directory, index, patch = tmp_path_factory.mktemp("series"), index % slices, (x, y, x + 9, y + 14)
    paths = dicom_factories.write_ct_series(directory, slices, patch_on=[index], patch=patch)
    outcome = answer(directory)
    assert read_regions(dcmread(outcome.report.path)) == [(dcmread(paths[index]).SOPInstanceUID, None, patch)]
    (trail,) = outcome.trails
    assert (trail.status, trail.answer, trail.box) == ("indeterminate", None, patch)
    assert trail.reason.startswith(f"frame {index + 1} of {slices} alone has an answer")
    assert "yes" not in trail.reason

    (chosen,) = answer(directory, frame=index + 1).trails
    assert (chosen.status, chosen.answer, chosen.subject) == ("answered", "yes", trail.subject)


@pytest.mark.parametrize(
    "make_source",
    [
        lambda **attributes: dicom_factories.make_enhanced_ct([30, 10, 50, 20, 40], **attributes),
        dicom_factories.make_cine,
    ],
)
def test_box_references_its_frame_in_multi_frame_file(answer, tmp_path, make_source):
    source = make_source(patch_on=[3])
    outcome = answer(dicom_factories.save_dataset(source, tmp_path / "file"))
    assert read_regions(dcmread(outcome.report.path)) == [(source.SOPInstanceUID, 4, PATCH)]
    assert outcome.trails[0].reason.startswith("frame 4 of 5")
    assert get_validation_errors(outcome.report.path) == []


@pytest.mark.parametrize(
    ("slices", "patch_on", "expected_answer", "expected_reason"),
    [
        (12, range(12), "yes", None),
        (12, range(7), None, "7 of the 12 frames screened is too little"),
        (12, (), "no", None),
        (3, (), None, "too little"),
        (40, (), None, "frames that were not examined"),
        (40, range(40), "yes", None),
    ],
)
def test_series_is_answered_only_with_significant_agreement(
    answer, tmp_path, slices, patch_on, expected_answer, expected_reason
):
    dicom_factories.write_ct_series(tmp_path, slices, patch_on)
    outcome = answer(tmp_path)
    (trail,), report, examined = outcome.trails, dcmread(outcome.report.path), min(slices, MAX_SAMPLED_FRAMES)
    assert trail.answer == expected_answer and (
        expected_reason in trail.reason if expected_reason else trail.reason is None
    )
    assert (trail.image.frames_examined, trail.image.frames_in_series) == (examined, slices)
    assert f"{examined} of its {slices} frames were screened" in read_content_values(report, "Images examined")[0]
    assert len(find_content_items(report, "Image Library Group")[0].ContentSequence) == examined


def test_damaged_slices_are_reported_and_withhold_negative_answer(answer, tmp_path):
    paths = dicom_factories.write_ct_series(tmp_path, 12)
    paths[0].write_bytes(paths[0].read_bytes()[:-100])
    dicom_factories.save_dataset(
        encapsulate_frames(
            dcmread(paths[5]), uid.JPEGLSLossless, imagecodecs.jpegls_encode(dicom_factories.make_gradient())[:60]
        ),
        paths[5],
    )
    outcome = answer(tmp_path)
    assert set(outcome.unreadable) == {paths[0], paths[5]}
    assert "10 of its 11 frames" in outcome.examined and outcome.examined.count("could not be read") == 2
    assert outcome.trails[0].status == "indeterminate" and str(paths[5]) in outcome.trails[0].subject.error


def test_only_readable_slice_does_not_answer_for_series(answer, tmp_path):
    for path in dicom_factories.write_ct_series(tmp_path, 4)[1:]:
        path.write_bytes(path.read_bytes()[:-100])
    assert answer(tmp_path).trails[0].status == "indeterminate"


def test_slide_is_out_of_scope_unless_tile_is_selected(answer, tmp_path):
    path = dicom_factories.save_dataset(dicom_factories.make_slide(), tmp_path / "slide")
    whole, tile = answer(path), answer(path, frame=3)
    assert (whole.trails[0].status, whole.trails[0].box) == ("out_of_scope", None)
    assert (tile.trails[0].status, read_regions(dcmread(tile.report.path))[0][1]) == ("answered", 3)
    assert get_validation_errors(whole.report.path) == get_validation_errors(tile.report.path) == []


def test_out_of_scope_series_has_no_box(answer, tmp_path):
    (trail,) = answer(dicom_factories.save_dataset(dicom_factories.make_cine(Modality="US"), tmp_path / "echo")).trails
    assert (trail.status, trail.box, trail.reason) == ("out_of_scope", None, "this model is not for ultrasound")


@given(st.integers(1, 100_000))
def test_sample_positions_are_bounded_and_evenly_spaced(frame_count):
    positions = sample_positions(frame_count)
    assert len(set(positions)) == min(frame_count, MAX_SAMPLED_FRAMES)
    gaps = [after - before for before, after in zip([0, *positions], [*positions, frame_count + 1], strict=True)]
    assert min(gaps) >= 1 and max(gaps) <= frame_count / len(positions) + 1


def test_peak_memory_is_constant_from_300_to_3000_slices(tmp_path):
    runs = []
    for slices in (300, 3000):
        dicom_factories.write_ct_series(tmp_path / str(slices), slices, rows=128, columns=128)
        runs.append(measure_in_subprocess(tmp_path / str(slices)))
        assert runs[-1]["frames"] == slices
    assert runs[1]["peak_mib"] <= 1.2 * runs[0]["peak_mib"]
