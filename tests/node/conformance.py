"""The tables of the conformance statement, from the code. Running this module writes them into the page."""

import re

from pydicom import uid
from pynetdicom import AllStoragePresentationContexts

from cotbox_clinic.config import Node
from cotbox_clinic.node.ingest import identifiers
from cotbox_clinic.node.network import association, query_retrieve, storage_scp
from cotbox_clinic.node.outbox import destinations
from tests.support.node_harness import ROOT

PAGE = ROOT / "docs/conformance.md"
SENT_CLASSES = {
    uid.ComprehensiveSRStorage: "always",
    uid.GrayscaleSoftcopyPresentationStateStorage: "with `presentation_state`, for a grey image",
    uid.ColorSoftcopyPresentationStateStorage: "with `presentation_state`, for a colour image",
    uid.SecondaryCaptureImageStorage: "with `key_image`",
}


def format_table(headings, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (headings, ["---"] * len(headings), *rows))


def build_tables():
    node = Node()
    parameters = {
        "Implementation Class UID": association.IMPLEMENTATION_UID,
        "Implementation Version Name": association.IMPLEMENTATION_NAME,
        "Maximum PDU length received": f"{association.MAX_PDU_LENGTH:,} bytes",
        "Default AE title and port": f"{node.ae_title}, {node.port}",
        "Simultaneous incoming associations, by default": node.max_associations,
        "Default timeouts": f"{node.timeout_seconds:g} s within an exchange, {node.idle_seconds:g} s between messages",
    }
    statuses = {
        0: "The object is on the disk.",
        identifiers.INVALID_UID: "A UID is not up to 64 digits and dots.",
        storage_scp.UNRECOGNIZED_OPERATION: "The request is neither C-STORE nor C-ECHO.",
        identifiers.OUT_OF_RESOURCES: "The disk is full or failing, or the database is away. Send it again later.",
        identifiers.SOP_CLASS_MISMATCH: "The data set lacks its Study or SOP Instance UID.",
        identifiers.CANNOT_UNDERSTAND: "The data set cannot be read.",
    }
    proposed = " and ".join(each.name for each in destinations.SENT_SYNTAXES)
    classes = sorted((each.abstract_syntax for each in AllStoragePresentationContexts), key=lambda each: each.name)
    sent = format_table(("SOP class", "UID", "Sent"), ((each.name, each, when) for each, when in SENT_CLASSES.items()))
    return {
        "parameters": format_table(("Parameter", "Value"), parameters.items()),
        "syntaxes": format_table(
            ("Transfer syntax", "UID"), (pair[::-1] for pair in association.TRANSFER_SYNTAXES.items())
        ),
        "statuses": format_table(("Status", "Meaning"), ((f"{status:04X}", text) for status, text in statuses.items())),
        "sent": f"{sent}\nC-STORE proposes {proposed}.\n",
        "queries": format_table(
            ("SOP class", "UID"),
            (
                (each.name, each)
                for each in (
                    query_retrieve.STUDY_ROOT_FIND,
                    query_retrieve.STUDY_ROOT_GET,
                    query_retrieve.STUDY_ROOT_MOVE,
                )
            ),
        ),
        "classes": format_table(
            ("SOP class", "UID", "C-GET"),
            (
                (each.name, each, "yes" if each in query_retrieve.DEFAULT_SOP_CLASSES else "")
                for each in classes
                if each.keyword
            ),
        ),
    }


def render_statement():
    tables = build_tables()
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}\n<!-- end -->",
        PAGE.read_text(),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(render_statement())
