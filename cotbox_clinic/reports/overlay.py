"""The rendered frame with its boxes and label, as an image and as a Secondary Capture key image."""

import textwrap
from dataclasses import replace

from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage

from cotbox_clinic.reports.dicom.sop_common import create_instance
from cotbox_clinic.reports.dicom.text import escape_invalid_characters
from cotbox_clinic.reports.dicom.uids import derive_uid
from cotbox_clinic.reports.statement import MODEL_NOTICE, Statement

MIN_SIDE = 640
FONT_PIXELS = 18
MARGIN = 10
AMBER, BLUE, WHITE = "#ffb000", "#56b4e9", "#ffffff"


def get_box_color(statement: Statement) -> str:
    """Return AMBER for a finding, BLUE for a negative or withheld answer, and WHITE for any other answer."""
    return AMBER if statement.is_positive else BLUE if statement.is_negative_or_withheld else WHITE


def draw_overlay(view: Image.Image, stored_size: tuple[int, int], statement: Statement) -> Image.Image:
    """Draw the boxes of `statement` on `view`, and its caption below. `stored_size` is (columns, rows)."""
    scale = max(1.0, MIN_SIDE / max(view.size))
    width, height = round(view.width * scale), round(view.height * scale)
    canvas_width = max(width, MIN_SIDE)
    font = ImageFont.load_default(FONT_PIXELS)
    lines = [*_wrap_text(_build_caption(statement), font, canvas_width - 2 * MARGIN), MODEL_NOTICE]
    line_height = FONT_PIXELS * 4 // 3
    canvas = Image.new("RGB", (canvas_width, height + len(lines) * line_height + 2 * MARGIN))
    canvas.paste(view.resize((width, height)))
    draw = ImageDraw.Draw(canvas)
    color = get_box_color(statement)
    for region in statement.regions:
        x1, y1, x2, y2 = region.box.to_normalized(*stored_size).to_pixels(width, height).corners
        draw.rectangle((x1, y1, x2 - 1, y2 - 1), outline=color, width=3)
    for row, line in enumerate(lines):
        position = MARGIN, height + MARGIN + row * line_height
        draw.text(position, line, fill="silver" if line is MODEL_NOTICE else color, font=font)
    return canvas


def build_key_image(
    source: Dataset, report_uid: str, instance_number: int, overlay: Image.Image, statement: Statement
) -> Dataset:
    uid = derive_uid(report_uid, "key image", str(instance_number))
    image = create_instance(source, SecondaryCaptureImageStorage, "OT", uid, "AI key images, not for diagnosis")
    image.SeriesInstanceUID = derive_uid(report_uid, "key images")
    image.InstanceNumber = instance_number
    image.Laterality = image.PatientOrientation = None
    image.ConversionType = "WSD"
    image.ImageType = ["DERIVED", "SECONDARY"]
    image.ImageComments = escape_invalid_characters(f"{statement.label} {MODEL_NOTICE} Trail {statement.trail_id}")
    image.SourceImageSequence = [statement.image.to_item()]
    image.Columns, image.Rows = overlay.size
    image.SamplesPerPixel, image.PhotometricInterpretation, image.PlanarConfiguration = 3, "RGB", 0
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 8, 8, 7, 0
    image.add_new("PixelData", "OB", overlay.tobytes())
    return image


def _build_caption(statement: Statement) -> str:
    """Replace a non-ASCII question or answer: Pillow's default font lacks its glyphs, so it could be misread."""

    def replace_non_ascii(text: str, field_name: str) -> str:
        return text if text.isascii() else f"[{field_name} is in the report]"

    answer = statement.answer and replace_non_ascii(statement.answer, "the answer")
    return replace(statement, question=replace_non_ascii(statement.question, "the question"), answer=answer).label


def _wrap_text(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, max_width: int) -> list[str]:
    max_characters = max_width * 2 // FONT_PIXELS
    while any(font.getlength(line) > max_width for line in textwrap.wrap(text, max_characters)):
        max_characters -= 4
    return textwrap.wrap(text, max_characters)
