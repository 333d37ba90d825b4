"""Lossless storage of the rendered images that the model received, deduplicated per patient and study."""

import hashlib
import io
import secrets
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, Connection, select

from cotbox_clinic.audit.chain.append import hash_values
from cotbox_clinic.audit.tables import erasures, head, records, views

if TYPE_CHECKING:
    from PIL.Image import Image


def hash_stored_image(salt: str, content_key: str, png: bytes) -> str:
    return hash_values([salt, content_key, hashlib.sha256(png).hexdigest()])


def store_image(connection: Connection, image: "Image", patient_id: str, study_uid: str) -> str:
    """Store `image` unless it is already stored, and return its salted hash."""
    # The key includes the patient, so that a purge never deletes another patient's identical image.
    content_key = hash_values([patient_id, study_uid, image.size, hashlib.sha256(image.tobytes()).hexdigest()])
    connection.execute(select(head).with_for_update())  # Prevents concurrent inserts of the same image.
    if existing_hash := connection.scalar(select(views.c.sha256).where(views.c.content_key == content_key)):
        return str(existing_hash)
    row = {"salt": secrets.token_hex(16), "content_key": content_key}
    png = _encode_png(image)
    sha256 = hash_stored_image(**row, png=png)
    connection.execute(views.insert(), {**row, "png": png, "sha256": sha256})
    return sha256


def load_image_png(connection: Connection, trail_id: str) -> bytes | None:
    """Return None if the trail has no image or was purged."""
    png: bytes | None = connection.scalar(
        select(views.c.png)
        .join(records, records.c.view_sha256 == views.c.sha256)
        .where(records.c.trail_id == trail_id, records.c.kind == "trail")
        .where(_build_not_erased_condition())
    )
    return png


def build_image_in_use_condition() -> ColumnElement[bool]:
    """Match the rows of `views` that an unpurged trail references."""
    return (
        select(records.c.position)
        .where(records.c.view_sha256 == views.c.sha256, _build_not_erased_condition())
        .exists()
    )


def load_trail_image(connection: Connection, trail_id: str) -> "Image | None":
    from PIL import Image

    png = load_image_png(connection, trail_id)
    return None if png is None else Image.open(io.BytesIO(png)).convert("RGB")


def _build_not_erased_condition() -> ColumnElement[bool]:
    return ~select(erasures).where(erasures.c.position == records.c.position).exists()


def _encode_png(image: "Image") -> bytes:
    red, green, blue = image.convert("RGB").split()
    is_grayscale = red.tobytes() == green.tobytes() == blue.tobytes()
    buffer = io.BytesIO()
    (red if is_grayscale else image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
