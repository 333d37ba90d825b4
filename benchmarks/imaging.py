"""Rendering time compared with plain pydicom, and a long series compared with one a tenth as long.

python benchmarks/imaging.py [FILE...] [--repeats N] [--slices N] [--json]

Without FILE, synthetic files of clinical sizes are used. Both renderers end by resizing to the default model's input
size. The decoder process is already running when a frame is timed, as in the node; its startup has its own row.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from timing import (
    build_comparison_row,
    build_single_row,
    measure_alternately,
    measure_comparison_row,
    measure_seconds,
    print_rows,
)

from cotbox_clinic.imaging.dicom.reader import tolerate_invalid_values
from cotbox_clinic.imaging.pixels.decoder_client import DecoderClient
from cotbox_clinic.imaging.rendering import render_frame

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.imaging.encoding import encapsulate_frames  # noqa: E402
from tests.imaging.whole_series import measure_in_subprocess  # noqa: E402
from tests.support import dicom_factories  # noqa: E402

MODEL_INPUT_SIZE = 384, 384


def generate_pixels(rows, columns, seed=0):
    """Return smooth 12-bit shapes with noise, which compress about as well as a radiograph."""
    generator = np.random.default_rng(seed)
    shapes = Image.fromarray(generator.uniform(400, 3600, (24, 24)).astype(np.float32)).resize((columns, rows))
    return (np.asarray(shapes) + 12 * generator.standard_normal((rows, columns), np.float32)).clip(0, 4095).astype("u2")


def write_synthetic_files(directory, scale):
    def make_grayscale_image(pixels):
        return dicom_factories.make_image(pixels, BitsStored=12, WindowCenter=2000, WindowWidth=3000)

    chest, breast = (
        generate_pixels(int(3000 * scale), int(2500 * scale)),
        generate_pixels(int(4700 * scale), int(3100 * scale)),
    )
    echo = np.stack([generate_pixels(600, 800, seed) >> 4 for seed in range(3)], axis=-1).astype(np.uint8)
    cine = dicom_factories.make_image(echo[None], color=True, PhotometricInterpretation="YBR_FULL_422")
    frame_count = max(2, int(60 * scale))
    cine = dicom_factories.set_attributes(
        encapsulate_frames(cine, uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(echo)), NumberOfFrames=frame_count
    )
    cine.PixelData = encapsulate([get_frame(cine.PixelData, 0)] * frame_count)
    datasets = {
        "large radiograph": make_grayscale_image(chest),
        "JPEG 2000 radiograph": encapsulate_frames(
            make_grayscale_image(chest),
            uid.JPEG2000Lossless,
            imagecodecs.jpeg2k_encode(chest, codecformat="j2k", bitspersample=12),
        ),
        "mammogram": make_grayscale_image(breast),
        "lossless JPEG mammogram": encapsulate_frames(
            make_grayscale_image(breast),
            uid.JPEGLosslessSV1,
            imagecodecs.jpeg8_encode(breast, lossless=True, bitspersample=12),
        ),
        "one frame of a cine": cine,
    }
    return {
        name: dicom_factories.save_dataset(dataset, directory / f"{name}.dcm") for name, dataset in datasets.items()
    }


def render_with_pydicom(path, frame):
    dataset = pydicom.dcmread(path, force=True)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if dataset.file_meta.TransferSyntaxUID in (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1):
        # pydicom's plugins for these syntaxes are GPL-licensed or abort on invalid files, so imagecodecs is used.
        pixels = imagecodecs.jpeg8_decode(get_frame(dataset.PixelData, frame - 1, number_of_frames=frame_count))
    else:
        pixels = dataset.pixel_array[frame - 1] if frame_count > 1 else dataset.pixel_array
    if pixels.ndim == 2:
        pixels = apply_voi_lut(apply_modality_lut(pixels, dataset), dataset)
        minimum, maximum = pixels.min(), pixels.max()
        pixels = ((pixels - minimum) / (maximum - minimum) * 255).astype(np.uint8)
    return Image.fromarray(pixels).resize(MODEL_INPUT_SIZE, Image.Resampling.LANCZOS).convert("RGB")


def measure_rendering(name, path, repeats):
    frame = (int(render_frame(path).header.get("NumberOfFrames") or 1) + 1) // 2

    def render_model_input():
        return render_frame(path, frame).image.resize(MODEL_INPUT_SIZE, Image.Resampling.LANCZOS)

    render_with_pydicom(path, frame)
    return measure_comparison_row(name, render_model_input, lambda: render_with_pydicom(path, frame), repeats)


def measure_series(directory, slices, side, repeats):
    """Each run is a new process that takes a study from directory to report, with the fake predictor."""
    for count in (slices, slices // 10):
        dicom_factories.write_ct_series(directory / str(count), count, rows=side, columns=side)
    runs = measure_alternately(
        lambda: measure_in_subprocess(directory / str(slices)),
        lambda: measure_in_subprocess(directory / str(slices // 10)),
        repeats,
    )
    for key, unit in (("seconds", "s"), ("peak_mib", "MiB")):
        pairs = [(long[key], short[key]) for long, short in runs]
        yield build_comparison_row(f"{slices} slices beside {slices // 10}", pairs, unit)


def measure_decoder_startup(repeats):
    tiny = imagecodecs.jpeg8_encode(np.zeros((8, 8), np.uint8))
    return build_single_row(
        "starting the decoder",
        [measure_seconds(lambda: DecoderClient().run_codec("decode_jpeg", tiny, 1)) for _ in range(repeats)],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--slices", type=int, default=3000, help="0 leaves the series out")
    parser.add_argument("--scale", type=float, default=1.0, help="scale factor for the sides of the synthetic images")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tolerate_invalid_values(), tempfile.TemporaryDirectory() as work_directory:
        files = {path.name: path for path in arguments.files} or write_synthetic_files(
            Path(work_directory), arguments.scale
        )
        print_rows((measure_rendering(name, path, arguments.repeats) for name, path in files.items()), arguments.json)
        print_rows([measure_decoder_startup(arguments.repeats)], arguments.json)
        if arguments.slices:
            side, repeats = int(512 * arguments.scale), min(3, arguments.repeats)
            print_rows(measure_series(Path(work_directory), arguments.slices, side, repeats), arguments.json)


if __name__ == "__main__":
    main()
