"""Running the native codecs in a child process, so that a crash or hang fails only the current file."""

import functools
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cotbox_clinic.imaging import limits
from cotbox_clinic.imaging.errors import DicomReadError

DECODER_SCRIPT = Path(__file__).with_name("decoder_process.py")


class DecoderClient:
    """Starts the child process on first use and after a failure. A lock serializes the requests."""

    def __init__(self, timeout_seconds: float = limits.DECODER_TIMEOUT_SECONDS, script: Path = DECODER_SCRIPT) -> None:
        self._timeout_seconds, self._script = timeout_seconds, script
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def run_codec(self, function_name: str, *arguments: object) -> NDArray[Any]:
        """Call a function of `decoder_process.CODECS`. Raises DicomReadError on an error, a crash or a timeout."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._child = self._start_process()
            reply = self._send_request(self._child, (function_name, arguments))
        if isinstance(reply, str):
            raise DicomReadError(f"the compressed frame is truncated or damaged ({' '.join(reply.split())})")
        return reply

    def _start_process(self) -> subprocess.Popen[bytes]:
        # A new interpreter: fork would copy other threads' locks, and multiprocessing's spawn would import the main
        # module again. A new session keeps Ctrl-C from reaching the child before the parent has finished.
        child = subprocess.Popen(
            [sys.executable, "-P", self._script, str(self._timeout_seconds), str(limits.MAX_DECODER_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
            pipesize=1 << 20,
        )
        weakref.finalize(self, _kill_process, child)
        return child

    def _send_request(self, child: subprocess.Popen[bytes], request: object) -> NDArray[Any] | str:
        assert child.stdin and child.stdout
        started_at = time.monotonic()
        watchdog = threading.Timer(self._timeout_seconds, child.kill)
        watchdog.start()
        try:
            pickle.dump(request, child.stdin, protocol=5)
            child.stdin.flush()
            reply: NDArray[Any] | str = pickle.load(child.stdout)
        except BaseException as error:
            _kill_process(child)  # Otherwise a late reply would be matched with the next request.
            if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise
            if time.monotonic() - started_at >= self._timeout_seconds:
                raise DicomReadError(
                    f"the decoder did not finish within the limit of {self._timeout_seconds:g} s"
                ) from error
            raise DicomReadError(f"the decoder crashed (status {child.returncode})") from error
        finally:
            watchdog.cancel()
        return reply


def _kill_process(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
    child.wait()


def get_shared_decoder() -> DecoderClient:
    return _get_process_decoder(os.getpid())


@functools.cache
def _get_process_decoder(pid: int) -> DecoderClient:
    """Cached by `pid`, so that a forked process does not use its parent's pipes."""
    return DecoderClient()
