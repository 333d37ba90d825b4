"""Measuring the input check on ordinary films, on transformed copies of them, and on Open-i's laterals."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.input_check import InputChecker
from cotbox_clinic.training.trainer import ProgressCallback, track_progress

KEPT_HEIGHT_RANGE = (0.45, 0.6)
"""The upper fraction of the image that a copy cut off above the bases keeps."""
_ROTATIONS = (Orientation.ROTATE_90, Orientation.ROTATE_180, Orientation.ROTATE_270)


def evaluate_input_check(
    checker: InputChecker, paths: Sequence[Path], openi_pairs: Sequence[Sequence[Path]], on_progress: ProgressCallback
) -> dict[str, dict[str, int]]:
    """Return the count of each outcome, for each kind of copy of `paths` and for the Open-i studies.

    A copy is "accepted" if the model gets it upright, with normal polarity and no side misnamed; "withheld"; or
    "wrong". An Open-i study counts under the number of its images that pass, which should be one.
    """
    outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for path in track_progress("radiographs", paths, on_progress):
        for name, copy, expected in _build_copies(Image.open(path).convert("L"), random.Random(path.name)):
            outcomes[name][_classify_outcome(checker.check_image(copy), expected)] += 1
    for pair in track_progress("Open-i studies", openi_pairs, on_progress):
        passed_count = sum(checker.check_image(Image.open(path)).fault is None for path in pair)
        outcomes["Open-i pairs"][("neither passes", "one passes", "both pass")[passed_count]] += 1
    return {name: dict(sorted(counts.items())) for name, counts in outcomes.items()}


def _build_copies(image: Image.Image, rng: random.Random) -> Iterator[tuple[str, Image.Image, InputCheck | None]]:
    """Yield each kind's name, its copy, and the correction that restores it, or None if it must be withheld."""
    yield "ordinary", image, InputCheck()
    for name, orientation in (("rotated", rng.choice(_ROTATIONS)), ("flipped vertically", Orientation.FLIP_TOP_BOTTOM)):
        yield name, orientation.transform_image(image), InputCheck(orientation=orientation.inverse)
    yield "negative", ImageOps.invert(image), InputCheck(is_negative=True)
    yield "cut off", image.crop((0, 0, image.width, round(image.height * rng.uniform(*KEPT_HEIGHT_RANGE)))), None


def _classify_outcome(check: InputCheck, expected: InputCheck | None) -> str:
    if check.fault:
        return "withheld"
    if expected is None or check.is_negative != expected.is_negative:
        return "wrong"
    swap_axes, flip_x, flip_y = expected.orientation.steps
    is_flagged_mirror = check.orientation.steps == (swap_axes, not flip_x, flip_y) and not check.is_side_certain
    return "accepted" if check.orientation is expected.orientation or is_flagged_mirror else "wrong"
