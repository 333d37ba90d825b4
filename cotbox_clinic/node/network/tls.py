"""TLS contexts for servers and clients, with TLS 1.2 as the minimum version."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from cotbox_clinic.config import Tls
from cotbox_clinic.errors import InvalidInputError


def create_server_context(tls: Tls) -> ssl.SSLContext:
    if tls.certificate is None:
        raise InvalidInputError("node.tls has no certificate. Give `certificate` and `key`, or remove the table.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE
    return _load_certificates(context, tls)


def create_client_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.ca is None:
        context.load_default_certs()
    return _load_certificates(context, tls)


def read_certificate_expiry(tls: Tls) -> datetime | None:
    """Return the notAfter time of `tls.certificate`, or None if the certificate is for clients only.

    `ssl` decodes a certificate only in a handshake, so one is performed in memory.
    """
    server_tls = Tls(certificate=tls.certificate, key=tls.key)
    client_context = create_client_context(Tls(ca=tls.certificate))
    client_context.check_hostname = False
    client_context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    client_output, server_output = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = (
        client_context.wrap_bio(server_output, client_output),
        create_server_context(server_tls).wrap_bio(client_output, server_output, server_side=True),
    )
    try:
        for endpoint in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                endpoint.do_handshake()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in (9, 10):  # Not yet valid, or expired.
            raise InvalidInputError(f"{tls.certificate}: {error.verify_message}. Renew it.") from None
        return None
    not_after = (client.getpeercert() or {})["notAfter"]
    return datetime.fromtimestamp(ssl.cert_time_to_seconds(str(not_after)), UTC)


def _load_certificates(context: ssl.SSLContext, tls: Tls) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if tls.ca:
        with _translate_load_errors(tls.ca, "Expected PEM certificates."):
            context.load_verify_locations(tls.ca)
    if tls.certificate:
        remedy = (
            f"The format must be PEM, and {tls.key or 'the same file'} must hold its private key, without a password."
        )
        with _translate_load_errors(tls.certificate, remedy):
            context.load_cert_chain(tls.certificate, tls.key, password="")
    return context


@contextmanager
def _translate_load_errors(file: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(
            f"Cannot load {file}: {getattr(error, 'reason', None) or error.strerror}. {remedy}"
        ) from None
