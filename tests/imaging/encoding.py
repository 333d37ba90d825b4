"""Transcoding of synthetic files, and DCMTK as the independent renderer."""

import io
import subprocess

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.encaps import encapsulate

from tests.support.prerequisites import require_executable


def encapsulate_frames(dataset, syntax, *frames, **options):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([bytes(frame) for frame in frames], **options)
    dataset["PixelData"].VR = "OB"
    dataset["PixelData"].is_undefined_length = True
    return dataset


def convert_with_dcmtk(path, command):
    """Convert `path` with a DCMTK `command`, such as "dcmcjpeg +eb", and return the new path."""
    name, *options = command.split()
    target = path.with_name(f"converted-{path.name}")
    subprocess.run([require_executable(name), *options, path, target], check=True, capture_output=True)
    return target


def render_with_dcmtk(path, *options):
    command = [require_executable("dcmj2pnm"), "-O", *options, "+op", path]
    return Image.open(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))


def compute_differences(actual, expected):
    assert actual.size == expected.size
    return np.abs(np.asarray(actual.convert("RGB"), np.int16) - np.asarray(expected.convert("RGB")))


def make_lookup_table(entries, first, bits):
    table = Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW", np.asarray(entries).astype("<u2").tobytes())
    return table
