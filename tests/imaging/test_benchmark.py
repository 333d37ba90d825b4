import json
import subprocess
import sys
from pathlib import Path


def test_benchmark_reports_every_case_with_its_baseline():
    script = Path(__file__).parents[2] / "benchmarks/imaging.py"
    command = [sys.executable, script, "--scale", "0.05", "--slices", "20", "--repeats", "1", "--json"]
    rows = list(map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()))
    assert [(row["name"], row["unit"], "baseline" in row) for row in rows] == [
        ("large radiograph", "s", True),
        ("JPEG 2000 radiograph", "s", True),
        ("mammogram", "s", True),
        ("lossless JPEG mammogram", "s", True),
        ("one frame of a cine", "s", True),
        ("starting the decoder", "s", False),
        ("20 slices beside 2", "s", True),
        ("20 slices beside 2", "MiB", True),
    ]
    # Both processes import the same libraries and retain no frames, so their peak memory is nearly equal.
    assert 0.8 < rows[-1]["ratio"] < 1.25
