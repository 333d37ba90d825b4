"""The presentation state as DCMTK applies it, and the overlay images."""

import numpy as np
import pytest
from PIL import Image, ImageColor
from pydicom import dcmread

from cotbox_clinic.imaging.rendering import render_full_size
from cotbox_clinic.imaging.windows import parse_window
from cotbox_clinic.reports.overlay import AMBER, BLUE
from tests.imaging.encoding import compute_differences, make_lookup_table
from tests.reports.oracles import get_validation_errors, run_executable
from tests.support import dicom_factories

PATCH = (10, 20, 22, 28)
CURVE = [make_lookup_table(np.linspace(0, 1, 4096) ** 0.8 * 4095, 0, 12)]
NO_WINDOW = {"WindowCenter": None, "WindowWidth": None}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (dicom_factories.make_radiograph(), {}),
        (dicom_factories.make_radiograph(PhotometricInterpretation="MONOCHROME1"), {}),
        (dicom_factories.make_radiograph(**NO_WINDOW), {}),
        (dicom_factories.make_radiograph(VOILUTSequence=CURVE, **NO_WINDOW), {}),
        (dicom_factories.make_radiograph(ModalityLUTSequence=CURVE), {}),
        (dicom_factories.make_ct_slice(), {"window": parse_window("lung")}),
        (dicom_factories.make_cine(3, patch_on=[1]), {"frame": 2}),
    ],
)
def test_presentation_state_reproduces_model_rendering_in_dcmtk(answer, tmp_path, source, options):
    path = dicom_factories.save_dataset(source, tmp_path / "image.dcm")
    (state,) = answer(path, presentation_state=True, **options).presentation_states
    assert get_validation_errors(state.path) == []
    assert "Test passed" in run_executable("dcmpschk", state.path)[1]
    status, output = run_executable(
        "dcmp2pgm", "-p", state.path, "-f", options.get("frame", 1), path, tmp_path / "shown.pgm"
    )
    assert status == 0, output
    assert compute_differences(Image.open(tmp_path / "shown.pgm"), render_full_size(path, **options)).max() <= 2


def test_dcmtk_reads_box_and_label(answer, tmp_path):
    path = dicom_factories.save_dataset(dicom_factories.make_radiograph(patch=PATCH), tmp_path / "image.dcm")
    (state,) = answer(path, "is there effusion?", "are you unsure?", presentation_state=True).presentation_states
    dump = run_executable("dcmp2pgm", "-v", "-p", state.path, path, tmp_path / "shown.pgm")[1]
    assert dump.count("10\\20, 22\\20, 22\\28, 10\\28, 10\\20") == 2
    assert 'Yes - "is there effusion?"' in dump and "Indeterminate - region examined" in dump


@pytest.mark.parametrize(("patch", "color", "box"), [(PATCH, AMBER, PATCH), (None, BLUE, (16, 16, 48, 48))])
def test_overlay_and_key_image_preserve_box_and_aspect_ratio(answer, tmp_path, patch, color, box):
    path = dicom_factories.save_dataset(
        dicom_factories.make_radiograph(patch=patch, PixelSpacing=[1, 2]), tmp_path / "image.dcm"
    )
    outcome = answer(path, key_image=True, picture=True)
    picture = np.asarray(Image.open(outcome.pictures[0]))
    assert (dcmread(outcome.key_images[0].path).pixel_array == picture).all()
    ys, xs = np.nonzero((picture[:320] == ImageColor.getrgb(color)).all(axis=2))  # The image is 640 x 320.
    assert (xs.min() / 10, ys.min() / 5, (xs.max() + 1) / 10, (ys.max() + 1) / 5) == box == outcome.trails[0].box
