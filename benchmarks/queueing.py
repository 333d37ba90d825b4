"""Ingest time, processing time and memory for a long queue, relative to a queue of one tenth the length.

The model is the tests' fake, so the node accounts for all the time. `--studies 10000` is the full size, and takes
about 15 minutes. Needs Debian's dcmtk.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from pydicom import uid
from sqlalchemy import select
from store import MB, send_batches
from timing import build_comparison_row, print_rows

sys.path.insert(0, str(Path(__file__).parents[1]))
from cotbox_clinic.node.tables import UNANSWERED_STATES, UNCLOSED_STATES, arrivals, deliveries, jobs
from tests.support import dicom_factories as dicoms
from tests.support.node_harness import NodeHarness, read_peak_memory, wait_until

BATCH_SIZE = 250
METRIC_UNITS = {
    "ingest": "s",
    "processing": "s",
    "processor time": "s",
    "listener's memory": "MB",
    "worker's memory": "MB",
}


def measure_queue(directory, study_count):
    """Ingest all studies before the worker starts, and return the values of METRIC_UNITS."""
    image, files = dicoms.make_radiograph(), []
    for index in range(study_count):
        dicoms.set_attributes(
            image, SOPInstanceUID=uid.generate_uid(), PatientID=f"P{index}", **dicoms.make_study_attributes()
        )
        files.append(dicoms.save_dataset(image, directory / f"in/{index}.dcm"))
    os.sync()
    peers = {"out": {"folder": str(directory / "out")}}
    with NodeHarness(directory / "home", {"send_to": "out", "quiet_seconds": 0}, peers=peers) as site:

        def has_rows_in_state(table, *states):
            with site.engine.connect() as connection:
                return connection.execute(select(1).where(table.c.state.in_(states)).limit(1)).first()

        listener = site.listen("--no-worker")
        started = time.perf_counter()
        for start in range(0, study_count, BATCH_SIZE):
            send_batches(site.port, [files[start : start + BATCH_SIZE]])
        wait_until(lambda: not has_rows_in_state(arrivals, *UNCLOSED_STATES), 60 + study_count)
        ingest_seconds = time.perf_counter() - started

        worker = site.start("worker")
        wait_until(lambda: "is loaded" in site.log)
        started = time.perf_counter()
        wait_until(
            lambda: not has_rows_in_state(jobs, *UNANSWERED_STATES) and not has_rows_in_state(deliveries, "waiting"),
            60 + study_count,
        )
        processing_seconds = time.perf_counter() - started
        assert len(list((directory / "out").iterdir())) == study_count
        cpu_seconds = sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in (listener, worker))
        return (
            ingest_seconds,
            processing_seconds,
            cpu_seconds,
            read_peak_memory(listener.pid) / MB,
            read_peak_memory(worker.pid) / MB,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    def measure_in_temporary_directory(study_count):
        with tempfile.TemporaryDirectory() as directory:
            return measure_queue(Path(directory), study_count)

    long_count, short_count = options.studies, options.studies // 10
    runs = [
        (measure_in_temporary_directory(short_count), measure_in_temporary_directory(long_count))
        for _ in range(options.repeats)
    ]
    rows = (
        build_comparison_row(
            f"{name}: {long_count} studies over {short_count}",
            [(long_run[index], short_run[index]) for short_run, long_run in runs],
            unit,
        )
        for index, (name, unit) in enumerate(METRIC_UNITS.items())
    )
    print_rows(rows, options.json)


if __name__ == "__main__":
    main()
