"""A lenient decoder for the A-ASSOCIATE-RQ PDU (PS3.8 9.3.2).

pynetdicom's decoder validates every field, and so refuses requests that real equipment sends and DCMTK accepts. This
one decodes only what the acceptor uses: the calling AE title and the presentation contexts.
"""

import re
import struct
from collections.abc import Iterator

from pydicom.uid import UID
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext

# Offsets in the PDU after its 6-byte header.
AE_TITLES, CALLING_AE_TITLE, VARIABLE_ITEMS = slice(4, 36), slice(20, 36), slice(68, None)
PRESENTATION_CONTEXT_ITEM, ABSTRACT_SYNTAX_ITEM, TRANSFER_SYNTAX_ITEM = 0x20, 0x30, 0x40


def decode_request(body: bytes) -> A_ASSOCIATE:
    """Decode `body`, the PDU without its header. A context whose abstract syntax is not a UID has None instead.

    Raises:
        ValueError: An item is truncated, a context ID is invalid, or there is no presentation context.
    """
    items = _iterate_items(body[VARIABLE_ITEMS])
    contexts = [_decode_context(value) for item_type, value in items if item_type == PRESENTATION_CONTEXT_ITEM]
    if not contexts:
        raise ValueError("no presentation context item")
    request = A_ASSOCIATE()
    request.calling_ae_title = re.sub(r"[^ -\[\]-~]", "?", _decode_text(body[CALLING_AE_TITLE])) or "?"
    # The setter of this property drops each context that has no abstract syntax, which must still get a result.
    request.presentation_context_definition_list.extend(contexts)
    return request


def _decode_context(value: bytes) -> PresentationContext:
    context = PresentationContext()
    context.context_id = int.from_bytes(value[:1])
    for item_type, encoded in _iterate_items(value[4:]):
        if re.fullmatch(r"[!-~]{1,64}", text := _decode_text(encoded)):
            if item_type == ABSTRACT_SYNTAX_ITEM:
                context.abstract_syntax = UID(text)
            elif item_type == TRANSFER_SYNTAX_ITEM:
                context.add_transfer_syntax(UID(text))
    return context


def _iterate_items(encoded: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + 4 <= len(encoded):
        item_type, length = struct.unpack_from(">BxH", encoded, offset)
        offset += 4 + length
        if offset > len(encoded):
            raise ValueError(f"the length {length} of item type 0x{item_type:02X} exceeds the enclosing data")
        yield item_type, encoded[offset - length : offset]


def _decode_text(encoded: bytes) -> str:
    """The value ends at the first NUL, as a C string does."""
    return encoded.partition(b"\0")[0].decode("latin-1").strip(" ")
