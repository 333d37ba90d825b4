"""`demo`: a node and a stand-in PACS on loopback, with one real image sent to the node."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from PIL import Image
from pydicom import Dataset, dcmread
from pynetdicom import AE, AllStoragePresentationContexts, evt
from sqlalchemy import select

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.cli.audit import show_trail
from cotbox_clinic.cli.output import escape_control_characters
from cotbox_clinic.config import Config, Peer, load_config
from cotbox_clinic.database import connect_database
from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.logs import configure_logging
from cotbox_clinic.node.outbox.destinations import send_instance
from cotbox_clinic.node.runtime.periodic import POLL_INTERVAL_SECONDS, install_signal_handlers
from cotbox_clinic.node.server import run_listener
from cotbox_clinic.node.tables import deliveries, jobs

IMAGE_RESOURCE = "data/test_files/examples_overlay.dcm"  # In pydicom's package: an MR slice through the upper abdomen.
QUESTION = "Does the picture contain liver?"


def run_demo(model: ModelSettings, output_directory: Path | None) -> None:
    home = _create_isolated_home(output_directory)
    configure_logging("WARNING")
    install_signal_handlers(stop := threading.Event())
    with _run_storage_scp() as (pacs_port, received):
        config = load_config(
            model=model.model_dump(),
            node={"port": 0, "questions": QUESTION, "send_to": "pacs", "quiet_seconds": 0, "min_free_mb": 10},
            peers={"pacs": {"address": f"PACS@127.0.0.1:{pacs_port}", "also_send": "key_image"}},
        )
        with run_listener(config, stop) as port:
            print(f"A node listens on 127.0.0.1:{port}, and a stand-in PACS on 127.0.0.1:{pacs_port}.")
            image = dcmread(str(files("pydicom") / IMAGE_RESOURCE))
            send_instance(config.node, Peer(address=f"COTBOX@127.0.0.1:{port}"), image)
            print(f'An MR image of the upper abdomen has been sent to the node, which asks: "{QUESTION}"')
            print("Loading the model and answering. The first run downloads its weights.", flush=True)
            trail = _wait_for_delivered_trail(config, stop)
    if trail is None:
        raise ClinicError("The demo was stopped before a report came back.")

    print("\nIts trail:\n")
    show_trail(trail["trail_id"])
    print("\nThe Structured Report that the PACS received:\n")
    print(*map(escape_control_characters, _format_content_tree(received["SR"], "  ")), sep="\n")
    print()
    for key_image in (each for modality, each in received.items() if modality != "SR"):
        Image.fromarray(key_image.pixel_array).save(home / "picture.png")
        print(f"Picture: {home / 'picture.png'}")
    print(f"Report: {trail['report']['path']}")
    print(f"All output is in {home}. With COTBOX_HOME set to that directory, `audit` and `review` show it again.")


def _create_isolated_home(output_directory: Path | None) -> Path:
    """Point COTBOX_HOME at an empty directory and unset other settings, to keep the user's database and PACS unused."""
    home = output_directory.absolute() if output_directory else Path(tempfile.mkdtemp(prefix="cotbox-demo-"))
    if home.exists() and any(home.iterdir()):
        raise UsageError(f"{home} is not empty. Give --out a new directory.")
    for name in list(os.environ):
        if name.startswith("COTBOX_"):
            del os.environ[name]
    os.environ["COTBOX_HOME"] = str(home)
    return home


@contextmanager
def _run_storage_scp() -> Iterator[tuple[int, dict[str, Dataset]]]:
    """Yield the port of a storage SCP, and the instances that it has received, by modality."""
    received = {}

    def store_instance(event: evt.Event) -> int:
        event.dataset.file_meta = event.file_meta
        received[event.dataset.Modality] = event.dataset
        return 0

    pacs = AE("PACS")
    pacs.supported_contexts = AllStoragePresentationContexts
    server = pacs.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, store_instance)])
    assert server
    try:
        yield server.server_address[1], received
    finally:
        pacs.shutdown()


def _wait_for_delivered_trail(config: Config, stop: threading.Event) -> JsonObject | None:
    engine = connect_database(config.database_url)
    while not stop.wait(POLL_INTERVAL_SECONDS):
        with engine.connect() as connection:
            for table in (jobs, deliveries):
                if reason := connection.scalar(select(table.c.reason).where(table.c.state.in_(("parked", "skipped")))):
                    raise ClinicError(f"The study got no report: {reason}")
            if set(connection.scalars(select(deliveries.c.state))) == {"delivered"}:
                return next(search_trails(connection, {}))
    return None


def _format_content_tree(item: Dataset, indent: str) -> Iterator[str]:
    """Yield a line for each content item, except the image library, image references and tracking UIDs."""
    for child in item.get("ContentSequence", ()):
        name = child.ConceptNameCodeSequence[0].CodeMeaning if "ConceptNameCodeSequence" in child else ""
        if name == "Image Library" or child.ValueType in ("UIDREF", "IMAGE"):
            continue
        if child.ValueType == "SCOORD":
            value = " ".join(f"({x:g}, {y:g})" for x, y in zip(*[iter(child.GraphicData)] * 2, strict=True))
        else:
            value = child.ConceptCodeSequence[0].CodeMeaning if child.ValueType == "CODE" else child.get("TextValue")
        yield f"{indent}{name}: {value}" if value else indent + name
        yield from _format_content_tree(child, indent + "  ")
