"""The child process that runs the native codecs. It imports nothing from the package, so that it starts quickly.

It reads pickled `(function_name, arguments)` requests from standard input, and replies with an array or an error
message.
"""

import faulthandler
import io
import os
import pickle
import struct
import sys
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

THREAD_COUNT = min(4, os.cpu_count() or 1)


def decode_jpeg(data: bytes, sample_count: int) -> NDArray[Any]:
    """Return the components as coded: libjpeg converts nothing if the input and output color spaces are equal."""
    color_space = "RGB" if sample_count == 3 else None
    return imagecodecs.jpeg8_decode(data, colorspace=color_space, outcolorspace=color_space)


def decode_jpeg_ls(data: bytes) -> NDArray[Any]:
    return imagecodecs.jpegls_decode(data)


def decode_jpeg_2000(data: bytes) -> NDArray[Any]:
    return imagecodecs.jpeg2k_decode(data, planar=False, numthreads=THREAD_COUNT)


def decode_jpeg_xl(data: bytes) -> NDArray[Any]:
    return imagecodecs.jpegxl_decode(data, 0, keeporientation=True)


def decode_reduced_jpeg_2000(data: bytes, reduction_level: int, precision: int, signed: bool) -> NDArray[Any]:
    from PIL import Jpeg2KImagePlugin  # Only Pillow offers OpenJPEG's reduced decoding.

    image = Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data))
    image.reduce = reduction_level
    image.load()
    # Pillow makes the values unsigned and scales them to fill their cells.
    cells = np.asarray(image)
    pixels: NDArray[Any] = cells >> (8 * cells.itemsize - precision)
    if signed:
        pixels -= 1 << (precision - 1)
    return pixels


def decode_run_length(data: bytes, pixel_count: int) -> NDArray[np.uint8]:
    """Return one row of `pixel_count` bytes for each segment (PS3.5 annex G)."""
    segment_count, *offsets = struct.unpack_from("<16L", data)
    starts = offsets[:segment_count]
    planes = []
    for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
        try:
            plane = imagecodecs.packbits_decode(data[start:end])
        except imagecodecs.PackbitsError:  # Some encoders pad a segment with a non-zero byte.
            plane = imagecodecs.packbits_decode(data[start:end][:-1])
        if not pixel_count <= len(plane) <= pixel_count + 8:  # Allows for padding.
            raise ValueError(f"a segment has {len(plane):,} bytes where the header calls for {pixel_count:,}")
        planes.append(np.frombuffer(plane, np.uint8, pixel_count))
    return np.stack(planes)


CODECS: dict[str, Any] = {
    codec.__name__: codec
    for codec in (
        decode_jpeg,
        decode_jpeg_ls,
        decode_jpeg_2000,
        decode_jpeg_xl,
        decode_reduced_jpeg_2000,
        decode_run_length,
    )
}


def serve_requests(timeout_seconds: float, max_memory_bytes: int) -> None:
    os.environ["OPJ_NUM_THREADS"] = str(THREAD_COUNT)  # Pillow has no argument for it.
    if sys.platform == "linux":
        import resource

        inherited = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([max_memory_bytes, *inherited]),) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would contain patient data.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Some codecs write to standard output.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        codec, arguments = pickle.load(requests)
        # Exits on a hang even if the parent was killed.
        faulthandler.dump_traceback_later(2 * timeout_seconds, exit=True)
        try:
            reply = np.ascontiguousarray(CODECS[codec](*arguments))
        except Exception as error:
            pickle.dump(str(error) or type(error).__name__, replies)
        else:
            pickle.dump(reply, replies, protocol=5)
            del reply
        replies.flush()
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]), int(sys.argv[2]))
