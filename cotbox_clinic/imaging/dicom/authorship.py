"""Identification of this product's DICOM objects, so that one that is sent back is not processed as input."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom import Dataset

PRODUCT_NAME = "cotbox-clinic"


def is_own_output(dataset: "Dataset") -> bool:
    """Return whether Manufacturer (0008,0070) or Manufacturer's Model Name (0008,1090) is PRODUCT_NAME."""
    return PRODUCT_NAME in (dataset.get("Manufacturer"), dataset.get("ManufacturerModelName"))
