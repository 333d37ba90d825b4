"""TLS and mutual TLS, inbound and outbound, with DCMTK as the peer."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cotbox_clinic.config import Node, Peer, Tls
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.node.network.clients import PeerUnreachableError
from cotbox_clinic.node.network.tls import create_server_context, read_certificate_expiry
from cotbox_clinic.node.outbox.destinations import check_connectivity, send_instance
from tests.support.dicom_factories import make_instance, make_radiograph, save_dataset
from tests.support.node_harness import allocate_port, run_server, wait_until
from tests.support.prerequisites import require_executable


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A directory with NAME.pem and NAME.key for each identity. `ca` signs all except `rogue`."""
    directory = tmp_path_factory.mktemp("pki")
    for name, address in {
        "ca": None,
        "rogue": None,
        "node": "127.0.0.1",
        "pacs": "127.0.0.1",
        "other": "192.0.2.1",
    }.items():
        command = f"req -x509 -newkey rsa:2048 -noenc -days 30 -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if address:
            command += (
                f" -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
            )
        subprocess.run(
            [require_executable("openssl"), *command.split()], cwd=directory, check=True, capture_output=True
        )
    return directory


def build_tls_settings(pki, name, ca="ca"):
    identity = {"certificate": str(pki / f"{name}.pem"), "key": str(pki / f"{name}.key")} if name else {}
    return identity | {"ca": str(pki / f"{ca}.pem")}


def build_dcmtk_options(pki, name):
    identity = ["--enable-tls", pki / f"{name}.key", pki / f"{name}.pem"] if name else ["--anonymous-tls"]
    return [*identity, "--add-cert-file", pki / "ca.pem"]


def test_scp_requires_a_client_certificate_from_the_configured_ca(receiving, pki, tmp_path, caplog):
    site = receiving(node={"tls": build_tls_settings(pki, "node")})
    file = save_dataset(make_radiograph(), tmp_path / "image.dcm")

    def run_storescu(*options):
        return subprocess.run(
            [require_executable("storescu"), *options, "127.0.0.1", str(site.port), file], capture_output=True
        )

    for options in (build_dcmtk_options(pki, "rogue"), build_dcmtk_options(pki, None), []):
        assert run_storescu(*options).returncode != 0
    wait_until(lambda: caplog.text.count("TLS failed") == 3)
    assert not site.list_spooled_files()
    assert run_storescu(*build_dcmtk_options(pki, "pacs")).returncode == 0
    assert len(wait_until(site.list_spooled_files)) == 1


@pytest.mark.parametrize(
    ("server_name", "client_name", "expected_error"),
    [("pacs", "node", None), ("rogue", "node", "self-signed"), ("other", "node", "mismatch"), ("pacs", "rogue", "TLS")],
)
def test_delivery_requires_valid_certificates_on_both_sides(pki, tmp_path, server_name, client_name, expected_error):
    port = allocate_port()
    peer = Peer(address=f"PACS@127.0.0.1:{port}", tls=build_tls_settings(pki, client_name))
    with run_server(
        "storescp",
        *build_dcmtk_options(pki, server_name),
        "--output-directory",
        tmp_path,
        port,
        port=port,
        directory=tmp_path,
    ):
        if expected_error:
            with pytest.raises(PeerUnreachableError, match=expected_error):
                send_instance(Node(), peer, make_instance())
        else:
            send_instance(Node(), peer, make_instance())
    assert len(list(tmp_path.glob("SR*"))) == (not expected_error)


class Archive(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204 if self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()


def test_dicomweb_with_mutual_tls_and_a_token(pki, stack, monkeypatch):
    server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Archive))
    server.socket = create_server_context(Tls(**build_tls_settings(pki, "pacs"))).wrap_socket(
        server.socket, server_side=True
    )
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)

    def check_archive(**files):
        url = f"https://127.0.0.1:{server.server_port}"
        return check_connectivity(
            Node(), Peer(url=url, tls=build_tls_settings(pki, **files), authorization_env="ARCHIVE")
        )

    monkeypatch.setenv("ARCHIVE", "Bearer right")
    assert check_archive(name="node") == "answers QIDO-RS"
    with pytest.raises(PeerUnreachableError, match="TLS failed"):
        check_archive(name="node", ca="rogue")
    with pytest.raises(PeerUnreachableError):
        check_archive(name=None)
    monkeypatch.setenv("ARCHIVE", "Bearer wrong")
    with pytest.raises(PeerUnreachableError, match="401; check authorization_env"):
        check_archive(name="node")


def test_certificate_expiry_is_read_and_a_mismatched_key_is_named(pki):
    output = subprocess.check_output(
        [require_executable("openssl"), "x509", "-enddate", "-dateopt", "iso_8601", "-noout", "-in", pki / "node.pem"],
        text=True,
    )
    assert f"{read_certificate_expiry(Tls(**build_tls_settings(pki, 'node'))):%Y-%m-%d %H:%M:%S}" in output
    with pytest.raises(ClinicError, match=r"pacs\.key must hold its private key"):
        create_server_context(Tls(certificate=pki / "node.pem", key=pki / "pacs.key"))
