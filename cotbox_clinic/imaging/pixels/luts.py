"""Modality, VOI and palette lookup tables (PS3.3 C.11 and C.7.9)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from cotbox_clinic.imaging.dicom.attributes import read_values
from cotbox_clinic.imaging.errors import DicomReadError

DISCRETE, LINEAR, INDIRECT = 0, 1, 2


@dataclass(frozen=True)
class LookupTable:
    """Replaces pydicom's LUT functions, which overflow on 8-bit and signed input and misread big-endian palettes."""

    entries: NDArray[Any]
    first: int
    bits: int

    def __call__(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Map `inputs`, clamped to the table's input range."""
        index = np.clip(inputs.astype(np.float64) - self.first, 0, len(self.entries) - 1)
        return self.entries[index.astype(np.intp)]


def read_lookup_table(
    item: Dataset, little_endian: bool, signed_input: bool, keyword_prefix: str = "LUT"
) -> LookupTable | None:
    """Read `keyword_prefix` + "Descriptor" and + "Data" from `item`. Return None if either is absent or empty."""
    descriptor = _to_uint16_array(read_values(item, f"{keyword_prefix}Descriptor"), little_endian)
    is_segmented = f"{keyword_prefix}Data" not in item and keyword_prefix != "LUT"
    words = _to_uint16_array(
        read_values(item, f"Segmented{keyword_prefix}Data" if is_segmented else f"{keyword_prefix}Data"), little_endian
    )
    if len(descriptor) != 3 or not len(words):
        return None
    entry_count, first, bits = int(descriptor[0]) or 65536, int(descriptor[1]), int(descriptor[2])
    if signed_input and first >= 32768:
        first -= 65536
    if (bits == 8) if is_segmented else (len(words) == (entry_count + 1) // 2 < entry_count):
        words = words.astype("<u2").view(np.uint8)
    entries = _expand_segments(words, entry_count) if is_segmented else words[:entry_count]
    if len(entries) < entry_count - 1:  # Some files declare the highest index as the entry count.
        raise DicomReadError(
            f"a lookup table has {len(entries):,} entries where its descriptor calls for {entry_count:,}"
        )
    return LookupTable(entries, first, max(bits if 8 <= bits <= 16 else 8, int(entries.max()).bit_length()))


def _to_uint16_array(values: list[Any], little_endian: bool) -> NDArray[np.uint16]:
    if values and isinstance(values[0], bytes):
        return np.frombuffer(values[0], "<u2" if little_endian else ">u2", len(values[0]) // 2).astype(np.uint16)
    return np.array(values, np.int64).astype(np.uint16)


def _expand_segments(words: NDArray[Any], entry_count: int) -> NDArray[np.uint16]:
    """Expand a segmented palette (PS3.3 C.7.9.2) to at most `entry_count` entries."""
    data: list[int] = words[: 8 * entry_count].tolist()
    entries: list[int] = []

    def add_segment(index: int) -> int:
        opcode, length = data[index : index + 2]
        if opcode == DISCRETE and length:
            entries.extend(data[index + 2 : index + 2 + length])
            return index + 2 + length
        if opcode == LINEAR and length and entries:
            entries.extend(np.linspace(entries[-1], data[index + 2], length + 1)[1:].round().astype(int).tolist())
            return index + 3
        raise DicomReadError("the segmented palette is damaged")

    index = 0
    while index + 2 < len(data) and len(entries) < entry_count:
        if data[index] != INDIRECT:
            index = add_segment(index)
            continue
        next_index = index + 2 + 4 // words.itemsize
        source_index = int.from_bytes(words[index + 2 : next_index].tobytes(), "little") // words.itemsize
        for _ in range(data[index + 1]):
            source_index = add_segment(source_index) if len(entries) < entry_count else source_index
        index = next_index
    return np.array(entries[:entry_count], np.uint16)


def map_pixels(table: NDArray[Any], min_value: int, pixels: NDArray[Any]) -> NDArray[Any]:
    """Return `table[pixels - min_value]` for 8-bit or 16-bit `pixels`, without an image-sized temporary array."""
    cells = pixels.view(f"u{pixels.itemsize}")
    full_table = np.zeros((256**pixels.itemsize, *table.shape[1:]), table.dtype)
    # Negative indices wrap as two's complement does.
    full_table[np.arange(min_value, min_value + len(table))] = table
    result = np.empty(pixels.shape + table.shape[1:], table.dtype)
    # numpy widens indices to 8 bytes, so chunks are sized to fit in the CPU cache.
    rows_per_chunk = 65536 // pixels.shape[1] + 1
    for row in range(0, len(pixels), rows_per_chunk):
        full_table.take(cells[row : row + rows_per_chunk], axis=0, out=result[row : row + rows_per_chunk], mode="clip")
    return result
