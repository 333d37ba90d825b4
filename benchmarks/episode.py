"""Compares the cached episode with the reference implementation on one question, with the same models."""

import argparse
import gc
import json
import sys
from pathlib import Path

import torch
from timing import build_comparison_row, measure_alternately, measure_seconds, print_rows

from cotbox_clinic.domain.inference import EpisodeSettings, ModelIdentity, ModelSettings
from cotbox_clinic.imaging.rendering import render_frame
from cotbox_clinic.models.adapter import ModelScope
from cotbox_clinic.models.cache import LruCache
from cotbox_clinic.models.loading import load_predictor
from cotbox_clinic.models.vlm.answerer import LanguageAnswerer
from cotbox_clinic.models.vlm.grounder import LanguageGrounder
from cotbox_clinic.models.vlm.predictor import ModelPredictor
from cotbox_clinic.ttt.episode import run_episode

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.reference_episode import list_epoch_outputs, run_reference_episode
from tests.support.tiny_models import create_random_viscot


def measure_uncached_seconds(job):
    """Return the duration of `job` after clearing every model cache."""
    for candidate in gc.get_objects():
        if type(candidate) is LruCache:
            candidate.clear()

    def run_and_synchronize():
        job()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return measure_seconds(run_and_synchronize)


def create_random_7b(device, precision):
    """A model of VisCoT-7B's shape in both roles. Random weights never end an answer, so it is cut at four tokens."""
    backbone = create_random_viscot(device, getattr(torch, precision))
    identity = ModelIdentity(
        name="random-7b",
        weights="random",
        revision="",
        adapter_sha256="",
        precision=precision,
        device=device,
        calibrated=False,
    )
    settings = EpisodeSettings(max_answer_tokens=4)
    return ModelPredictor(identity, settings, LanguageGrounder(backbone), LanguageAnswerer(backbone), ModelScope())


def measure_speedups(exact, default, view, question, repeats):
    cached, reference, shipped = [], [], []
    episode = exact.grounder, exact.answerer, view.image, question, exact.settings

    def measure_cached():
        shipped.append(
            measure_uncached_seconds(
                lambda: default.predict_ignoring_scope(view.image, question, view.kind, default.settings)
            )
        )
        return measure_uncached_seconds(lambda: cached.append(run_episode(*episode)))

    for predictor in (exact, default):  # The first pass pays for loading pages and compiling kernels.
        predictor.predict_ignoring_scope(
            view.image, question, view.kind, predictor.settings.model_copy(update={"epochs": 1})
        )
    pairs = measure_alternately(
        measure_cached,
        lambda: measure_uncached_seconds(lambda: reference.append(run_reference_episode(*episode))),
        repeats,
    )
    rows = [
        build_comparison_row(f"{exact.settings.epochs} epochs in float32", pairs),
        build_comparison_row(
            "a question at default settings", list(zip(shipped, (baseline for _, baseline in pairs), strict=True))
        ),
    ]
    return {
        "same_tokens": all(
            (one.answer.tokens, list_epoch_outputs(one)) == (other.tokens, other.epochs)
            for one, other in zip(cached, reference, strict=True)
        ),
        "exact_speedup": rows[0]["speedup"],
        "default_speedup": rows[1]["speedup"],
        "distinct_boxes": len({epoch.box for epoch in cached[0].epochs}),
        "model": default.identity.model_dump(),
        "rows": rows,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="A DICOM image.")
    parser.add_argument("--question", default="is there effusion?")
    parser.add_argument("--model")
    parser.add_argument("--grounder", help="smolvlm is a generative one.")
    parser.add_argument("--device")
    parser.add_argument("--random-7b", action="store_true", help="A 7B-shaped model, for a GPU with 64 GB or more.")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    if args.random_7b:
        exact, default = (create_random_7b(args.device or "cuda", precision) for precision in ("float32", "bfloat16"))
    else:
        settings = {"name": args.model, "grounder": args.grounder, "device": args.device}
        exact = load_predictor(ModelSettings(**settings, precision="float32", recipe="paper"))
        default = load_predictor(ModelSettings(**settings))
    results = measure_speedups(exact, default, render_frame(args.file), args.question, args.repeats)
    if args.json:
        print(json.dumps(results))
    else:
        print_rows(results["rows"], as_json=False)
        print("same tokens and boxes:", results["same_tokens"])


if __name__ == "__main__":
    main()
