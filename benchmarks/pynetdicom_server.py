"""pynetdicom's own Storage SCP with chunked receiving, as a baseline for the node's acceptor.

Like the node, it syncs each file and its directory before it responds. It reads no header and has no database.
Usage: pynetdicom_server.py PORT OUTPUT_DIRECTORY
"""

import os
import socket
import sys
import tempfile
import uuid
from pathlib import Path

from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import AE, AllStoragePresentationContexts, _config, evt

from cotbox_clinic.node.network.association import MAX_PDU_LENGTH
from cotbox_clinic.reports.artifacts import sync_directory


def store_instance(event, output_directory):
    with event.dataset_path.open("rb") as file:
        os.fsync(file.fileno())
    # pynetdicom unlinks the temporary name after this handler returns.
    os.link(event.dataset_path, output_directory / f"{uuid.uuid4().hex}.dcm")
    sync_directory(output_directory)
    return 0


def disable_nagle(event):
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def main():
    port, output_directory = int(sys.argv[1]), Path(sys.argv[2])
    (output_directory / "incoming").mkdir(parents=True)
    tempfile.tempdir = str(output_directory / "incoming")  # On the same disk, so that nothing is copied.
    _config.STORE_RECV_CHUNKED_DATASET, _config.LOG_HANDLER_LEVEL = True, "none"
    entity = AE()
    entity.maximum_pdu_size, entity.maximum_associations = MAX_PDU_LENGTH, 128
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(context.abstract_syntax, [ExplicitVRLittleEndian])  # As the files are encoded.
    handlers = [(evt.EVT_C_STORE, store_instance, [output_directory]), (evt.EVT_CONN_OPEN, disable_nagle)]
    entity.start_server(("127.0.0.1", port), evt_handlers=handlers)


if __name__ == "__main__":
    main()
