"""Shared benchmark code: alternate the product and the baseline, and print medians, ranges and ratios."""

import json
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Row = dict[str, Any]


def measure_seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def measure_alternately(
    ours: Callable[[], float], baseline: Callable[[], float], repeats: int
) -> list[tuple[float, float]]:
    """Return pairs of (ours, baseline) measurements, alternating which function runs first."""
    pairs = []
    for repeat in range(repeats):
        if repeat % 2:
            baseline_value = baseline()
            pairs.append((ours(), baseline_value))
        else:
            pairs.append((ours(), baseline()))
    return pairs


def summarize_samples(samples: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def build_comparison_row(name: str, pairs: Sequence[tuple[float, float]], unit: str = "s") -> Row:
    """`ratio` is our median over the baseline's, and `speedup` its inverse."""
    ours, baseline = (summarize_samples(samples) for samples in zip(*pairs, strict=True))
    ratio = ours["median"] / baseline["median"]
    return {"name": name, "unit": unit, "ours": ours, "baseline": baseline, "ratio": ratio, "speedup": 1 / ratio}


def measure_comparison_row(name: str, ours: Callable[[], object], baseline: Callable[[], object], repeats: int) -> Row:
    return build_comparison_row(
        name, measure_alternately(lambda: measure_seconds(ours), lambda: measure_seconds(baseline), repeats)
    )


def build_single_row(name: str, samples: Sequence[float], unit: str = "s") -> Row:
    """Return a row for a measurement that has no baseline."""
    return {"name": name, "unit": unit, "ours": summarize_samples(samples)}


def print_rows(rows: Iterable[Row], as_json: bool) -> None:
    """Print one line per row as soon as it is available."""
    for row in rows:
        print(json.dumps(row) if as_json else _format_row(row), flush=True)


def _format_row(row: Row) -> str:
    parts = [f"{row['name']:40}"]
    for side in ("ours", "baseline"):
        if side in row:
            parts.append("{} {median:.4g} ({min:.4g} to {max:.4g}) {}".format(side, row["unit"], **row[side]))
    if "ratio" in row:
        parts.append(f"ratio {row['ratio']:.2f}")
        if row["unit"] == "s" and row["speedup"] > 1:
            parts.append(f"({row['speedup']:.1f} times as fast)")
    return "  ".join(parts)
