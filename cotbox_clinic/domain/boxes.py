"""Boxes in pixel and in normalized coordinates. In both, x comes first and runs along the columns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PixelBox:
    """Pixel edges: (0, 0) is the top left corner of the first pixel, as in a DICOM SCOORD."""

    x1: int
    y1: int
    x2: int
    y2: int

    def __post_init__(self) -> None:
        if not (0 <= self.x1 < self.x2 and 0 <= self.y1 < self.y2):
            raise ValueError(f"PixelBox requires 0 <= x1 < x2 and 0 <= y1 < y2; got {self.corners}")

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x1, self.y1, self.x2, self.y2

    def to_normalized(self, columns: int, rows: int) -> "NormalizedBox":
        return NormalizedBox(self.x1 / columns, self.y1 / rows, self.x2 / columns, self.y2 / rows)


@dataclass(frozen=True)
class NormalizedBox:
    """Fractions of the image's width and height, which are invariant under resizing."""

    x1: float
    y1: float
    x2: float
    y2: float

    def __post_init__(self) -> None:
        if not (0 <= self.x1 < self.x2 <= 1 and 0 <= self.y1 < self.y2 <= 1):
            raise ValueError(f"NormalizedBox requires 0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1; got {self.corners}")

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.x1, self.y1, self.x2, self.y2

    @property
    def area(self) -> float:
        return (self.x2 - self.x1) * (self.y2 - self.y1)

    def to_pixels(self, columns: int, rows: int) -> PixelBox:
        """Return the nearest box that is at least one pixel wide and high."""
        x1, y1 = min(round(self.x1 * columns), columns - 1), min(round(self.y1 * rows), rows - 1)
        return PixelBox(x1, y1, max(round(self.x2 * columns), x1 + 1), max(round(self.y2 * rows), y1 + 1))

    def compute_iou(self, other: "NormalizedBox") -> float:
        width = max(0.0, min(self.x2, other.x2) - max(self.x1, other.x1))
        height = max(0.0, min(self.y2, other.y2) - max(self.y1, other.y1))
        return width * height / (self.area + other.area - width * height)
