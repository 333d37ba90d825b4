"""The transform from stored pixels to the conventional display orientation, as the header declares it.

Field of View Rotation and Field of View Horizontal Flip are not read. They record how the stored pixels were obtained
from the detector (PS3.3 C.8.11.4), and Patient Orientation already describes the result.
"""

import re

from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.imaging.dicom.attributes import read_integer, read_text
from cotbox_clinic.imaging.dicom.reader import FrameGroups
from cotbox_clinic.imaging.geometry import Directions, Vector, compute_normal, dot_product, read_cosines

# PS3.3 C.7.6.2.1.1: the patient axes increase to the left, to the posterior and to the head.
LETTER_VECTORS: dict[str, Vector] = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}
# Indexed by the main axis of the plane's normal: sagittal, coronal, axial.
CONVENTIONAL_LETTERS = ("PF", "LF", "LP")
# Breast and dental images are displayed by laterality and view, not by plane.
MODALITIES_WITHOUT_CONVENTION = ("MG", "IO", "PX")


def read_orientation(groups: FrameGroups, is_radiograph: bool) -> Orientation:
    """Return the transform for the frame of `groups`, or `Orientation.IDENTITY` if no valid attribute declares one.

    Image Orientation (Patient) takes precedence over Patient Orientation, except on a radiograph, whose IOD does not
    define it.
    """
    header = groups.header
    is_quadruped = read_text(header, "AnatomicalOrientationType").upper() == "QUADRUPED"
    if is_quadruped or read_text(header, "Modality").upper() in MODALITIES_WITHOUT_CONVENTION:
        return Orientation.IDENTITY
    candidates = [read_cosines(groups), _read_letters(groups)]
    for directions in reversed(candidates) if is_radiograph else candidates:
        if directions and (normal := compute_normal(*directions)):
            return _match_convention(directions, normal)
    return _read_spatial_transformation(groups)


def _read_letters(groups: FrameGroups) -> Directions | None:
    """Parse Patient Orientation. Letters after the first of a value only refine an oblique direction."""
    value = read_text(groups["PatientOrientationInFrameSequence"], "PatientOrientation").upper()
    match = re.fullmatch(r"([LRPAHF])[LRPAHF]{0,2}\W+([LRPAHF])[LRPAHF]{0,2}|([LRPAHF])([LRPAHF])", value)
    if not match:
        return None
    x_letter, y_letter = filter(None, match.groups())
    return LETTER_VECTORS[x_letter], LETTER_VECTORS[y_letter]


def _match_convention(directions: Directions, normal: Vector) -> Orientation:
    expected_x, expected_y = (LETTER_VECTORS[letter] for letter in CONVENTIONAL_LETTERS[normal.index(max(normal))])

    def compute_alignment(orientation: Orientation) -> float:
        swap_axes, flip_x, flip_y = orientation.steps
        x_direction, y_direction = reversed(directions) if swap_axes else directions
        x_alignment, y_alignment = dot_product(x_direction, expected_x), dot_product(y_direction, expected_y)
        return (-x_alignment if flip_x else x_alignment) + (-y_alignment if flip_y else y_alignment)

    return max(Orientation, key=compute_alignment)


def _read_spatial_transformation(groups: FrameGroups) -> Orientation:
    """Read the clockwise Image Rotation and the Image Horizontal Flip that follows it (PS3.3 C.10.6)."""
    rotations = {90: Orientation.ROTATE_270, 180: Orientation.ROTATE_180, 270: Orientation.ROTATE_90}
    swap_axes, flip_x, flip_y = rotations.get(read_integer(groups.header, "ImageRotation"), Orientation.IDENTITY).steps
    is_flipped = read_text(groups.header, "ImageHorizontalFlip").upper() in ("Y", "YES")
    return Orientation.from_steps(swap_axes, flip_x != is_flipped, flip_y)
