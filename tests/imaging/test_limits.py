"""With a 1 GB address space limit, oversized files are rejected and the largest real files are read."""

import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from cotbox_clinic.imaging import limits
from tests.imaging.encoding import encapsulate_frames
from tests.support import dicom_factories

UNDEFINED = 0xFFFFFFFF
OPEN_ITEM = struct.pack("<HHL", 0xFFFE, 0xE000, UNDEFINED)
EMPTY_ITEM = struct.pack("<HHL", 0xFFFE, 0xE000, 0)


def run_with_memory_limit(*arguments):
    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    command = [sys.executable, "-m", "tests.support.fake_model", *map(str, arguments)]
    return subprocess.run(
        command, preexec_fn=set_memory_limit, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )


def encode_element_header(group, element, vr, length):
    return struct.pack("<HH2sxxL", group, element, vr, length)


def write_header_and_tail(path, tail, **attributes):
    """Write an image's header without pixel data, followed by the bytes `tail`."""
    dicom_factories.save_dataset(dicom_factories.make_radiograph(PixelData=None, **attributes), path)
    with path.open("ab") as file:
        file.write(tail)


def write_deflated_file(path, tail, megabytes, **attributes):
    write_header_and_tail(path, tail, **attributes)
    content = path.read_bytes()
    start = 144 + int.from_bytes(content[140:144], "little")
    file_meta = content[:start].replace(b"\x14\x001.2.840.10008.1.2.1\0", b"\x16\x001.2.840.10008.1.2.1.99")
    compressor = zlib.compressobj(wbits=-15)
    deflated_header = compressor.compress(content[start:]) + compressor.flush(zlib.Z_FULL_FLUSH)
    zeros = compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(file_meta + deflated_header + zeros * megabytes + compressor.flush())


def write_oversized_codestream(path):
    stream = bytearray(imagecodecs.jpeg2k_encode(dicom_factories.make_gradient(), codecformat="j2k"))
    stream[8:16] = struct.pack(">LL", 60000, 60000)
    dicom_factories.save_dataset(
        encapsulate_frames(dicom_factories.make_radiograph(), uid.JPEG2000Lossless, stream), path
    )


OVER_LIMIT_WRITERS = {
    "pixels are over the limit": lambda path: dicom_factories.save_dataset(
        dicom_factories.make_radiograph(Rows=60000, Columns=60000), path
    ),
    "frames are over the limit": lambda path: dicom_factories.save_dataset(
        dicom_factories.make_radiograph(NumberOfFrames=2**31 - 1), path
    ),
    "60000 x 60000 x 1 where": write_oversized_codestream,
    "nested deeper": lambda path: write_header_and_tail(
        path, (encode_element_header(0x40, 0xA730, b"SQ", UNDEFINED) + OPEN_ITEM) * 5000
    ),
    "elements and items": lambda path: write_header_and_tail(
        path, encode_element_header(0x40, 0xA730, b"SQ", UNDEFINED) + EMPTY_ITEM * (limits.MAX_ELEMENT_COUNT + 1)
    ),
    "top-level elements": lambda path: write_header_and_tail(
        path, encode_element_header(0x42, 0x11, b"OB", 0) * limits.MAX_TOP_LEVEL_ELEMENT_COUNT
    ),
    "longer than the limit": lambda path: write_deflated_file(
        path, encode_element_header(0x42, 0x11, b"OB", 3 << 30), 3 << 10
    ),
    "inflates to more": lambda path: write_deflated_file(
        path, encode_element_header(0x7FE0, 0x10, b"OW", 3 << 30), 3 << 10, Rows=1024, Columns=1024, NumberOfFrames=1536
    ),
}


@pytest.mark.parametrize("reason", OVER_LIMIT_WRITERS)
def test_file_over_limit_is_rejected(tmp_path, reason):
    OVER_LIMIT_WRITERS[reason](tmp_path / "over.dcm")
    completed = run_with_memory_limit("ask", tmp_path / "over.dcm", "is there effusion?")
    assert completed.returncode == 1
    assert reason in completed.stderr and len(completed.stderr.splitlines()) == 1


def test_frame_of_two_gigabyte_tomosynthesis_is_rendered(tmp_path):
    path, frame = tmp_path / "tomosynthesis.dcm", dicom_factories.make_gradient(4700, 3100, patch=(100, 200, 300, 400))
    write_header_and_tail(
        path, encode_element_header(0x7FE0, 0x10, b"OW", 72 * frame.nbytes), Rows=4700, Columns=3100, NumberOfFrames=72
    )
    with path.open("r+b") as file:
        file.seek(71 * frame.nbytes, 2)  # The file is sparse, so the other frames use no disk space.
        file.write(frame.tobytes())
    assert run_with_memory_limit("render", path, "--frame", 72, "--out", tmp_path / "frame.png").stderr == ""
    assert ((np.asarray(Image.open(tmp_path / "frame.png")) == 255) == (frame == dicom_factories.PATCH_VALUE)).all()
