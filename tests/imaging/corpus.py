"""The public DICOM corpus and its reference renderings."""

import csv

from PIL import Image

PADDED_WITHOUT_WINDOW = "fo_D_CLUNIE_CT1_RLE_FRAGS"


def list_corpus_files(data, kind):
    """The paths of the manifest's "image" or "non-image" files."""
    with (data / "dicom/manifest.csv").open(encoding="utf-8") as manifest:
        return [data / "dicom" / row["file"] for row in csv.DictReader(manifest) if row["kind"] == kind]


def load_reference(data, path):
    """Return DCMTK's rendering. Its minimum-maximum window includes pixel padding, which is removed here."""
    image = Image.open(data / "dicom/reference" / f"{path.stem}.png")
    if path.stem != PADDED_WITHOUT_WINDOW:
        return image
    _padding_level, lowest_level, *_ = sorted(level for _, level in image.getcolors())
    return image.point(lambda level: max(0, round((level - lowest_level) * 255 / (255 - lowest_level))))
