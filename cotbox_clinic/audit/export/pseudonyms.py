"""Patient pseudonyms: an HMAC under a per-database key, and so stable across exports."""

import hmac
import json
import secrets

from sqlalchemy import Connection, select

from cotbox_clinic.audit.chain.append import JsonObject, append_event, to_json
from cotbox_clinic.audit.tables import records


def get_or_create_pseudonym_key(connection: Connection) -> bytes:
    """Requires a write transaction. The key is stored in the chain, so that a change fails verification."""
    query = select(records.c.details).where(records.c.kind == "pseudonym_key").order_by(records.c.position).limit(1)
    if details := connection.scalar(query):
        return bytes.fromhex(json.loads(details)["key"])
    key = secrets.token_bytes(32)
    append_event(connection, "pseudonym_key", {"key": key.hex()})
    return key


def compute_pseudonym(key: bytes, subject: JsonObject) -> str | None:
    """Use the patient ID, or else the study UID or the pixel hash. Return None if `subject` has none of them."""
    identifier = subject.get("patient_id") or subject.get("study_instance_uid") or subject.get("pixel_sha256")
    return hmac.digest(key, to_json(identifier).encode(), "sha256").hex()[:20] if identifier else None
