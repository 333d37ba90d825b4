"""The audit trail: tables, hash chain, queries and export."""

from cotbox_clinic.audit.chain.append import append_event
from cotbox_clinic.audit.trails import append_trail, load_trail

__all__ = ["append_event", "append_trail", "load_trail"]
