"""The image lists of the `chest-large` layout, and images as training tensors."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cotbox_clinic.training.data.datasets import Split
from cotbox_clinic.training.data.tables import parse_required_text, parse_split, read_table

FULL_SIZE = 1024


def list_radiographs(directory: Path, split: Split, min_size: int = 0) -> list[Path]:
    """Return the frontal radiographs of `split` whose `size` column is at least `min_size`."""
    rows = read_table(directory / "images.csv", {"image": parse_required_text, "split": parse_split, "size": int})
    return [directory / "images" / row["image"] for row in rows if row["split"] == split and row["size"] >= min_size]


def list_openi_pairs(directory: Path) -> list[list[Path]]:
    """Return the Open-i studies that have two images. Nearly all are one frontal and one lateral, in either order."""
    studies = defaultdict(list)
    for row in read_table(directory / "openi.csv", dict.fromkeys(("image", "study"), parse_required_text)):
        studies[row["study"]].append(directory / "openi" / row["image"])
    return [paths for paths in studies.values() if len(paths) == 2]


def decode_images(paths: Sequence[Path], size: int) -> Tensor:
    """Return (images, 1, size, size) uint8 pixels."""

    def decode_image(path: Path) -> Tensor:
        with Image.open(path) as image:
            return torch.from_numpy(np.array(image.convert("L").resize((size, size), Image.Resampling.BICUBIC)))

    with ThreadPoolExecutor() as pool:
        return torch.stack(list(pool.map(decode_image, paths)))[:, None]
