"""Normalization of text and times for indexed columns. The results are stored and hashed: do not change them."""

import re
import unicodedata
from datetime import UTC, datetime

# PostgreSQL refuses an index entry of more than about 2,700 bytes.
MAX_KEY_LENGTH = 500


def sanitize_key(text: str) -> str:
    """Truncate to `MAX_KEY_LENGTH`, and replace the NULs and lone surrogates that databases reject."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text[:MAX_KEY_LENGTH])


def normalize_identifier(text: str) -> str:
    return sanitize_key(" ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def normalize_phrase(text: str) -> str:
    """Map "Is there  effusion?" and "is there effusion" to the same key."""
    return normalize_identifier(text).rstrip("?.! ")


def normalize_person_name(name: str) -> str:
    """Map "Müller^Jo", "MULLER, JO" and "muller jo" to the same key."""
    unaccented = "".join(
        c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c) and c not in "'\u2019"
    )
    return normalize_identifier(re.sub(r"[\W_]", " ", unaccented))


def format_timestamp(value: datetime) -> str:
    return value.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
