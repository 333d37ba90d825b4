"""The text format and coordinate system in which a language model writes a box."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.inference import FrozenModel

SEPARATOR = ", "


class BoxFormat(FrozenModel):
    """The `[box]` table of adapter.toml. The defaults are the paper's schema."""

    opening: str = '{"bbox": ['
    closing: str = Field("}", description="What follows the ] after the fourth number.")
    order: Literal["xyxy", "yxyx"] = "xyxy"
    units: Literal["pixels", "thousandths", "fractions"] = Field(
        "pixels", description="Pixels of the image as the model is shown it; 0 to 1000; or 0 to 1."
    )
    decimals: int = Field(3, ge=1, le=3, description="The number of decimals, if units is fractions.")
    padded: bool = Field(False, description="The numbers are relative to the image center-padded to a square.")


@dataclass(frozen=True)
class BoxCodec:
    """A `BoxFormat` applied to one image. The text excludes the opening and the closing: `1, 2, 3, 4]`."""

    box_format: BoxFormat
    view_size: tuple[int, int]
    input_size: tuple[int, int]
    """Width and height after the model's own resizing."""

    def format_box(self, box: NormalizedBox) -> str:
        (left, width), (top, height) = self._spans
        padded_box = NormalizedBox(
            left + box.x1 * width, top + box.y1 * height, left + box.x2 * width, top + box.y2 * height
        )
        x1, y1, x2, y2 = padded_box.to_pixels(*self._limits).corners
        numbers = (x1, y1, x2, y2) if self.box_format.order == "xyxy" else (y1, x1, y2, x2)
        return SEPARATOR.join(map(self._format_number, numbers)) + "]"

    def parse_box(self, text: str) -> NormalizedBox | None:
        """Return the box, or None if it lies entirely in the padding."""
        a, b, c, d = (int(number.replace(".", "")) for number in text.removesuffix("]").split(SEPARATOR))
        x1, y1, x2, y2 = (a, b, c, d) if self.box_format.order == "xyxy" else (b, a, d, c)
        left, right, top, bottom = (
            min(max((number / self._limits[axis] - self._spans[axis][0]) / self._spans[axis][1], 0.0), 1.0)
            for axis, number in ((0, x1), (0, x2), (1, y1), (1, y2))
        )
        return NormalizedBox(left, top, right, bottom) if left < right and top < bottom else None

    def can_complete(self, text: str) -> bool:
        """Return whether `text` is a prefix of a valid box: in range, with the second corner beyond the first."""
        limits = self._limits if self.box_format.order == "xyxy" else self._limits[::-1]
        numbers: list[int] = []
        for index, terminator in enumerate((SEPARATOR, SEPARATOR, SEPARATOR, "]")):
            limit = limits[index % 2]
            choices = range(limit) if index < 2 else range(numbers[index - 2] + 1, limit + 1)
            field, separator, text = text.partition(terminator)
            if not separator:
                return any((self._format_number(number) + terminator).startswith(field) for number in choices)
            digits = field.replace(".", "")
            if not (digits.isdecimal() and int(digits) in choices and self._format_number(int(digits)) == field):
                return False
            numbers.append(int(digits))
        return not text

    def _format_number(self, number: int) -> str:
        decimals = self.box_format.decimals
        return f"{number / 10**decimals:.{decimals}f}" if self.box_format.units == "fractions" else str(number)

    @property
    def _limits(self) -> tuple[int, int]:
        steps = 10**self.box_format.decimals if self.box_format.units == "fractions" else 1000
        return self.input_size if self.box_format.units == "pixels" else (steps, steps)

    @property
    def _spans(self) -> list[tuple[float, float]]:
        """For x and y, the image's offset and extent as fractions of the padded input."""
        fractions = [side / max(self.view_size) if self.box_format.padded else 1.0 for side in self.view_size]
        return [((1 - fraction) / 2, fraction) for fraction in fractions]
