"""`fetch`: retrieve studies from an archive into the node."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from cotbox_clinic.cli.context import open_database, tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile
from cotbox_clinic.cli.output import print_line
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.services.local_user import get_current_user

if TYPE_CHECKING:
    from cotbox_clinic.config import Config

app = typer.Typer()


@app.command("fetch")
@tolerate_invalid_dicom()
def run_fetch(
    accession: Annotated[list[str] | None, Option(metavar="NUMBER", help="May be repeated.")] = None,
    study: Annotated[list[str] | None, Option(metavar="UID", help="A Study Instance UID. May be repeated.")] = None,
    source: Annotated[
        str | None, Option("--from", metavar="PEER", help="A peer's name, or AE@HOST:PORT. Default: the only peer.")
    ] = None,
    config_file: ConfigFile = None,
) -> None:
    """Retrieve studies from a PACS into the node, whose `listen` treats them like received studies."""
    queries = [("AccessionNumber", value.strip()) for value in accession or ()]
    queries += [("StudyInstanceUID", value.strip()) for value in study or ()]
    if not queries:
        raise UsageError("Name the studies with --accession or --study.")

    from cotbox_clinic.logs import configure_logging
    from cotbox_clinic.node.runtime.heartbeat import count_live_processes
    from cotbox_clinic.services.fetch import fetch_studies, validate_queries

    validate_queries(queries)
    configure_logging("WARNING")
    with open_database(config_file) as (config, engine):
        peer_name = _select_archive(config, source)
        failures = fetch_studies(engine, config, peer_name, queries, actor=get_current_user(), on_fetched=_print_study)
        if len(failures) < len(queries):
            is_listening = count_live_processes(engine, "listener")
            print("`jobs list` shows their progress." if is_listening else "They will be answered once `listen` runs.")
    if failures:
        raise ClinicError("\n".join(failures))


def _print_study(study_uid: str, instance_count: int) -> None:
    print_line(f"Fetched {instance_count} object(s) of study {study_uid}.")


def _select_archive(config: "Config", peer_name: str | None) -> str:
    """Return `peer_name`, or else the name of the only peer that is not a directory."""
    try:
        names = [name for name in ([peer_name] if peer_name else config.peer_names) if not config.get_peer(name).folder]
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None
    if len(names) != 1:
        choices = ", ".join(names) or "a peer with an address or url"
        raise UsageError(f"Say with --from which archive to ask: {choices}, or AE@HOST:PORT.")
    return names[0]
