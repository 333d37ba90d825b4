"""DIMSE and DICOMweb clients for a configured peer, with network errors translated into typed errors."""

import os
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from cotbox_clinic.config import Address, Node, Peer, Tls
from cotbox_clinic.errors import ClinicError, TransientError
from cotbox_clinic.node.network.association import IMPLEMENTATION_NAME, IMPLEMENTATION_UID, MAX_PDU_LENGTH
from cotbox_clinic.node.network.tls import create_client_context

if TYPE_CHECKING:
    from dicomweb_client import DICOMwebClient
    from requests import Response, Session


class PeerUnreachableError(TransientError):
    """The peer cannot accept any request at present."""


class PeerRejectedError(ClinicError):
    """The peer is reachable, and rejected this request."""


@contextmanager
def open_association(
    node: Node,
    peer: Peer,
    contexts: Sequence[PresentationContext],
    roles: Sequence[Any] = (),
    on_store: Callable[[evt.Event], int] | None = None,
) -> Iterator[Association]:
    """Yield an established association with `peer`. Raises PeerUnreachableError or PeerRejectedError."""
    address, tls = Address.from_string(peer.address or ""), create_client_context(peer.tls) if peer.tls else None
    application_entity = AE(node.ae_title)
    application_entity.implementation_class_uid, application_entity.implementation_version_name = (
        IMPLEMENTATION_UID,
        IMPLEMENTATION_NAME,
    )
    application_entity.connection_timeout = application_entity.acse_timeout = application_entity.dimse_timeout = (
        node.timeout_seconds
    )
    application_entity.network_timeout = node.idle_seconds
    connection_events: list[evt.Event] = []
    handlers: list[Any] = [
        (evt.EVT_CONN_OPEN, connection_events.append),
        *([(evt.EVT_C_STORE, on_store)] if on_store else []),
    ]
    try:
        association = application_entity.associate(
            address.host,
            address.port,
            list(contexts),
            address.ae_title,
            MAX_PDU_LENGTH,
            list(roles),
            tls_args=(tls, address.host) if tls else None,
            evt_handlers=handlers,
        )
        if not connection_events:
            # pynetdicom only logs the connection error, so connect again to raise it.
            with socket.create_connection(address[1:], node.timeout_seconds) as probe:
                if tls:
                    tls.wrap_socket(probe, server_hostname=address.host).close()
    except OSError as error:
        raise PeerUnreachableError(_format_network_error(error)) from error
    if association.is_rejected:
        reason = association.acceptor.primitive.reason_str  # type: ignore[union-attr]
        raise PeerUnreachableError(
            f"the peer rejected the association ({reason}); check that it allows the AE title {node.ae_title}"
        )
    if not association.is_established:
        if association.rejected_contexts:
            raise PeerRejectedError(f"the peer does not accept {getattr(contexts[0].abstract_syntax, 'name', '')}")
        raise PeerUnreachableError("no response to the association request; check the port and the TLS settings")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()


@contextmanager
def open_web_client(
    node: Node, peer: Peer, on_response: Callable[["Response"], None] | None = None
) -> Iterator["DICOMwebClient"]:
    """Yield a DICOMweb client for `peer`. `on_response` receives each HTTP response, which the client hides."""
    from dicomweb_client import DICOMwebClient

    with open_web_session(peer) as session:
        if on_response:
            session.hooks["response"].append(lambda response, **_: on_response(response))
        client = DICOMwebClient(
            (peer.url or "").rstrip("/"), session, permissive_uid=True, timeout=node.timeout_seconds
        )
        client.set_http_retry_params(retry=False)
        yield client


@contextmanager
def open_web_session(peer: Peer) -> Iterator["Session"]:
    """Yield an HTTP session for `peer`. Errors in the body become PeerUnreachableError or PeerRejectedError."""
    import requests

    tls = peer.tls or Tls()
    create_client_context(tls)  # Raises an error that names a certificate file that cannot be loaded.
    with requests.Session() as session:
        session.trust_env = False  # Ignore HTTP_PROXY, which may be set for model downloads.
        session.verify = str(tls.ca) if tls.ca else ssl.get_default_verify_paths().cafile or True
        if tls.certificate:
            session.cert = str(tls.certificate), str(tls.key or tls.certificate)
        if name := peer.authorization_env:
            if not (value := os.environ.get(name, "").strip()) or not value.isprintable():
                raise PeerUnreachableError(
                    f"the environment variable {name} must hold the Authorization header, on one line"
                )
            session.headers["Authorization"] = value
        # The messages of these errors contain the URL, which may include an accession number.
        try:
            yield session
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 500
            remedy = {401: "check authorization_env", 403: "check authorization_env", 404: "check the url"}.get(status)
            if remedy or status in (408, 429) or status > 500:
                raise PeerUnreachableError(
                    f"the peer returned HTTP {status}" + (f"; {remedy}" if remedy else "")
                ) from None
            raise PeerRejectedError(f"the peer returned HTTP {status}") from None
        except requests.RequestException as error:
            raise PeerUnreachableError(_format_network_error(error)) from None
        except (ValueError, KeyError, TypeError, SyntaxError):
            raise PeerUnreachableError("the response is not DICOMweb; check the url") from None


def _format_network_error(error: BaseException) -> str:
    while not getattr(error, "strerror", None) and (chained_error := error.__cause__ or error.__context__):
        error = chained_error
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, TimeoutError):
        return "the request timed out"
    return f"cannot connect: {getattr(error, 'strerror', None) or 'connection lost'}"
