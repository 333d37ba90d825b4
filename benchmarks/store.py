"""Durable C-STORE beside Orthanc, DCMTK's storescp and pynetdicom's server, and the receiver's behaviour under load.

DCMTK's storescu sends to each, with TCP_NODELAY on both sides. Needs Debian's dcmtk, orthanc and gcc.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import uid
from timing import build_comparison_row, build_single_row, measure_alternately, measure_seconds, print_rows

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.node.orthanc import Orthanc
from tests.support import dicom_factories as dicoms
from tests.support.node_harness import (
    NodeHarness,
    allocate_port,
    is_port_open,
    kill_process_group,
    open_sender_association,
    read_peak_memory,
    run_server,
    store_datasets,
    wait_until,
)
from tests.support.prerequisites import require_executable

MB = 10**6


def send_batches(port, batches):
    """Run one storescu for each batch of files, concurrently."""
    command = [require_executable("storescu"), "--required", "--max-pdu", "131072", "127.0.0.1", str(port)]
    senders = [subprocess.Popen([*command, *files], env=os.environ | {"TCP_NODELAY": "1"}) for files in batches]
    assert [sender.wait() for sender in senders] == [0] * len(senders)


@contextmanager
def run_pynetdicom_server(output_directory):
    port = allocate_port()
    command = [sys.executable, Path(__file__).with_name("pynetdicom_server.py"), str(port), output_directory]
    process = subprocess.Popen(command, process_group=0)
    try:
        wait_until(lambda: process.poll() is not None or is_port_open(port))
        yield port
    finally:
        kill_process_group(process)


def measure_ct_ingest(directory, slice_count, repeats):
    pixels = np.random.default_rng(0).integers(0, 4096, (512, 512), np.uint16).tobytes()

    def measure_rate(port, senders):
        """Use a new study each time, because the node and Orthanc deduplicate instances."""
        study = dicoms.make_study_attributes(
            SeriesInstanceUID=uid.generate_uid(), Rows=512, Columns=512, PixelData=pixels
        )
        files = [
            dicoms.save_dataset(dicoms.make_ct_slice(z, 1, 1, **study), directory / f"ct/{z}.dcm")
            for z in range(slice_count)
        ]
        os.sync()
        return slice_count / measure_seconds(
            lambda: send_batches(port, [files[start::senders] for start in range(senders)])
        )

    settings = {"SyncStorageArea": True, "DicomThreadsCount": 8, "MaximumPduLength": 131072, "Plugins": []}
    with (
        NodeHarness(directory / "ct-home", {"quiet_seconds": 3600}) as site,
        Orthanc(directory / "orthanc", 1, **settings) as orthanc,
        run_pynetdicom_server(directory / "pynetdicom") as pynetdicom_port,
    ):
        site.listen("--no-worker")
        for name, port in (("Orthanc", orthanc.port), ("pynetdicom", pynetdicom_port)):
            for sender_count in (1, 8):
                pairs = measure_alternately(
                    partial(measure_rate, site.port, sender_count), partial(measure_rate, port, sender_count), repeats
                )
                yield build_comparison_row(
                    f"{slice_count} CT slices, {sender_count} sender(s), over {name}", pairs, "images/s"
                )
        expected_count = 2 * repeats * slice_count
        assert orthanc.send_request("GET", "/statistics").json()["CountInstances"] == expected_count
        assert len(list(directory.glob("pynetdicom/*.dcm"))) == expected_count
        assert len(site.list_spooled_files()) == 2 * expected_count


def write_large_instance(path, megabytes):
    frames = np.full((megabytes, 1000, 1000), 7, np.uint8)
    return dicoms.save_dataset(
        dicoms.make_image(frames, SOPClassUID=uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage), path
    )


def measure_large_instance(directory, megabytes, repeats):
    file, port, output_directory = (
        write_large_instance(directory / "large.dcm", megabytes),
        allocate_port(),
        directory / "storescp",
    )
    # --bit-preserving streams to disk, which is storescp's fastest mode.
    arguments = (
        "--bit-preserving",
        "--max-pdu",
        131072,
        "--unique-filenames",
        "--output-directory",
        output_directory,
        port,
    )
    with (
        NodeHarness(directory / "large-home", {"quiet_seconds": 3600}) as site,
        run_server("storescp", *arguments, port=port, directory=output_directory),
        run_pynetdicom_server(directory / "pynetdicom") as pynetdicom_port,
    ):
        listener = site.listen("--no-worker")

        def send_to_storescp():
            send_batches(port, [[file]])
            subprocess.run(["sync", *output_directory.glob("SC*")], check=True)

        def time_after_cleanup(action):
            for received in (
                *site.list_spooled_files(),
                *output_directory.glob("SC*"),
                *directory.glob("pynetdicom/*.dcm"),
            ):
                received.unlink()
            os.sync()
            return measure_seconds(action)

        before = read_peak_memory(listener.pid)
        pairs = measure_alternately(
            lambda: time_after_cleanup(lambda: send_batches(site.port, [[file]])),
            lambda: time_after_cleanup(send_to_storescp),
            repeats,
        )
        yield build_comparison_row(f"one {megabytes} MB object, over storescp and sync", pairs)
        to_node, to_pynetdicom = (partial(send_batches, each, [[file]]) for each in (site.port, pynetdicom_port))
        pairs = measure_alternately(
            partial(time_after_cleanup, to_node), partial(time_after_cleanup, to_pynetdicom), repeats
        )
        yield build_comparison_row(f"one {megabytes} MB object, over pynetdicom", pairs)
        send_batches(site.port, [[write_large_instance(file, 2 * megabytes)]])
        yield build_single_row(
            f"memory added by a {2 * megabytes} MB object", [(read_peak_memory(listener.pid) - before) / MB], "MB"
        )


def measure_echo_latency(directory):
    with NodeHarness(directory / "echo-home") as site:
        site.listen(COTBOX_TEST_SECONDS="600")
        store_datasets(site.port, image := dicoms.make_radiograph())
        site.wait_for_job(image, "running")

        def send_echo():
            with open_sender_association(site.port, []) as association:
                assert association.send_c_echo().Status == 0

        samples = []
        for _ in range(20):
            samples.append(1000 * measure_seconds(send_echo))
            time.sleep(0.05)
        yield build_single_row("associate, C-ECHO and release, worker busy", samples, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=300)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="On the disk to measure. Default: the temporary directory.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        directory = Path(name)
        print_rows(measure_ct_ingest(directory / "ct", options.slices, options.repeats), options.json)
        shutil.rmtree(directory / "ct")
        print_rows(measure_large_instance(directory, options.megabytes, options.repeats), options.json)
        print_rows(measure_echo_latency(directory), options.json)


if __name__ == "__main__":
    main()
