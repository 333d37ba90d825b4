"""Public files from many manufacturers, compared with an independent renderer."""

import pytest

from cotbox_clinic.imaging.errors import UnreadableFileError
from cotbox_clinic.imaging.rendering import render_frame, render_full_size
from tests.imaging.corpus import list_corpus_files, load_reference
from tests.imaging.encoding import compute_differences


def test_render_full_size_matches_reference(data):
    errors = {
        path.name: compute_differences(render_full_size(path), load_reference(data, path)).mean()
        for path in list_corpus_files(data, "image")
    }
    assert len(errors) == 104
    assert {name: error for name, error in errors.items() if error > 2} == {}


def test_render_frame_matches_resized_reference(data):
    """Also covers reduced JPEG 2000 decoding, which `render_full_size` does not use."""
    errors = {}
    for path in list_corpus_files(data, "image"):
        pair = render_frame(path).image, load_reference(data, path)
        size = [min(128, side) for side in pair[1].size]
        errors[path.name] = compute_differences(*(image.convert("RGB").resize(size) for image in pair)).mean()
    assert {name: error for name, error in errors.items() if error > 2} == {}


def test_non_image_objects_are_rejected_with_their_type(data):
    paths = list_corpus_files(data, "non-image")
    assert len(paths) == 11
    for path in paths:
        with pytest.raises(UnreadableFileError, match=rf"{path.name}: it (is a .*|is |has )no(t an image| pixel data)"):
            render_full_size(path)
