"""A node in its own process with the fake model, and its peers. All sockets are on loopback."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import tomli_w
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification

from cotbox_clinic.audit.query.search import iter_events, search_trails
from cotbox_clinic.audit.tables import records
from cotbox_clinic.config import Config
from cotbox_clinic.database import connect_database
from cotbox_clinic.node.jobs.repository import iterate_jobs
from tests.support.prerequisites import require_executable

ROOT = Path(__file__).parents[2]
PROGRAM = [sys.executable, "-m", "tests.support.fake_model"]
QUESTION = "is there effusion?"
# Each port is allocated once, from a block for each xdist worker. The blocks are below the ephemeral range,
# so a port stays free while its server is down.
PORTS = itertools.count(10000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw20")[2:]) + random.randrange(500))


def allocate_port():
    while True:
        port = next(PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.1)
    return result


def is_port_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def run_server(name, *arguments, port, directory):
    """Run the system's server `name`, bound to loopback only, with Nagle's algorithm disabled."""
    directory.mkdir(parents=True, exist_ok=True)
    shim, log = directory / "loopback.so", directory / "log"
    subprocess.run(
        [require_executable("cc"), "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("loopback.c")], check=True
    )
    environment = os.environ | {"LD_PRELOAD": str(shim), "TCP_NODELAY": "1"}
    with log.open("w") as output:
        command = [require_executable(name), *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
    try:
        sockets = psutil.Process(process.pid).net_connections
        wait_until(lambda: process.poll() is not None or any(each.laddr.port == port for each in sockets()))
        assert process.poll() is None, log.read_text()
        assert {each.laddr.ip for each in sockets()} == {"127.0.0.1"}
        yield process
    finally:
        kill_process_group(process)


@contextmanager
def open_sender_association(port, datasets, ae_title="MODALITY", **options):
    sender = AE(ae_title)
    sender.add_requested_context(Verification)
    for pair in {(each.SOPClassUID, each.file_meta.TransferSyntaxUID) for each in datasets}:
        sender.add_requested_context(*pair)
    association = sender.associate("127.0.0.1", port, **options)
    try:
        yield association
    finally:
        association.release()


def store_datasets(port, *datasets, **options):
    """Return the C-STORE status of each dataset, or None where there was no response."""
    with open_sender_association(port, datasets, **options) as association:
        return [_send_c_store(association, each) for each in datasets]


def _send_c_store(association, dataset):
    with suppress(RuntimeError):  # The association is gone.
        return association.send_c_store(dataset).get("Status")


class Pacs:
    """A Storage SCP that records every instance, including duplicates, and responds with `status`."""

    def __init__(self, **server_options):
        self.port, self.received, self.status, self.server_options = allocate_port(), [], 0, server_options
        self.address = f"PACS@127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.entity = AE("PACS")
        self.entity.supported_contexts = AllStoragePresentationContexts
        self.entity.add_supported_context(Verification)
        handlers = [(evt.EVT_C_STORE, self._handle_store)]
        self.entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers, **self.server_options)

    def stop(self):
        self.entity.shutdown()

    def of(self, image):
        return [each for each in self.received if each.StudyInstanceUID == image.StudyInstanceUID]

    def _handle_store(self, event):
        if (status := self.status) == 0:
            event.dataset.file_meta = event.file_meta
            self.received.append(event.dataset)
        return status


class NodeHarness:
    """A home directory with its config file, and the processes that use it. Keyword arguments are config keys."""

    def __init__(self, home, node=(), **settings):
        self.home, self.port, self.processes = home, allocate_port(), []
        fast_settings = {"port": self.port, "quiet_seconds": 0.2, "retry_seconds": 0.5, "min_free_mb": 10}
        question_settings = {} if "rules" in settings else {"questions": [QUESTION]}
        self.settings = {"node": fast_settings | question_settings | dict(node), **settings}
        home.mkdir(parents=True, exist_ok=True)
        self.save()
        self.engine = connect_database(self.config.database_url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            kill_process_group(process)
        self.engine.dispose()

    def save(self):
        (self.home / "config.toml").write_text(tomli_w.dumps(self.settings))
        paths = {"spool_dir": self.home / "spool", "reports_dir": self.home / "reports", "home": self.home}
        self.config = Config.model_validate(
            {"database_url": f"sqlite:///{self.home}/clinic.db", **paths} | self.settings
        )

    def build_environment(self, **overrides):
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("COTBOX_")}
        return (
            inherited | {"COTBOX_HOME": str(self.home), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | overrides
        )

    def start(self, *arguments, **variables):
        with (self.home / "log").open("a") as log:
            options = {"cwd": ROOT, "env": self.build_environment(**variables), "process_group": 0}
            self.processes.append(subprocess.Popen([*PROGRAM, *arguments], stdout=log, stderr=log, **options))
        return self.processes[-1]

    def listen(self, *arguments, **variables):
        process = self.start("listen", *arguments, **variables)
        wait_until(lambda: is_port_open(self.port) or process.poll() is not None)
        assert process.poll() is None, self.log
        return process

    def run(self, *arguments, status=0, **variables):
        """Run a command, check that it exits with `status`, and return its stdout and stderr."""
        options = {"cwd": ROOT, "env": self.build_environment(**variables), "timeout": 120}
        result = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True, **options)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stdout + result.stderr

    def run_json(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--json").splitlines()]

    @property
    def log(self):
        return (self.home / "log").read_text() if (self.home / "log").exists() else ""

    def list_jobs(self, image=None, state=None):
        """Return the job summaries, oldest first."""
        with self.engine.connect() as connection:
            summaries = list(iterate_jobs(connection, state, None))[::-1]
        return [job for job in summaries if image is None or job["study_instance_uid"] == image.StudyInstanceUID]

    def wait_for_job(self, image, state):
        """Wait until a job for `image` is in `state`, and return the newest one."""
        return wait_until(lambda: self.list_jobs(image, state))[-1]

    def list_trails(self, image=None):
        with self.engine.connect() as connection:
            return list(search_trails(connection, {"study": image.StudyInstanceUID} if image else {}, "oldest"))

    def list_events(self, kind):
        with self.engine.connect() as connection:
            return list(iter_events(connection, records.c.kind == kind))

    def list_spooled_files(self):
        return sorted(self.config.spool_dir.glob("*/*.dcm"))


def kill_process_group(process):
    """Send SIGKILL to the process and its worker, as a power failure would end both."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def find_worker_process(listener):
    return wait_until(psutil.Process(listener.pid).children)[0]


def read_peak_memory(pid):
    """Return the process's peak resident set size in bytes. Linux only."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
