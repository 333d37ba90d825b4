"""What a question costs at default settings: beside the stock model, five at a time, and from a cold process."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import stock
from episode import measure_uncached_seconds
from timing import (
    build_comparison_row,
    build_single_row,
    measure_alternately,
    measure_comparison_row,
    measure_seconds,
    print_rows,
)

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.imaging.rendering import render_frame
from cotbox_clinic.models.adapter import find_adapter
from cotbox_clinic.models.loading import load_predictor

QUESTIONS = (
    "is there effusion?",
    "is the heart enlarged?",
    "is there a pneumothorax?",
    "where is the left lung?",
    "which modality is this?",
)


def measure_peak_gigabytes(command, home):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"COTBOX_HOME": home})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_maxrss * 1024 / 1e9


def measure_cold_rows(file, view, weights, repeats, temporary_directory):
    view.image.save(image_path := f"{temporary_directory}/view.png")
    ours = [
        sys.executable,
        "-m",
        "cotbox_clinic",
        "ask",
        str(file),
        QUESTIONS[0],
        "--json",
        "--out",
        temporary_directory,
    ]
    bare, peaks = [sys.executable, stock.__file__, weights, image_path, QUESTIONS[0]], []
    yield measure_comparison_row(
        "ask from cold; a bare script",
        lambda: peaks.append(measure_peak_gigabytes(ours, temporary_directory)),
        lambda: measure_peak_gigabytes(bare, temporary_directory),
        repeats,
    )
    yield build_single_row("ask from cold: peak memory", peaks, "GB")


def measure_loaded_rows(view, weights, repeats):
    predictor = load_predictor(ModelSettings(device="cpu"))
    model, processor = stock.load_stock_model(weights)

    def measure_questions(count):
        return measure_uncached_seconds(
            lambda: [predictor.predict_answer(view.image, question, view.kind) for question in QUESTIONS[:count]]
        )

    def measure_stock():
        return measure_seconds(lambda: stock.generate_answer(model, processor, view.image, QUESTIONS[0]))

    measure_questions(len(QUESTIONS)), measure_stock()
    yield build_comparison_row(
        "a question; stock generate", measure_alternately(lambda: measure_questions(1), measure_stock, repeats)
    )
    yield build_comparison_row(
        "five questions; one",
        measure_alternately(lambda: measure_questions(len(QUESTIONS)), lambda: measure_questions(1), repeats),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="A chest radiograph.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    view, weights = render_frame(args.file), find_adapter(None).checkpoint.download_files()
    # First, while this process is small: a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_rows(measure_cold_rows(args.file, view, weights, args.repeats, temporary_directory), args.json)
    print_rows(measure_loaded_rows(view, weights, args.repeats), args.json)


if __name__ == "__main__":
    main()
