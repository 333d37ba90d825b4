"""A model without torch, for tests of everything around the model. It says "yes" to a small bright patch and boxes it.

`python -m tests.support.fake_model ARGS` is `cotbox-clinic ARGS` with this model.
COTBOX_TEST_SECONDS is the duration of each question. If the file COTBOX_TEST_HANG exists, the next question deletes it
and blocks forever.
"""

import os
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np

from cotbox_clinic.domain.boxes import NormalizedBox, PixelBox
from cotbox_clinic.domain.inference import (
    BaselinePrediction,
    EpisodeSettings,
    Epoch,
    InferenceResult,
    InputCheck,
    ModelIdentity,
)


class FakePredictor:
    def __init__(self, calibrated=True):
        self.settings = EpisodeSettings(epochs=3)
        self.identity = ModelIdentity(
            name="patch-finder",
            weights="none",
            revision="1",
            adapter_sha256="0" * 64,
            precision="float32",
            device="cpu",
            calibrated=calibrated,
        )

    def select_predictor(self, view, question, kind):
        return self

    def get_out_of_scope_reason(self, view, kind):
        return "this model is not for ultrasound" if kind.modality == "US" else None

    def predict_baseline(self, view, question):
        has_patch = self.find_bright_patch(view) is not None
        return BaselinePrediction(
            answer="yes" if has_patch else "no", probability=0.95, yes_probability=0.95 if has_patch else 0.05
        )

    def predict_answer(self, view, question, kind, settings=None, on_epoch=None):
        settings = settings or self.settings
        if reason := self.get_out_of_scope_reason(view, kind):
            empty_fields = dict.fromkeys(["raw_answer", "confidence", "box", "unadapted"])
            return InferenceResult(status="out_of_scope", reason=reason, epochs=(), settings=settings, **empty_fields)
        if (hang_path := Path(os.environ.get("COTBOX_TEST_HANG", ""))).is_file():
            hang_path.unlink()
            threading.Event().wait()
        busy_until = time.monotonic() + float(os.environ.get("COTBOX_TEST_SECONDS", 0))
        while time.monotonic() < busy_until:
            np.ones((200, 200)) @ np.ones((200, 200))
        prediction = self.predict_baseline(view, question)
        box = self.find_bright_patch(view) or NormalizedBox(0.25, 0.25, 0.75, 0.75)
        teacher_answers = dict.fromkeys(["teacher_on_image", "teacher_on_crop"], prediction.answer)
        epoch = Epoch(box=box, crop_box=box, box_loss=0.5, answer_loss=0.1, **teacher_answers)
        for _ in range(settings.epochs if on_epoch else 0):
            on_epoch(epoch)
        is_uncertain = "unsure" in question
        return InferenceResult(
            status="indeterminate" if is_uncertain else "answered",
            reason="confidence 0.55 is under the threshold" if is_uncertain else None,
            reason_code="low_confidence" if is_uncertain else None,
            raw_answer=prediction.answer,
            confidence=(0.55 if is_uncertain else 0.93) if self.identity.calibrated else None,
            box=box,
            unadapted=prediction,
            epochs=(epoch,) * settings.epochs,
            settings=settings,
        )

    @staticmethod
    def find_bright_patch(view):
        bright = np.asarray(view.convert("L")) > 240
        if not 0 < bright.mean() < 0.25:
            return None
        rows, columns = np.nonzero(bright)
        box = PixelBox(int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1)
        return box.to_normalized(*view.size)


class FakeChestPredictor(FakePredictor):
    """Adds a probability, side boxes and an input check. A narrow view is lateral, and a short view is cut off."""

    def __init__(self):
        super().__init__()
        self.identity = self.identity.model_copy(update={"name": "fake-chest", "adapter_sha256": "1" * 64})

    def predict_answer(self, view, question, kind, settings=None, on_epoch=None):
        result = super().predict_answer(view, question, kind, settings, on_epoch)
        fault = (
            "not_frontal_chest" if view.width < view.height else "lungs_cut_off" if view.height < view.width else None
        )
        if fault:
            cleared = dict.fromkeys(["raw_answer", "confidence", "box", "unadapted"])
            update = {"status": "out_of_scope", "reason": fault.replace("_", " "), "reason_code": fault, **cleared}
        else:
            update = {"probability": result.unadapted.yes_probability, "side_boxes": self.find_side_boxes(view)}
        return result.model_copy(
            update={"finding": "pleural_effusion", "input_check": InputCheck(fault=fault), **update}
        )

    def find_side_boxes(self, view):
        halves = {"right": 0, "left": 0.5}
        boxes = {
            side: self.find_bright_patch(view.crop((x * view.width, 0, (x + 0.5) * view.width, view.height)))
            for side, x in halves.items()
        }
        return {
            side: NormalizedBox(halves[side] + box.x1 / 2, box.y1, halves[side] + box.x2 / 2, box.y2)
            for side, box in boxes.items()
            if box
        }


class FakeRouter:
    """Selects FakeChestPredictor for a question about effusion, and FakePredictor for any other."""

    def __init__(self):
        self.chest, self.general = FakeChestPredictor(), FakePredictor()
        self.identity = self.general.identity.model_copy(update={"name": "router"})

    def select_predictor(self, view, question, kind):
        return self.chest if "effusion" in question else self.general


def create_loading_module():
    """Return a fake of `cotbox_clinic.models.loading`, which also knows the models "uncalibrated" and "router"."""
    module = types.ModuleType("cotbox_clinic.models.loading")
    module.load_predictor = lambda choice: (
        FakeRouter() if choice.name == "router" else FakePredictor(calibrated=choice.name != "uncalibrated")
    )
    return module


if __name__ == "__main__":
    from cotbox_clinic.cli import main

    sys.modules["cotbox_clinic.models.loading"] = create_loading_module()
    main()
