"""The position and orientation of a frame in patient coordinates, and its pixel aspect ratio."""

from typing import Literal, NamedTuple

from cotbox_clinic.imaging.dicom.attributes import read_numbers
from cotbox_clinic.imaging.dicom.reader import FrameGroups

Vector = tuple[float, float, float]
# The patient directions of increasing column index (x) and of increasing row index (y).
Directions = tuple[Vector, Vector]
Axis = Literal["sagittal", "coronal", "axial"]
AXES: tuple[Axis, ...] = ("sagittal", "coronal", "axial")
MAX_PIXEL_ASPECT = 50


class Plane(NamedTuple):
    normal: Vector
    """A unit vector whose largest component is positive: toward the left, the posterior or the head."""
    position: Vector

    @property
    def axis(self) -> Axis:
        return AXES[self.normal.index(max(self.normal))]

    def is_parallel(self, other: "Plane") -> bool:
        # Within 20 degrees, so that the two gantry tilts of a head CT form one stack.
        return abs(dot_product(self.normal, other.normal)) > 0.94


def dot_product(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def compute_normal(x_direction: Vector, y_direction: Vector) -> Vector | None:
    """Return the unit normal whose largest component is positive, or None if the directions span no plane."""
    (a, b, c), (d, e, f) = x_direction, y_direction
    x, y, z = normal = b * f - c * e, c * d - a * f, a * e - b * d
    length = dot_product(normal, normal) ** 0.5
    if not 0.5 < length < 2:
        return None
    scale = 1 / length if max(normal, key=abs) > 0 else -1 / length
    return x * scale, y * scale, z * scale


def read_cosines(groups: FrameGroups) -> Directions | None:
    cosines = read_numbers(groups["PlaneOrientationSequence"], "ImageOrientationPatient")
    if len(cosines) != 6:
        return None
    return (cosines[0], cosines[1], cosines[2]), (cosines[3], cosines[4], cosines[5])


def read_plane(groups: FrameGroups) -> Plane | None:
    directions = read_cosines(groups)
    normal = compute_normal(*directions) if directions else None
    position = read_numbers(groups["PlanePositionSequence"], "ImagePositionPatient")
    return Plane(normal, (position[0], position[1], position[2])) if normal and len(position) == 3 else None


def read_pixel_aspect(groups: FrameGroups) -> float:
    """Return the pixel height divided by the pixel width. Each attribute gives the vertical size first."""
    for source, keyword in (
        (groups["PixelMeasuresSequence"], "PixelSpacing"),
        (groups["FramePixelDataPropertiesSequence"], "ImagerPixelSpacing"),
        (groups.header, "NominalScannedPixelSpacing"),
        (groups.header, "ImagePlanePixelSpacing"),
        (groups.header, "PixelAspectRatio"),
    ):
        sizes = read_numbers(source, keyword)
        if len(sizes) == 2 and 0 < max(sizes) <= MAX_PIXEL_ASPECT * min(sizes):
            return sizes[0] / sizes[1]
    return 1.0
