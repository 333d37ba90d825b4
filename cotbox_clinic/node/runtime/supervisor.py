"""Supervision of the worker child process of `listen`, which isolates the listener from a busy or crashed model."""

import subprocess
import sys
import threading
from contextlib import suppress

from cotbox_clinic.config import Config
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.logs import logger
from cotbox_clinic.node.runtime.periodic import compute_backoff_seconds

READY = "ready"


class WorkerSupervisor:
    """Restarts the worker within `with`. If the first one fails to start, sets `stop_event` and raises on exit.

    The child reads the config from stdin and stops when stdin closes, so it cannot outlive its parent.
    It prints one line: READY, or its startup error.
    """

    def __init__(self, config: Config, stop_event: threading.Event) -> None:
        self.config, self.stop_event = config, stop_event
        self._startup_error = ""
        self._exit_event = threading.Event()
        self._thread = threading.Thread(target=self._restart_on_exit, name="supervisor", daemon=True)

    def __enter__(self) -> None:
        self._child = self._start_worker()
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._exit_event.set()
        while self._thread.is_alive():
            self._close_input()
            self._thread.join(0.1)
        if self._startup_error:
            raise ClinicError(self._startup_error)

    def _start_worker(self) -> "subprocess.Popen[str]":
        # Reuse this process's entry point: the console script or `python -m`.
        command = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            [*command, "worker", f"--supervised={logger.level}"], stdin=pipe, stdout=pipe, encoding="utf-8"
        )
        with suppress(BrokenPipeError):
            print(self.config.model_dump_json(), file=child.stdin, flush=True)
        return child

    def _close_input(self) -> None:
        assert self._child.stdin
        with suppress(OSError):
            self._child.stdin.close()

    def _restart_on_exit(self) -> None:
        was_ready, failure_count = False, 0
        while True:
            assert self._child.stdout
            output_line = self._child.stdout.readline().strip()
            exit_status = self._child.wait()
            self._child.stdout.close()
            self._close_input()
            if self._exit_event.is_set() or self.stop_event.is_set():
                return
            was_ready, failure_count = (
                was_ready or output_line == READY,
                1 if output_line == READY else failure_count + 1,
            )
            message = (
                output_line
                if output_line and output_line != READY
                else f"The worker has ended with status {exit_status}."
            )
            if not was_ready and exit_status > 0:
                self._startup_error = message
                self.stop_event.set()
                return
            logger.error("%s Restarting the worker.", message)
            if self._exit_event.wait(compute_backoff_seconds(failure_count, 60)):
                return
            self._child = self._start_worker()
