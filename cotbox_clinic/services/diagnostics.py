"""The checks of `doctor`. Each returns a status message, or raises an error that gives the cause and the remedy."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from cotbox_clinic import database
from cotbox_clinic.config import Config, Tls
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.node.ingest.routing import compile_routes
from cotbox_clinic.node.jobs.repository import list_parked_jobs
from cotbox_clinic.node.network.storage_scp import bind_listening_socket
from cotbox_clinic.node.network.tls import create_client_context, create_server_context, read_certificate_expiry
from cotbox_clinic.node.outbox.destinations import check_connectivity
from cotbox_clinic.node.runtime.disk_space import is_database_disk_full
from cotbox_clinic.node.runtime.heartbeat import count_live_processes, describe_stalled_workers

CERTIFICATE_RENEWAL_DAYS = 14


def iterate_checks(config: Config, with_model: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield the name and the function of each check, without running it."""
    yield "rules", partial(_check_rules, config)
    yield "database", partial(_check_database, config)
    yield "database disk", partial(_check_database_disk, config)
    yield "workers", partial(_check_workers, config)
    yield "spool", partial(_check_directory, config, config.spool_dir)
    yield "reports", partial(_check_directory, config, config.reports_dir)
    yield "port", partial(_check_port, config)
    if config.node.tls:
        yield "certificate", partial(_check_certificate, config.node.tls, create_server_context)
    for name in config.peer_names:
        if (tls := config.get_peer(name).tls) and (tls.certificate or tls.ca):
            yield f"certificate for {name}", partial(_check_certificate, tls, create_client_context)
        yield f"peer {name}", partial(_check_peer, config, name)
    if with_model:
        yield "model", partial(_check_models, config)


def _check_rules(config: Config) -> str:
    return "; ".join(route.plan.summary for route in compile_routes(config))


def _check_database(config: Config) -> str:
    engine = database.connect_database(config.database_url)
    database.check_privileges(engine)
    with database.translate_database_errors(engine), database.begin_write_transaction(engine) as connection:
        parked_count = len(list_parked_jobs(connection))
    note = f"; {parked_count} job(s) are parked, see `cotbox-clinic jobs list --state parked`" if parked_count else ""
    return f"{engine.dialect.name} {engine.url.database} can be written to{note}"


def _check_database_disk(config: Config) -> str:
    engine = database.connect_database(config.database_url)
    with database.translate_database_errors(engine):
        if is_database_disk_full(config, engine):
            raise ClinicError("The database's disk is full, or has less than node.min_free_mb. Make room.")
    return "is not full"


def _check_workers(config: Config) -> str:
    engine = database.connect_database(config.database_url)
    with database.translate_database_errors(engine), engine.connect() as connection:
        if stalled_workers := describe_stalled_workers(connection):
            raise ClinicError(
                f"{'; '.join(stalled_workers)}. Restart it, or wait until it exits after node.stall_seconds."
            )
    return "none is stuck"


def _check_directory(config: Config, directory: Path) -> str:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ClinicError(
            f"Cannot write into {directory}: {error.strerror}. Mount it, or give it to this user."
        ) from None
    if (free_megabytes := shutil.disk_usage(directory).free >> 20) < config.node.min_free_mb:
        raise ClinicError(
            f"{directory} has {free_megabytes} MB free, under node.min_free_mb. Make room, or lower node.keep_days."
        )
    return f"{directory} has {free_megabytes / 1024:.1f} GB free"


def _check_port(config: Config) -> str:
    address = f"{config.node.host} port {config.node.port}"
    try:
        bind_listening_socket(config.node).close()
    except UsageError:
        raise
    except ClinicError:
        with suppress(ClinicError):
            if count_live_processes(database.connect_database(config.database_url), "listener"):
                return f"{address} is not free, and `listen` is running"
        raise
    return f"{address} is free"


def _check_certificate(tls: Tls, create_context: Callable[[Tls], object]) -> str:
    create_context(tls)
    if not (expires_at := tls.certificate and read_certificate_expiry(tls)):
        return "can be loaded"
    if (expires_at - datetime.now(UTC)).days < CERTIFICATE_RENEWAL_DAYS:
        raise ClinicError(f"{tls.certificate} expires on {expires_at:%Y-%m-%d}. Renew it, and restart the node.")
    return f"is valid until {expires_at:%Y-%m-%d}"


def _check_peer(config: Config, name: str) -> str:
    peer = config.get_peer(name)
    address = peer.address or peer.url or peer.folder
    try:
        return f"{address} {check_connectivity(config.node, peer)}"
    except ClinicError as error:
        remedy = "" if peer.folder or ";" in str(error) else "; check its address, any firewall, and that it is running"
        raise ClinicError(f"{address}: {error}{remedy}") from None


def _check_models(config: Config) -> str:
    from cotbox_clinic.node.jobs.queue import load_models

    get_predictor = load_models(config)
    models = (get_predictor(route.plan.model).identity for route in compile_routes(config))
    return "; ".join(dict.fromkeys(f"{model.name} loads on {model.device} in {model.precision}" for model in models))
