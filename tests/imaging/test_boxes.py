"""Box conversion between stored pixels and the rendered frame, across sizes, aspect ratios and frames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotbox_clinic.domain.boxes import NormalizedBox, PixelBox
from cotbox_clinic.imaging.rendering import MAX_VIEW_SIDE, render_frame
from tests.support import dicom_factories

SPACINGS = [(1, 1), (0.2, 0.2), (1, 2), (4, 3), (0.5, 0.139)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("boxes") / "image.dcm"


@st.composite
def generate_sized_boxes(draw, max_side, min_fraction=0.0):
    def draw_interval():
        side = draw(st.integers(1, max_side))
        length = draw(st.integers(max(1, round(side * min_fraction)), side))
        start = draw(st.integers(0, side - length))
        return side, start, start + length

    (columns, x1, x2), (rows, y1, y2) = draw_interval(), draw_interval()
    return columns, rows, PixelBox(x1, y1, x2, y2)


@given(generate_sized_boxes(65535))
def test_pixel_box_round_trips_through_normalized_coordinates(sized_box):
    columns, rows, box = sized_box
    assert box.to_normalized(columns, rows).to_pixels(columns, rows) == box


@given(st.integers(1, 5000), st.integers(1, 5000), st.lists(st.floats(0, 1), min_size=4, max_size=4, unique=True))
def test_to_pixels_is_within_rounding_error_of_normalized_box(columns, rows, edges):
    (x1, x2), (y1, y2) = sorted(edges[:2]), sorted(edges[2:])
    box = NormalizedBox(x1, y1, x2, y2).to_pixels(columns, rows)
    assert box.x2 <= columns and box.y2 <= rows
    assert box.corners == pytest.approx((x1 * columns, y1 * rows, x2 * columns, y2 * rows), abs=1.5)


@given(generate_sized_boxes(2100, min_fraction=0.2), st.sampled_from(SPACINGS), st.integers(1, 3), st.integers(0, 2))
def test_rendered_patch_maps_to_its_stored_pixels(path, sized_box, spacing, frame_count, index):
    (columns, rows, box), index = sized_box, index % frame_count
    pixels = np.zeros((frame_count, rows, columns), np.uint8)
    pixels[index, box.y1 : box.y2, box.x1 : box.x2] = 255
    dicom_factories.save_dataset(
        dicom_factories.make_image(pixels, WindowCenter=128, WindowWidth=256, PixelSpacing=list(spacing)), path
    )

    view = render_frame(path, index + 1)
    width, height = view.image.size
    true_width, true_height = columns * spacing[1], rows * spacing[0]
    assert abs(width * true_height - height * true_width) <= true_width + true_height
    assert max(width, height) <= MAX_VIEW_SIDE

    gray = np.asarray(view.image)[..., 0]
    ys, xs = np.nonzero(gray >= gray.max() / 2)
    rendered_box = PixelBox(int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1)
    stored_box = rendered_box.to_normalized(width, height).to_pixels(view.columns, view.rows)
    assert (stored_box.x1, stored_box.x2) == pytest.approx((box.x1, box.x2), abs=max(1, 1.5 * columns / width))
    assert (stored_box.y1, stored_box.y2) == pytest.approx((box.y1, box.y2), abs=max(1, 1.5 * rows / height))


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ({"PixelAspectRatio": [2, 1]}, (64, 128)),
        ({"ImagerPixelSpacing": [0.1, 0.2]}, (128, 64)),
        ({"PixelSpacing": [0, 0], "PixelAspectRatio": [3, 2]}, (64, 96)),
        (
            {
                "SharedFunctionalGroupsSequence": [
                    dicom_factories.make_item(PixelMeasuresSequence=[dicom_factories.make_item(PixelSpacing=[3, 1])])
                ]
            },
            (64, 192),
        ),
    ],
)
def test_pixel_aspect_is_read_from_each_attribute(path, attributes, size):
    assert (
        render_frame(dicom_factories.save_dataset(dicom_factories.make_radiograph(**attributes), path)).image.size
        == size
    )
