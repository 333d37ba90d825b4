"""The eight rotations and reflections of an image, and their effect on boxes."""

from enum import StrEnum
from typing import TYPE_CHECKING

from cotbox_clinic.domain.boxes import NormalizedBox

if TYPE_CHECKING:
    from PIL.Image import Image


class Orientation(StrEnum):
    """A transform of an image, named as in Pillow. Rotations are counterclockwise. The values are stored in trails."""

    IDENTITY = "identity"
    FLIP_LEFT_RIGHT = "flip_left_right"
    FLIP_TOP_BOTTOM = "flip_top_bottom"
    ROTATE_180 = "rotate_180"
    TRANSPOSE = "transpose"
    ROTATE_270 = "rotate_270"
    ROTATE_90 = "rotate_90"
    TRANSVERSE = "transverse"

    @classmethod
    def from_steps(cls, swap_axes: bool, flip_x: bool, flip_y: bool) -> "Orientation":
        """Return the transform that swaps the axes, then reverses the resulting x and y axes, each if requested."""
        return list(cls)[4 * swap_axes + 2 * flip_y + flip_x]

    @property
    def steps(self) -> tuple[bool, bool, bool]:
        """The arguments of `from_steps`."""
        index = list(Orientation).index(self)
        return bool(index & 4), bool(index & 1), bool(index & 2)

    @property
    def is_reflection(self) -> bool:
        return sum(self.steps) % 2 == 1

    @property
    def inverse(self) -> "Orientation":
        swap_axes, flip_x, flip_y = self.steps
        return Orientation.from_steps(True, flip_y, flip_x) if swap_axes else self

    def transform_image(self, image: "Image") -> "Image":
        from PIL.Image import Transpose  # Trails name orientations, and the audit commands start without Pillow.

        return image if self is Orientation.IDENTITY else image.transpose(Transpose[self.name])

    def transform_box(self, box: NormalizedBox) -> NormalizedBox:
        """Return the box in the transformed image that covers the same pixels as `box` in the original."""
        swap_axes, flip_x, flip_y = self.steps
        x1, y1, x2, y2 = (box.y1, box.x1, box.y2, box.x2) if swap_axes else box.corners
        if flip_x:
            x1, x2 = 1 - x2, 1 - x1
        if flip_y:
            y1, y2 = 1 - y2, 1 - y1
        return NormalizedBox(x1, y1, x2, y2)
