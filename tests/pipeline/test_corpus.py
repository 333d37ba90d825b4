"""Independent validators accept the report, presentation state and key image of every corpus image."""

import re

from pydicom import dcmread

from tests.imaging.conftest import invalid_value_tolerance  # noqa: F401
from tests.imaging.corpus import list_corpus_files
from tests.reports.oracles import get_validation_errors, read_regions
from tests.support.fake_model import FakePredictor

# Two sources have UIDs under the invalid root 999, which the objects must repeat to reference their images.
INVALID_ROOT_ERROR = re.compile(r'Error - Illegal root for UID - "999\.999\.')


class UnrestrictedPredictor(FakePredictor):
    def get_out_of_scope_reason(self, view, kind):
        return None


def test_every_image_gets_valid_objects_in_its_study(answer, data):
    errors_by_file, sources_with_invalid_root = {}, set()
    for path in list_corpus_files(data, "image"):
        outcome = answer(path, examiner=UnrestrictedPredictor(), frame=1, presentation_state=True, key_image=True)
        source = dcmread(path, force=True, stop_before_pixels=True)
        (state,), (image,) = outcome.presentation_states, outcome.key_images
        for file in (outcome.report, state, image):
            errors = get_validation_errors(file.path)
            sources_with_invalid_root |= {path.stem for error in errors if INVALID_ROOT_ERROR.match(error)}
            errors_by_file[path.name, file.path] = [error for error in errors if not INVALID_ROOT_ERROR.match(error)]
            written = dcmread(file.path)
            assert str(written.PatientName) == str(source.get("PatientName", "")).rstrip("^= "), path
            assert "StudyInstanceUID" in outcome.examined or written.StudyInstanceUID == source.StudyInstanceUID
        assert read_regions(dcmread(outcome.report.path))[0][2] == outcome.trails[0].box
    assert {name: errors for name, errors in errors_by_file.items() if errors} == {}
    assert sources_with_invalid_root == {"pd_color-pl", "d4_US-PAL-8-10x-echo"}
