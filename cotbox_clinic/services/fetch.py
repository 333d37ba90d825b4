"""Retrieving studies from an archive into the node's spool."""

from collections.abc import Callable, Sequence

from sqlalchemy import Engine

from cotbox_clinic.config import Config
from cotbox_clinic.errors import ClinicError, NotFoundError, UsageError
from cotbox_clinic.node.ingest.spool import Spool
from cotbox_clinic.node.network.query_retrieve import query_studies, retrieve_study
from cotbox_clinic.node.runtime.heartbeat import register_process

MAX_VALUE_LENGTH = 64


def validate_queries(queries: Sequence[tuple[str, str]]) -> None:
    """Raise UsageError for a value that could match the studies of other patients."""
    for _, value in queries:
        if not 0 < len(value) <= MAX_VALUE_LENGTH or not value.isprintable() or set(value) & set("*?\\"):
            raise UsageError(f"{value!r} is not one accession number or UID. Give each in full, with no wildcard.")


def fetch_studies(
    engine: Engine,
    config: Config,
    peer_name: str,
    queries: Sequence[tuple[str, str]],
    *,
    actor: str,
    on_fetched: Callable[[str, int], object],
) -> list[str]:
    """Retrieve the studies that match each query, and return an error message for each query that failed.

    Args:
        queries: Pairs of a DICOM keyword and a value.
        on_fetched: Receives the Study Instance UID and the instance count of each retrieved study.
    """
    validate_queries(queries)
    peer, failures = config.get_peer(peer_name), []
    with register_process(engine, config, "fetch") as process:
        spool = Spool(config, engine, process)
        for keyword, value in queries:
            try:
                if not (matches := query_studies(config.node, peer, keyword, value)):
                    raise NotFoundError("it has no such study")
                for match in matches:
                    on_fetched(match.study_uid, retrieve_study(spool, peer, match, actor))
            except ClinicError as error:
                failures.append(f"Cannot fetch {value} from {peer_name}: {error}")
    return failures
