from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageOps

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.inference import ImageMetadata, InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.preparation import ViewPreparer
from tests.support.fake_model import FakePredictor

PATCH = PixelBox(4, 8, 12, 24)


def create_view():
    view = Image.new("RGB", (64, 32), "grey")
    view.paste("white", PATCH.corners)
    return view


def test_restore_result_inverts_any_two_transforms():
    for header_orientation, correction in product(Orientation, Orientation):
        check = InputCheck(orientation=correction, is_negative=True)
        kind = ImageMetadata(modality="DX", body_part="CHEST", orientation=header_orientation)
        prepared = ViewPreparer(lambda image, check=check: check).prepare_view(ImageOps.invert(create_view()), kind)
        expected_image = correction.transform_image(header_orientation.transform_image(create_view()))
        assert np.array_equal(prepared.image, expected_image)

        result = FakePredictor().predict_answer(prepared.image, "effusion?", kind)
        restored = prepared.restore_result(result.model_copy(update={"side_boxes": {"left": result.box}}))
        boxes = [restored.box, restored.side_boxes["left"], restored.epochs[0].box, restored.epochs[-1].crop_box]
        assert {box.to_pixels(64, 32) for box in boxes} == {PATCH}
        assert restored.input_check == check


@pytest.mark.parametrize(
    ("header", "is_chest_radiograph", "expected"),
    [
        ({"modality": "CR", "body_part": "CHEST"}, False, True),
        ({"modality": "CR", "body_part": "KNEE"}, True, False),
        ({"modality": "CT", "body_part": "CHEST"}, True, False),
        ({"modality": "OT"}, True, True),
        ({"modality": "OT"}, False, False),
    ],
)
def test_prepare_view_checks_only_chest_radiographs(header, is_chest_radiograph, expected):
    preparer = ViewPreparer(lambda image: InputCheck(orientation=Orientation.ROTATE_90))
    prepared = preparer.prepare_view(create_view(), ImageMetadata(**header), lambda image: is_chest_radiograph)
    assert (prepared.input_check is not None, prepared.image.size == (32, 64)) == (expected, expected)
