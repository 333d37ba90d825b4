"""Locating the elements of a data set (PS3.5 section 7) without parsing their values.

pydicom does not validate declared lengths or nesting depth, and eagerly builds every item of an undefined-length
sequence. This scan enforces the limits and detects truncation; pydicom then parses only the values that are used.
"""

from collections.abc import Iterator
from struct import Struct
from typing import BinaryIO, NamedTuple

from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from cotbox_clinic.imaging import limits
from cotbox_clinic.imaging.errors import DicomReadError, UnsupportedFileError

ITEM, ITEM_END, SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
PIXEL_DATA = 0x7FE00010
PIXEL_KEYWORDS = {PIXEL_DATA: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
UNDEFINED_LENGTH = 0xFFFFFFFF
LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
ANY_VR = frozenset(bytes([first, second]) for first in range(65, 91) for second in range(65, 91))
UNBOUNDED_END = 2**63


class ElementSpan(NamedTuple):
    """One top-level element. `start` and `length` are those of its value, without a closing delimiter."""

    tag: int
    vr: str | None
    start: int
    length: int
    items: list[int] | None
    """The offset of each item or fragment, or None if the value has none."""


class _MalformedElementError(DicomReadError):
    def __init__(self) -> None:
        super().__init__("the file is truncated or damaged")


class _ByteOrder:
    def __init__(self, prefix: str) -> None:
        self.unpack_explicit_header = Struct(prefix + "HH2sH").unpack_from
        self.unpack_implicit_header = Struct(prefix + "HHL").unpack_from
        self.unpack_long_length = Struct(prefix + "L").unpack_from
        self.item_tag = Struct(prefix + "HH").pack(0xFFFE, 0xE000)


LITTLE_ENDIAN, BIG_ENDIAN = _ByteOrder("<"), _ByteOrder(">")


class ElementScanner:
    def __init__(self, stream: BinaryIO, little_endian: bool, deflated: bool = False) -> None:
        self._deflated = deflated
        self._order = LITTLE_ENDIAN if little_endian else BIG_ENDIAN
        self._stream, self._block, self._block_offset = stream, b"", 0
        self._element_count = 0

    def _load_block(self, offset: int) -> int:
        """Buffer at least 16 bytes from `offset`, or up to the end of the file, and return their index in the block."""
        index = offset - self._block_offset
        if not 0 <= index <= len(self._block) - 16:
            buffered = self._block[index:] if index >= 0 else b""
            self._stream.seek(offset + len(buffered))
            self._block, self._block_offset, index = buffered + self._stream.read(8192), offset, 0
        return index

    def peek_bytes(self, offset: int, size: int) -> bytes:
        index = self._load_block(offset)
        return self._block[index : index + size]

    def is_implicit(self, offset: int) -> bool:
        """Detect implicit VR from the element at `offset`, as pydicom does: the transfer syntax may be wrong."""
        return self.peek_bytes(offset, 6)[4:] not in ANY_VR

    def _read_element_header(self, offset: int, implicit: bool) -> tuple[int, bytes | None, int, int]:
        """Return the tag, VR, declared length and value offset of the element at `offset`."""
        self._element_count += 1
        if self._element_count > limits.MAX_ELEMENT_COUNT:
            raise UnsupportedFileError(f"it has more than the limit of {limits.MAX_ELEMENT_COUNT:,} elements and items")
        index = self._load_block(offset)
        block = self._block
        if index + 8 > len(block):
            raise _MalformedElementError
        if not implicit:
            group, element, vr, length = self._order.unpack_explicit_header(block, index)
            if group != 0xFFFE and vr in ANY_VR:
                if vr not in LONG_VRS:
                    return group << 16 | element, vr, length, offset + 8
                if index + 12 > len(block):
                    raise _MalformedElementError
                return group << 16 | element, vr, self._order.unpack_long_length(block, index + 8)[0], offset + 12
        group, element, length = self._order.unpack_implicit_header(block, index)
        return group << 16 | element, None, length, offset + 8

    def iterate_spans(self, offset: int, implicit: bool, group: bytes = b"") -> Iterator[ElementSpan]:
        """Yield the elements from `offset` up to and including the pixel data, while their tags start with `group`."""
        for _ in range(limits.MAX_TOP_LEVEL_ELEMENT_COUNT):
            head = self.peek_bytes(offset, 8)
            if not (len(head) == 8 and any(head) and head.startswith(group)):
                return
            tag, vr, length, start = self._read_element_header(offset, implicit)
            if tag in PIXEL_KEYWORDS and length != UNDEFINED_LENGTH:
                items, end = None, start + length
            else:
                items, end = self._skip_value(tag, vr, length, start, implicit, 1)
            if length == UNDEFINED_LENGTH:
                length = end - start - 8
                vr = vr if _is_encapsulated(tag, vr) else b"SQ"
            yield ElementSpan(tag, vr.decode() if vr else None, start, length, items)
            if tag in PIXEL_KEYWORDS:
                return
            offset = end
        raise UnsupportedFileError(
            f"it has more than the limit of {limits.MAX_TOP_LEVEL_ELEMENT_COUNT:,} top-level elements"
        )

    def _skip_value(
        self, tag: int, vr: bytes | None, length: int, start: int, implicit: bool, depth: int
    ) -> tuple[list[int] | None, int]:
        """Return the offsets of the value's items, if it has any, and its end offset."""
        if length == UNDEFINED_LENGTH and _is_encapsulated(tag, vr):
            return self._skip_fragments(start)
        if start + (0 if length == UNDEFINED_LENGTH else length) > limits.MAX_HEADER_BYTES:
            raise DicomReadError(
                f"its header is damaged, or longer than the limit of {limits.MAX_HEADER_BYTES >> 20} MiB"
            )
        if length == UNDEFINED_LENGTH:
            # A sequence of VR UN is implicit VR little endian in every transfer syntax (PS3.5 6.2.2).
            outer_order = self._order
            self._order = LITTLE_ENDIAN if vr == b"UN" and self.peek_bytes(start, 2) == b"\xfe\xff" else outer_order
            try:
                return self._skip_items(start, UNBOUNDED_END, implicit, depth)
            finally:
                self._order = outer_order
        if length >= 8 and (vr == b"SQ" or (vr in (None, b"UN") and self.peek_bytes(start, 4) == self._order.item_tag)):
            try:
                return self._skip_items(start, start + length, implicit, depth)[0], start + length
            except _MalformedElementError:
                pass  # The length is defined, so the following elements are still readable.
        return None, start + length

    def _skip_items(self, offset: int, end: int, implicit: bool, depth: int) -> tuple[list[int], int]:
        if depth > limits.MAX_NESTING_DEPTH:
            raise UnsupportedFileError(f"its sequences are nested deeper than the limit of {limits.MAX_NESTING_DEPTH}")
        items: list[int] = []
        while offset < end:
            tag, _, length, start = self._read_element_header(offset, implicit=True)
            if tag == SEQUENCE_END:
                return items, start
            items.append(offset)
            item_end = end if length == UNDEFINED_LENGTH else min(end, start + length)
            offset = start if length == 0 else self._skip_item(start, item_end, implicit, depth)
        return items, offset

    def _skip_item(self, offset: int, end: int, implicit: bool, depth: int) -> int:
        implicit = implicit or self.is_implicit(offset)
        while offset < end:
            tag, vr, length, start = self._read_element_header(offset, implicit)
            if tag == ITEM_END:
                return start
            offset = self._skip_value(tag, vr, length, start, implicit, depth + 1)[1]
        return offset

    def _skip_fragments(self, offset: int) -> tuple[list[int], int]:
        if self._deflated:  # Fragments are invalid here, and skipping them would inflate them all.
            raise _MalformedElementError
        fragments: list[int] = []
        while len(self.peek_bytes(offset, 8)) == 8:
            tag, _, length, start = self._read_element_header(offset, implicit=True)
            if tag == SEQUENCE_END:
                return fragments, start
            if tag != ITEM:
                raise _MalformedElementError
            fragments.append(offset)
            offset = start + length
        # Without a delimiter the last fragment may be truncated. The caller compares its end with the file size.
        return fragments, offset + 8


def _is_encapsulated(tag: int, vr: bytes | None) -> bool:
    return tag == PIXEL_DATA or vr in (b"OB", b"OW")
