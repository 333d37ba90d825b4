"""A seekable reader of a deflated data set, which inflates one block at a time."""

import io
import zlib
from typing import BinaryIO

from cotbox_clinic.imaging import limits
from cotbox_clinic.imaging.errors import UnsupportedFileError

BLOCK_BYTES = 256 * 1024


class InflatingReader(io.BufferedIOBase):
    """Offset 0 is the current position of `source`. Reading at an earlier offset restarts the decompression."""

    def __init__(self, source: BinaryIO) -> None:
        self._source, self._start = source, source.tell()
        self._position = 0
        self._rewind()

    def _rewind(self) -> None:
        self._source.seek(self._start)
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._inflated_count = 0

    def _inflate_block(self, size: int) -> bytes:
        """Return at most `size` further bytes, or b"" at the end of the stream."""
        while not self._inflater.eof:
            deflated = self._inflater.unconsumed_tail or self._source.read(BLOCK_BYTES)
            block = self._inflater.decompress(deflated, min(size, BLOCK_BYTES))
            self._inflated_count += len(block)
            if block or not deflated:
                return block
        return b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        if position > limits.MAX_INFLATED_BYTES:
            raise UnsupportedFileError(f"it inflates to more than the limit of {limits.MAX_INFLATED_BYTES >> 20:,} MiB")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            raise io.UnsupportedOperation(f"size must be non-negative; got {size}")
        if self._position < self._inflated_count:
            self._rewind()
        while self._inflated_count < self._position:
            if not self._inflate_block(self._position - self._inflated_count):
                return b""
        data = io.BytesIO()
        while data.tell() < size and (block := self._inflate_block(size - data.tell())):
            data.write(block)
        self._position = self._inflated_count
        return data.getvalue()
