"""The shipped input check, on public radiographs that it was not trained on."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.imaging.rendering import render_frame
from cotbox_clinic.models.adapter import find_adapter
from cotbox_clinic.models.input_check import load_input_checker

RADIOGRAPH_NAMES = ("pd_RG1_J2KI", "lj_966_fixed", "fo_CR-MONO1-10-chest", "xrv_siim_chest")


@pytest.fixture(scope="module")
def check_image():
    return load_input_checker(find_adapter(None).find_input_check()).check_image


@pytest.fixture(scope="module", params=RADIOGRAPH_NAMES)
def radiograph(request, data):
    return render_frame(data / "dicom" / "files" / f"{request.param}.dcm").image


def test_ordinary_film_passes_unchanged(check_image, radiograph):
    assert check_image(radiograph) == InputCheck()


@pytest.mark.parametrize("is_negative", [False, True])
def test_transformed_copy_is_restored_or_withheld(check_image, radiograph, is_negative):
    restored_count = 0
    for orientation in Orientation:
        copy = orientation.transform_image(ImageOps.invert(radiograph) if is_negative else radiograph)
        check = check_image(copy)
        if check.fault is None:
            restored = check.orientation.transform_image(ImageOps.invert(copy) if check.is_negative else copy)
            assert restored == radiograph or (restored == ImageOps.mirror(radiograph) and not check.is_side_certain)
            restored_count += 1
    assert restored_count >= 4


def test_mirror_image_is_left_unchanged_with_uncertain_sides(check_image, radiograph):
    assert check_image(ImageOps.mirror(radiograph)) == InputCheck(is_side_certain=False)


@pytest.mark.parametrize("window", [(0, 0, 1, 0.5), (0, 0.45, 1, 1), (0, 0, 0.55, 1)], ids=["bases", "apices", "left"])
def test_film_without_part_of_the_lungs_is_withheld(check_image, radiograph, window):
    corners = [round(fraction * side) for fraction, side in zip(window, radiograph.size * 2, strict=True)]
    collimated = Image.new("RGB", radiograph.size)
    collimated.paste(radiograph.crop(corners), corners[:2])
    for copy in (radiograph.crop(corners), collimated):
        assert check_image(copy).fault in ("lungs_cut_off", "not_frontal_chest")


def test_other_images_are_withheld(check_image, data):
    leg = render_frame(data / "dicom" / "files" / "lj_RG2_JPLY.dcm").image
    head = Image.open(data / "vqa-rad" / "VQA_RAD Image Folder" / "synpic48714.jpg")
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 300), dtype=np.uint8))
    assert all(check_image(image).fault for image in (leg, head, noise, Image.new("L", (3, 900))))
