"""The studies that `fetch` is retrieving. Such a study stays open until the archive has reported the outcome.

With C-MOVE the instances reach the listener, and only the `fetch` process learns whether all of them were sent.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine

from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.node.ingest.completeness import FAILED_RETRIEVAL, Interruption
from cotbox_clinic.node.runtime.heartbeat import LIVE_PROCESS_IDS
from cotbox_clinic.node.tables import UNCLOSED_STATES, arrivals, retrievals


@contextmanager
def track_retrieval(engine: Engine, process: str, study_uid: str) -> Iterator[None]:
    """Keep the study open within `with`, and mark it as incomplete if the body raises."""
    with begin_write_transaction(engine) as connection:
        connection.execute(retrievals.insert().values(process=process, study_uid=study_uid))
    is_complete = False
    try:
        yield
        is_complete = True
    finally:
        with begin_write_transaction(engine) as connection:
            _finish_retrieval(connection, process, study_uid, is_complete)


def fail_orphaned_retrievals(engine: Engine) -> None:
    """Finish the retrievals of processes that have died, as incomplete."""
    orphaned = retrievals.select().where(retrievals.c.process.not_in(LIVE_PROCESS_IDS))
    with engine.connect() as connection:
        if not connection.execute(orphaned).first():
            return
    with begin_write_transaction(engine) as connection:
        for row in connection.execute(orphaned).all():
            _finish_retrieval(connection, row.process, row.study_uid, is_complete=False)


def _finish_retrieval(connection: Connection, process: str, study_uid: str, is_complete: bool) -> None:
    connection.execute(retrievals.delete().where(retrievals.c.process == process, retrievals.c.study_uid == study_uid))
    study_arrivals = arrivals.update().where(arrivals.c.study_uid == study_uid)
    new_arrivals = study_arrivals.where(arrivals.c.state.in_(UNCLOSED_STATES))
    connection.execute(new_arrivals.values(ignores_dates=True))
    if is_complete:
        connection.execute(study_arrivals.values(interruption=None))
    else:
        interruption = Interruption(reason=FAILED_RETRIEVAL, occurred_at=time.time())
        connection.execute(new_arrivals.values(interruption=interruption.model_dump()))
