"""Detection of stalled jobs. The timeout applies to each step, because a job's total duration is unbounded."""

import faulthandler
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cotbox_clinic.logs import logger
from cotbox_clinic.pipeline.request import StepProgressCallback

STALL_WARNING_FRACTION = 1 / 4


class Watchdog:
    """Prints all thread stacks and exits when a step exceeds `timeout_seconds`. The queue treats that as a crash.

    faulthandler's timer needs no GIL, so it also ends a process that hangs in native code. A process has one timer.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._step: tuple[str, float] | None = None  # (job_id, start time)
        self._logged_step: tuple[str, float] | None = None

    @contextmanager
    def monitor_job(self, job_id: str) -> Iterator[StepProgressCallback]:
        def reset_timer(*_: object) -> None:
            self._step = job_id, time.monotonic()
            faulthandler.dump_traceback_later(self.timeout_seconds, exit=True)

        reset_timer()
        try:
            yield reset_timer
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._step = None

    def get_stalled_job_id(self) -> str | None:
        """Return the job's id once its current step has used STALL_WARNING_FRACTION of the timeout."""
        if not (step := self._step) or time.monotonic() - step[1] < self.timeout_seconds * STALL_WARNING_FRACTION:
            return None
        if step != self._logged_step:
            logger.warning(
                "job %.8s makes no progress; after %g s of that its worker exits", step[0], self.timeout_seconds
            )
            self._logged_step = step
        return step[0]
