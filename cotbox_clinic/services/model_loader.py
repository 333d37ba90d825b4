"""The default model loader, and the type of those that callers inject. Importing this module imports no torch."""

from collections.abc import Callable

from cotbox_clinic.domain.inference import ModelSettings, Predictor

ModelLoader = Callable[[ModelSettings], Predictor]


def load_model(settings: ModelSettings) -> Predictor:
    from cotbox_clinic.models.loading import load_predictor

    return load_predictor(settings)
