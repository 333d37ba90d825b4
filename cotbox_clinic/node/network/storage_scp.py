"""The Verification and Storage SCP: access control, and one thread for each association."""

import ipaddress
import selectors
import socket
import ssl
import threading
import time
from contextlib import ExitStack, closing, suppress

from prometheus_client import CollectorRegistry, Counter
from pynetdicom.pdu_primitives import A_ASSOCIATE

from cotbox_clinic.audit import append_event
from cotbox_clinic.config import AllowedSender, Node
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.domain.trail import Requester
from cotbox_clinic.errors import ClinicError, UsageError
from cotbox_clinic.logs import format_error, logger
from cotbox_clinic.node.ingest.identifiers import StoreRejectedError
from cotbox_clinic.node.ingest.spool import IngestSession, Spool
from cotbox_clinic.node.network.association import (
    C_ECHO,
    C_STORE,
    SOP_CLASS,
    SOP_INSTANCE,
    VERIFICATION_SOP_CLASS,
    Association,
    DimseMessage,
)
from cotbox_clinic.node.network.tls import create_server_context

UNRECOGNIZED_OPERATION = 0x0211
MAX_PENDING_CONNECTIONS = 256  # Connections that wait for an association slot, or have sent no request yet.
DRAIN_SECONDS = 20
DRAIN_IDLE_SECONDS = 2


def bind_listening_socket(node: Node) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(node.host or "0.0.0.0", node.port, type=socket.SOCK_STREAM)[0]
        if not node.allow and not ipaddress.ip_address(address[0]).is_loopback:
            raise UsageError(f"Listening on {node.host} needs a list of senders: give --allow AE@CIDR, or node.allow.")
        is_dual_stack = family == socket.AF_INET6 and address[0] == "::"
        return socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ClinicError(
            f"Cannot listen on {node.host} port {node.port}: {reason}. Choose another with --port or --host."
        ) from error


