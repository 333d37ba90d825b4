"""The pixel check before a chest answer: upright, normal polarity, frontal, and both lungs in the field."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from PIL import ImageOps
from PIL.Image import Image, Resampling

from cotbox_clinic.domain.inference import InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.chest.input_network import THUMBNAIL_SIZE, InputNetwork
from cotbox_clinic.models.chest.pixels import resize_to_tensor

MIN_CORRECTION_PROBABILITY = 0.99
MIN_UNCHANGED_PROBABILITY = 0.9


@dataclass(frozen=True)
class _Prediction:
    orientation: Orientation
    orientation_probability: float
    upright_probability: float
    """That `orientation` puts the head at the top, whichever side is then on the left."""
    negative_probability: float
    is_not_frontal: bool
    is_novel: bool
    is_cut_off: bool


class InputChecker:
    def __init__(self, network: InputNetwork) -> None:
        self._network = network

    def check_image(self, image: Image) -> InputCheck:
        """Return the corrections that `image` needs, or the fault for which no chest question can be answered.

        A correction is accepted only if the corrected image then passes as upright and of normal polarity.
        """
        thumbnail = image.convert("L").resize((THUMBNAIL_SIZE,) * 2, Resampling.BILINEAR)
        given = corrected = self._predict(thumbnail)
        is_negative = given.negative_probability > 0.5
        # A mirror image is left as it is, since dextrocardia looks the same and must not be shown as normal.
        orientation = Orientation.IDENTITY if _is_upright(given.orientation) else given.orientation
        if is_negative or orientation is not Orientation.IDENTITY:
            thumbnail = orientation.transform_image(thumbnail)
            corrected = self._predict(ImageOps.invert(thumbnail) if is_negative else thumbnail)

        if given.is_not_frontal or corrected.is_not_frontal:
            return InputCheck(fault="not_frontal_chest")
        if corrected.is_cut_off or corrected.is_novel:
            return InputCheck(fault="lungs_cut_off" if corrected.is_cut_off else "not_frontal_chest")
        if not (
            _is_upright(corrected.orientation)
            and corrected.upright_probability >= MIN_UNCHANGED_PROBABILITY
            and (orientation is Orientation.IDENTITY or given.upright_probability >= MIN_CORRECTION_PROBABILITY)
        ):
            return InputCheck(fault="uncertain_orientation")
        if 1 - corrected.negative_probability < MIN_UNCHANGED_PROBABILITY or (
            is_negative and given.negative_probability < MIN_CORRECTION_PROBABILITY
        ):
            return InputCheck(fault="uncertain_polarity")
        # A vertical flip differs from a half turn only in which side is on the left.
        is_side_certain = not (given.orientation.is_reflection or corrected.orientation.is_reflection) and (
            orientation is Orientation.IDENTITY or given.orientation_probability >= MIN_CORRECTION_PROBABILITY
        )
        return InputCheck(orientation=orientation, is_negative=is_negative, is_side_certain=is_side_certain)

    @torch.no_grad()
    def _predict(self, thumbnail: Image) -> _Prediction:
        logits = self._network(resize_to_tensor(thumbnail, THUMBNAIL_SIZE)[None])
        probabilities = dict(zip(Orientation, logits.corrections[0].softmax(0).tolist(), strict=True))
        orientation = max(probabilities, key=probabilities.__getitem__)
        swap_axes, flip_x, flip_y = orientation.steps
        mirrored = Orientation.from_steps(swap_axes, not flip_x, flip_y)
        scores = torch.cat([logits.not_frontal, self._network.compute_novelty(logits.features), logits.cut_off])
        return _Prediction(
            orientation,
            probabilities[orientation],
            probabilities[orientation] + probabilities[mirrored],
            logits.negative.sigmoid().item(),
            *(scores > self._network.thresholds).tolist(),
        )


@cache
def load_input_checker(path: Path) -> InputChecker:
    """The classifier always runs on the CPU in float32, so its decision does not depend on the model's device."""
    return InputChecker(InputNetwork.from_file(path))


def _is_upright(orientation: Orientation) -> bool:
    return orientation in (Orientation.IDENTITY, Orientation.FLIP_LEFT_RIGHT)
