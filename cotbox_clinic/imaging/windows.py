"""User-selectable windows. This module has no heavy imports, because `--help` and the configuration use it."""

import math
import re
from dataclasses import dataclass

from cotbox_clinic.errors import UsageError


@dataclass(frozen=True)
class Window:
    center: float
    width: float
    name: str | None = None
    """A named window is in Hounsfield units, so it applies only to CT."""


NAMED_WINDOWS = {
    window.name: window
    for window in (
        Window(-600, 1500, "lung"),
        Window(40, 400, "soft tissue"),
        Window(40, 80, "brain"),
        Window(400, 1800, "bone"),
    )
}
WINDOW_HELP = "lung, soft-tissue, brain or bone (CT only), or CENTRE,WIDTH. Default: the file's own."


def parse_window(text: str) -> Window:
    if named := NAMED_WINDOWS.get(" ".join(re.split(r"[\s_-]+", text.strip().lower()))):
        return named
    try:
        center, width = (float(part) for part in re.split(r"\s*[,/\s]\s*", text.strip().replace("\u2212", "-")))
    except ValueError:
        raise UsageError(
            f"{text!r} is not a window: give lung, soft-tissue, brain, bone, or a centre and a width such as 40,400"
        ) from None
    if not (math.isfinite(center) and 0 < width < math.inf):
        raise UsageError(f"{text!r} is not a window: the centre comes first, and the width must be above 0")
    return Window(center, width)
