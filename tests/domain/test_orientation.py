import pytest
from PIL import Image

from cotbox_clinic.domain.boxes import PixelBox
from cotbox_clinic.domain.orientation import Orientation


@pytest.mark.parametrize("orientation", Orientation)
def test_transformed_box_covers_the_pixels_that_pillow_moved(orientation):
    image, box = Image.new("L", (40, 20)), PixelBox(3, 5, 11, 8)
    image.paste(255, box.corners)
    transformed = orientation.transform_image(image)
    transformed_box = orientation.transform_box(box.to_normalized(*image.size))
    assert transformed_box.to_pixels(*transformed.size).corners == transformed.getbbox()
    assert orientation.inverse.transform_image(transformed) == image
    assert orientation.is_reflection == ("FLIP" in orientation.name or "TRANS" in orientation.name)
