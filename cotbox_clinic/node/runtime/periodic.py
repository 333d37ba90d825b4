"""Periodic background tasks, retry backoff and shutdown signals."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import exc

from cotbox_clinic.logs import format_error, logger

POLL_INTERVAL_SECONDS = 0.2  # The interval between database polls.
DATABASE_CONNECTION_ERRORS = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)


def compute_backoff_seconds(failure_count: int, max_seconds: float) -> float:
    """Return an exponential delay: 0.5 s after the first failure, and at most `max_seconds`."""
    return min(2.0 ** min(failure_count - 2, 20), max_seconds)


def install_signal_handlers(stop_event: threading.Event) -> None:
    """Set `stop_event` on SIGTERM or SIGINT. A second signal terminates the process, without loss of data."""

    def handle_signal(signal_number: int, _frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        # The interrupted thread may hold the event's lock.
        threading.Thread(target=stop_event.set).start()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, handle_signal)


def wait_for_stop(stop_event: threading.Event) -> None:
    """Poll, because a signal delivered to another thread is handled only when the main thread wakes."""
    while not stop_event.wait(POLL_INTERVAL_SECONDS):
        pass


class PeriodicTask:
    """Calls `callback` every `interval_seconds` on a daemon thread within `with`. Errors are logged, not raised."""

    def __init__(
        self, name: str, interval_seconds: float, callback: Callable[[], object], run_on_exit: bool = False
    ) -> None:
        self.name, self.interval_seconds, self.callback, self.run_on_exit = (
            name,
            interval_seconds,
            callback,
            run_on_exit,
        )
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(timeout=10)
        if self.run_on_exit:
            with suppress(*DATABASE_CONNECTION_ERRORS):
                self.callback()

    def _run_loop(self) -> None:
        is_failing = False
        while not self._stop_event.wait(self.interval_seconds):
            try:
                self.callback()
            except Exception as error:
                if not is_failing:
                    logger.error("%s has failed and will be retried: %s", self.name, format_error(error))
                is_failing = True
            else:
                if is_failing:
                    logger.info("%s has recovered", self.name)
                is_failing = False
