"""Pulls from a registry that is not on loopback, where the daemon has to insist on TLS."""

import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

import pytest

from harness import images, settings
from harness.daemon import Daemon
from harness.network import OUTSIDE

pytestmark = pytest.mark.ours


@pytest.fixture(scope="module")
def certificates():
    """A directory with an authority, a certificate that it has signed, and a self-signed one."""
    home = settings.user_directory()
    common = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    authority = ["-subj", "/CN=authority", "-keyout", "authority.key", "-out", "authority.pem"]
    server = [
        *("-subj", "/CN=registry", "-keyout", "server.key", "-out", "server.pem"),
        *("-CA", "authority.pem", "-CAkey", "authority.key"),
        *("-addext", f"subjectAltName=IP:{OUTSIDE}", "-addext", "basicConstraints=CA:FALSE"),
    ]
    self_signed = [
        *("-subj", "/CN=registry", "-keyout", "self-signed.key", "-out", "self-signed.pem"),
        *("-addext", f"subjectAltName=IP:{OUTSIDE}"),
    ]
    for arguments in (authority, server, self_signed):
        subprocess.run([*common, *arguments], cwd=home, check=True, capture_output=True)
    return home


@pytest.fixture
def fronts(request, registry, certificates):
    """The addresses, by scheme, of two relays to the registry that are not on loopback.

    With a parameter, the one for HTTPS is "self-signed", or "mutual" to want a client certificate.
    """
    kind = getattr(request, "param", "")

    class Relay(BaseHTTPRequestHandler):
        def handle(self):
            # The plain server drops a TLS handshake, which has no request line to respond to.
            is_plain = type(self.connection) is socket.socket
            if not is_plain or self.connection.recv(1, socket.MSG_PEEK) == b"G":
                super().handle()

        def do_GET(self):
            request = Request(registry.url + self.path, headers={"Accept": self.headers["Accept"]})
            with urlopen(request, timeout=settings.TIMEOUT) as answer:
                self.send_response(answer.status)
                self.send_header("Content-Length", answer.headers["Content-Length"])
                self.end_headers()
                self.wfile.write(answer.read())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    name = kind if kind == "self-signed" else "server"
    context.load_cert_chain(certificates / f"{name}.pem", certificates / f"{name}.key")
    if kind == "mutual":
        context.load_verify_locations(certificates / "authority.pem")
        context.verify_mode = ssl.CERT_REQUIRED
    servers = {scheme: ThreadingHTTPServer((OUTSIDE, 0), Relay) for scheme in ("http", "https")}
    servers["https"].socket = context.wrap_socket(servers["https"].socket, server_side=True)
    for server in servers.values():
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield {scheme: f"{OUTSIDE}:{server.server_port}" for scheme, server in servers.items()}
    for server in servers.values():
        server.shutdown()
        server.server_close()


@pytest.fixture
def pull_with(registry, fronts):
    """Pulls over both schemes with a daemon that has these variables and flags."""
    registry.publish(images.Image([]), "secure/empty")
    with ExitStack() as stack:

        def pull(variables=(), flags=(), config=""):
            class Configured(Daemon):
                def _command(self):
                    return ["env", *variables, *super()._command(), *flags]

            daemon = Configured(config=config)
            daemon.start()
            docker = stack.enter_context(closing(daemon)).docker
            return {
                scheme: docker.attempt("pull", f"{address}/secure/empty")
                for scheme, address in fronts.items()
            }

        yield pull


def test_unknown_certificate_and_plain_http_are_refused(pull_with):
    pulls = pull_with()
    assert (pulls["https"].code, pulls["http"].code) == (1, 1)
    assert "certificate" in pulls["https"].err


def test_certificate_from_the_hosts_store_is_trusted(pull_with, certificates):
    pulls = pull_with(variables=[f"SSL_CERT_FILE={certificates}/authority.pem"])
    assert (pulls["https"].code, pulls["http"].code) == (0, 1)


def test_authority_in_the_settings_is_trusted_for_its_registry_alone(
    pull_with, fronts, certificates
):
    for scheme, codes in (("https", (0, 1)), ("http", (1, 1))):
        pulls = pull_with(
            config=f'registries."{fronts[scheme]}".ca-file = "{certificates}/authority.pem"'
        )
        assert (pulls["https"].code, pulls["http"].code) == codes


def test_insecure_registry_may_have_any_certificate_or_none(pull_with, fronts):
    pulls = pull_with(flags=[f"--insecure-registry={address}" for address in fronts.values()])
    assert (pulls["https"].code, pulls["http"].code) == (0, 0)


def test_insecure_registry_may_be_a_subnet(pull_with):
    pulls = pull_with(flags=[f"--insecure-registry={OUTSIDE}/32"])
    assert (pulls["https"].code, pulls["http"].code) == (0, 0)


def certs_d(address, files):
    """Makes rootless Docker's folder for a registry, and returns the variable that leads to it."""
    home = settings.user_directory()
    folder = home / "docker/certs.d" / address
    folder.mkdir(parents=True)
    for name, source in files.items():
        (folder / name).write_bytes(source.read_bytes())
    return f"XDG_CONFIG_HOME={home}"


@pytest.mark.parametrize("fronts", ["self-signed"], indirect=True)
def test_self_signed_certificate_works_once_it_is_trusted(pull_with, fronts, certificates):
    for name, code in (("authority.pem", 1), ("self-signed.pem", 0)):
        variable = certs_d(fronts["https"], {"ca.crt": certificates / name})
        assert pull_with(variables=[variable])["https"].code == code


@pytest.mark.parametrize("fronts", ["mutual"], indirect=True)
def test_client_certificate_comes_from_certs_d(pull_with, fronts, certificates):
    files = {"ca.crt": certificates / "authority.pem"}
    outcomes = []
    for name, source in (
        ("a.txt", "server.pem"),
        ("me.cert", "server.pem"),
        ("me.key", "server.key"),
    ):
        files[name] = certificates / source
        outcomes.append(pull_with(variables=[certs_d(fronts["https"], files)])["https"])
    assert [outcome.code for outcome in outcomes] == [1, 1, 0]
    assert "me.key" in outcomes[1].err