def is_sender_allowed(senders: list[AllowedSender], ae_title: str, host: str) -> bool:
    address = ipaddress.ip_address(host.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return not senders or any(sender.ae_title in ("*", ae_title) and address in sender.network for sender in senders)


class StorageScp:
    """Accepts associations within `with`. On exit, active associations have DRAIN_SECONDS to finish."""

    def __init__(self, server_socket: socket.socket, spool: Spool, registry: CollectorRegistry) -> None:
        self.server_socket, self.spool, self.node = server_socket, spool, spool.config.node
        self.senders = [AllowedSender.from_string(text) for text in self.node.allow]
        self.tls_context = create_server_context(self.node.tls) if self.node.tls else None
        self.received_counter = Counter("cotbox_objects_received", "Instances acknowledged.", registry=registry)
        self.refusal_counter = Counter(
            "cotbox_refusals", "Connections and instances refused.", ["what"], registry=registry
        )
        self._association_slots = threading.Semaphore(self.node.max_associations)
        self._idle_since: dict[socket.socket, float | None] = {}  # None while a message is being processed.
        self._refusal_counts: dict[tuple[str, str, str], int] = {}
        self._lock = threading.Lock()
        self._shutdown_writer, self._shutdown_reader = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept_connections, name="receiver", daemon=True)

    def __enter__(self) -> None:
        self._acceptor.start()

    def __exit__(self, *_: object) -> None:
        self._shutdown_writer.close()
        self._acceptor.join()
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._idle_since and (now := time.monotonic()) < deadline + 1:
            for connection, idle_since in self._idle_since.copy().items():
                if now > deadline or (idle_since and now - idle_since > DRAIN_IDLE_SECONDS):
                    with suppress(OSError):
                        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Bypasses TLS state in use by a thread.
            time.sleep(0.05)

    def record_refusals(self) -> None:
        """Append one audit event with a count for each distinct refusal, so that retries cannot flood the chain."""
        with self._lock:
            batch = self._refusal_counts.copy()
        if not batch:
            return
        with begin_write_transaction(self.spool.engine) as connection:
            for (ae_title, host, reason), instance_count in batch.items():
                append_event(
                    connection, "refused", {"address": host, "reason": reason, "count": instance_count}, actor=ae_title
                )
        with self._lock:
            self._refusal_counts = {
                key: count - batch.get(key, 0)
                for key, count in self._refusal_counts.items()
                if count > batch.get(key, 0)
            }

    def _count_refusal(self, category: str, ae_title: str, host: str, reason: str) -> None:
        self.refusal_counter.labels(category).inc()
        logger.warning(
            "refused %s from %s@%s: %s",
            {"peer": "a connection", "object": "an object"}[category],
            ae_title,
            host,
            reason,
        )
        with self._lock:
            key = (ae_title, host, reason) if len(self._refusal_counts) < 100 else ("?", "several", "several")
            self._refusal_counts[key] = self._refusal_counts.get(key, 0) + 1

    def _accept_connections(self) -> None:
        with self.server_socket, self._shutdown_reader, selectors.DefaultSelector() as selector:
            self.server_socket.setblocking(False)
            selector.register(self.server_socket, selectors.EVENT_READ)
            selector.register(self._shutdown_reader, selectors.EVENT_READ)
            while all(key.fileobj is self.server_socket for key, _ in selector.select()):
                if len(self._idle_since) >= self.node.max_associations + MAX_PENDING_CONNECTIONS:
                    time.sleep(0.05)  # New connections wait in the listen backlog.
                    continue
                try:
                    connection, (host, *_) = self.server_socket.accept()
                    connection.settimeout(self.node.timeout_seconds)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if self.tls_context:
                        connection = self.tls_context.wrap_socket(
                            connection, server_side=True, do_handshake_on_connect=False
                        )
                    self._idle_since[connection] = time.monotonic()
                    threading.Thread(target=self._serve_connection, args=(connection, host), daemon=True).start()
                except (OSError, RuntimeError) as error:
                    logger.warning("cannot accept a connection: %s", format_error(error))
                    time.sleep(0.05)

    def _serve_connection(self, connection: socket.socket, host: str) -> None:
        with ExitStack() as stack:
            stack.callback(self._idle_since.pop, connection)
            stack.enter_context(connection)
            association = stack.enter_context(closing(Association(connection)))
            try:
                if isinstance(connection, ssl.SSLSocket):
                    connection.do_handshake()
                request = association.read_request()
                if request is None or not self._admit_association(association, request, host, stack):
                    return
            except OSError as error:
                reason = f"TLS failed: {error.reason}" if isinstance(error, ssl.SSLError) else format_error(error)
                self._count_refusal(
                    "peer", "?", host, "association request timed out" if isinstance(error, TimeoutError) else reason
                )
                return
            requester = Requester(via="listen", who=request.calling_ae_title, address=host)
            session, is_aborted = IngestSession(self.spool, requester), False
            try:
                while message := self._read_message(association):
                    association.send_response(message, *self._handle_message(message, session))
            except Exception as error:
                logger.warning("the association with %s@%s ended early: %s", requester.who, host, format_error(error))
                # An association that is unused for idle_seconds has no transfer to interrupt.
                is_aborted = not (isinstance(error.__cause__, TimeoutError) and self._idle_since[connection])
                association.send_abort()
            finally:
                session.close(is_aborted)
            if session.instance_count:
                logger.info("received %d object(s) from %s@%s", session.instance_count, requester.who, host)

    def _admit_association(self, association: Association, request: A_ASSOCIATE, host: str, stack: ExitStack) -> bool:
        ae_title = request.calling_ae_title
        if not is_sender_allowed(self.senders, ae_title, host):
            self._count_refusal("peer", ae_title, host, "it is not among the allowed senders")
            association.reject_request(1, 1, 3)  # Permanent: calling AE title not recognized.
            return False
        if any(
            context.abstract_syntax != VERIFICATION_SOP_CLASS
            for context in request.presentation_context_definition_list
        ):
            if not self._association_slots.acquire(timeout=self.node.timeout_seconds * 0.8):
                self._count_refusal(
                    "peer", ae_title, host, f"node.max_associations={self.node.max_associations} was reached"
                )
                association.reject_request(2, 3, 2)  # Transient: local limit exceeded.
                return False
            stack.callback(self._association_slots.release)
        association.accept_request(request)
        return True

    def _read_message(self, association: Association) -> DimseMessage | None:
        connection = association.connection
        self._idle_since[connection] = time.monotonic()
        connection.settimeout(self.node.idle_seconds)
        message = association.read_message()
        connection.settimeout(self.node.timeout_seconds)
        self._idle_since[connection] = None
        return message

    def _handle_message(self, message: DimseMessage, session: IngestSession) -> tuple[int, str]:
        if message.command_field == C_ECHO:
            session.record_echo()
            return 0, ""
        if message.command_field != C_STORE:
            return UNRECOGNIZED_OPERATION, ""
        try:
            session.store_instance(
                message.get_uid(SOP_CLASS), message.get_uid(SOP_INSTANCE), message.transfer_syntax, message.data
            )
        except StoreRejectedError as refusal:
            self._count_refusal("object", session.requester.who, session.requester.address, str(refusal))
            return refusal.status, str(refusal)
        self.received_counter.inc()
        return 0, ""
