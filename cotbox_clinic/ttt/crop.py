"""The second view of the episode."""

from PIL import Image

from cotbox_clinic.domain.boxes import NormalizedBox


def mask_outside_box(view: Image.Image, box: NormalizedBox) -> Image.Image:
    """Return `view` with everything outside `box` white. The region does not move, so both share coordinates."""
    corners = box.to_pixels(*view.size).corners
    canvas = Image.new(view.mode, view.size, "white")
    canvas.paste(view.crop(corners), corners[:2])
    return canvas
