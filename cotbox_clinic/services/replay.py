"""Repeating a trail's inference on its stored image and settings, and comparing the results."""

import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from PIL.Image import Image
from sqlalchemy import Engine

from cotbox_clinic.audit import append_event, load_trail
from cotbox_clinic.audit.images import load_trail_image
from cotbox_clinic.audit.query.search import resolve_trail
from cotbox_clinic.database import begin_read_snapshot, begin_write_transaction
from cotbox_clinic.domain.inference import ModelSettings, Predictor
from cotbox_clinic.domain.trail import Trail
from cotbox_clinic.errors import ConflictError
from cotbox_clinic.services.model_loader import ModelLoader

# Confidences, losses and normalized box corners vary this much with the order of floating-point additions.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Difference:
    """The field names are keys of `audit replay --json`."""

    what: str
    then: object
    now: object


@dataclass(frozen=True)
class ReplayResult:
    differences: list[Difference]
    changed_since: list[Difference]
    """Differences in the model's identity and in library versions."""


def replay_trail(
    engine: Engine,
    id_prefix: str,
    settings: ModelSettings,
    overridden_keys: set[str],
    model_loader: ModelLoader,
    actor: str,
) -> tuple[str, ReplayResult]:
    """Replay the trail whose ID starts with `id_prefix`, log the event, and return the full ID and the result.

    The trail's model, grounder and precision replace those of `settings`, except for the `overridden_keys`.
    """
    with begin_read_snapshot(engine) as connection:
        trail_id = resolve_trail(connection, id_prefix)["trail_id"]
        trail, image = load_trail(connection, trail_id), load_trail_image(connection, trail_id)
    if not (trail and trail.model and trail.examination and image):
        raise ConflictError(f"Trail {trail_id} cannot be replayed: no model examined it, or its image was purged.")
    model = trail.model
    stored = {"name": model.source, "grounder": model.grounder and model.grounder.source, "precision": model.precision}
    settings = settings.model_copy(update={key: stored[key] for key in stored.keys() - overridden_keys})
    result = replay_inference(trail, image, model_loader(settings))
    with begin_write_transaction(engine) as connection:
        append_event(connection, "replay", {"same": not result.differences}, actor=actor, trail_id=trail_id)
    return trail_id, result


def replay_inference(trail: Trail, image: Image, predictor: Predictor) -> ReplayResult:
    assert trail.examination and trail.image and trail.model, "a trail with a stored image has these fields"
    repeated = predictor.predict_answer(image, trail.question, trail.image.kind, trail.examination.settings)
    versions = {name: _get_installed_version(name) for name in trail.versions}
    stored_environment = {"model": trail.model.model_dump(), "versions": trail.versions}
    current_environment = {"model": predictor.identity.model_dump(), "versions": versions}
    # Only the fields that the trail stored are compared. Without `reason_code`, `reason` has an older wording.
    fields = trail.examination.model_fields_set
    fields = fields if "reason_code" in fields else fields - {"reason"}
    stored, current = trail.examination.model_dump(include=fields), repeated.model_dump(include=fields)
    return ReplayResult(
        list(_find_differences("", stored, current)),
        list(_find_differences("", stored_environment, current_environment)),
    )


def _find_differences(path: str, stored: object, current: object) -> Iterator[Difference]:
    if isinstance(stored, tuple) and isinstance(current, tuple):
        stored, current = dict(enumerate(stored, 1)), dict(enumerate(current, 1))
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in stored | current:
            yield from _find_differences(f"{path}.{key}".lstrip("."), stored.get(key), current.get(key))
    elif isinstance(stored, float) and isinstance(current, float):
        if not math.isclose(stored, current, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield Difference(path, stored, current)
    elif stored != current:
        yield Difference(path, stored, current)


def _get_installed_version(name: str) -> str | None:
    try:
        return platform.python_version() if name == "python" else metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
