"""Measuring the duration and peak memory of one study, from directory to report, in a subprocess."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cotbox_clinic import database
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.imaging.studies import find_studies
from cotbox_clinic.pipeline import StudyRequest, answer_study
from tests.support.fake_model import FakePredictor


def measure_in_subprocess(directory):
    command = [sys.executable, "-m", "tests.imaging.whole_series", directory]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True).stdout)


def _measure_study(directory, work_directory):
    engine = database.connect_database(f"sqlite:///{work_directory / 'clinic.db'}")
    request = StudyRequest(["is there a nodule?"], Requester(via="ask", who="test", address="here"), work_directory)
    started_at = time.perf_counter()
    (study,) = find_studies(directory).studies
    (trail,) = answer_study(study, request, FakePredictor(), engine).trails
    seconds = time.perf_counter() - started_at
    # Unlike the maximum from getrusage, VmHWM is not inherited from the parent.
    peak_kib = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    return {"frames": trail.image.frames_in_series, "seconds": seconds, "peak_mib": peak_kib / 1024}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        print(json.dumps(_measure_study(Path(sys.argv[1]), Path(work_directory))))
