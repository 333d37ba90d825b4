"""Transforms between the rendered stored pixels and a model's input image, for any predictor."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL.Image import Image
from PIL.ImageOps import invert

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.header import HeaderFacts
from cotbox_clinic.domain.inference import Epoch, ImageMetadata, InferenceResult, InputCheck
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.models.cache import LruCache, compute_pixel_key


@dataclass(frozen=True)
class PreparedView:
    image: Image
    """In the conventional display orientation, with the input check's corrections applied."""
    header_orientation: Orientation
    input_check: InputCheck | None = None

    def restore_box(self, box: NormalizedBox) -> NormalizedBox:
        """Return the box in the original view that covers the same pixels as `box` in `image`."""
        if self.input_check:
            box = self.input_check.orientation.inverse.transform_box(box)
        return self.header_orientation.inverse.transform_box(box)

    def restore_epoch(self, epoch: Epoch) -> Epoch:
        boxes = {"box": epoch.box, "crop_box": epoch.crop_box}
        return epoch.model_copy(update={name: self.restore_box(box) for name, box in boxes.items() if box})

    def restore_result(self, result: InferenceResult) -> InferenceResult:
        """Return `result` with the input check recorded and every box in the original view.

        `side_boxes` is emptied if the image may be mirrored.
        """
        side_boxes = result.side_boxes if not self.input_check or self.input_check.is_side_certain else {}
        return result.model_copy(
            update={
                "box": result.box and self.restore_box(result.box),
                "side_boxes": {side: self.restore_box(box) for side, box in side_boxes.items()},
                "epochs": tuple(map(self.restore_epoch, result.epochs)),
                "input_check": self.input_check,
            }
        )


class ViewPreparer:
    def __init__(self, check_input: Callable[[Image], InputCheck] | None = None) -> None:
        self._check_input = check_input
        self._checks: LruCache[InputCheck] = LruCache(capacity=8)

    def prepare_view(
        self, view: Image, kind: ImageMetadata, is_chest_radiograph: Callable[[Image], bool] | None = None
    ) -> PreparedView:
        """Apply the header's orientation and, to a chest radiograph, the input check and its corrections.

        Args:
            view: The rendering of the stored pixels, neither rotated nor flipped.
            kind: The header's description of the image.
            is_chest_radiograph: Classifies the corrected image if the header states no modality or no body part. If
                it returns False, the check is discarded. If it is None, such an image counts as a chest radiograph.
        """
        image = kind.orientation.transform_image(view)
        unchecked = PreparedView(image, kind.orientation)
        header, check_input = HeaderFacts.from_metadata(kind), self._check_input
        stated = {header.check_value("radiograph"), header.check_value("chest")}
        if check_input is None or False in stated:
            return unchecked
        check = self._checks.get_or_compute(compute_pixel_key(image), lambda: check_input(image))
        corrected = check.orientation.transform_image(invert(image) if check.is_negative else image)
        if None in stated and is_chest_radiograph and not is_chest_radiograph(corrected):
            return unchecked
        return PreparedView(corrected, kind.orientation, check)
